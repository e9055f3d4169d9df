//! Living in another's process: freeing under queued work, graph capture, forks, and systems that limit pinning.
//!
//! The mock runs work only when something waits for it, never waits by itself, and aborts on each misuse.
#![allow(unsafe_code)]

use weightpack_cuda::dct::Dct;
use weightpack_cuda::{Error, Gpu};
use weightpack_testkit::gpu::{ask_mock, on_gpu, on_mock};

#[test]
fn memory_outlives_the_work_that_is_queued_on_it() {
    on_gpu(|| {
        // The stream and the memory come from different openings of the GPU.
        let (gpu, again) = (Gpu::open(0).unwrap(), Gpu::open(0).unwrap());
        let (held, target) = (again.new_stream().unwrap(), gpu.allocate(3).unwrap());
        held.copy(gpu.upload(b"abc").unwrap().slice(..), target.slice(..)).unwrap();
        held.synchronize().unwrap();
        assert_eq!(target.to_vec().unwrap(), b"abc");

        // A borrowed stream is gone from our sight before the memory is dropped.
        let source = gpu.upload(b"def").unwrap();
        again.default_stream().copy(source.slice(..), target.slice(..)).unwrap();
        drop(source);
        assert_eq!(target.to_vec().unwrap(), b"def");
    });
}

#[test]
fn a_module_outlives_its_queued_kernels() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let matrix = gpu.upload(&2.0f32.to_le_bytes().repeat(16)).unwrap();
        let dct = Dct::<f32>::new(&gpu, 4, 4).unwrap();
        dct.forward(matrix.slice(..), matrix.slice(..), &gpu.default_stream()).unwrap();
        drop(dct);
        let first = f32::from_le_bytes(matrix.to_vec().unwrap()[..4].try_into().unwrap());
        assert!((first - 8.0).abs() < 1e-5, "{first}");
    });
}

#[test]
fn a_graph_capture_survives_allocating_waiting_and_freeing() {
    on_mock(&[], || {
        let gpu = Gpu::open(0).unwrap();
        let captured = gpu.new_stream().unwrap();
        ask_mock("capture_newest_stream");
        // SAFETY: `captured` outlives it.
        drop(unsafe { gpu.borrow_stream(captured.handle()) });
        let (device, mut host) = (gpu.upload(b"abc").unwrap(), gpu.allocate_pinned(3).unwrap());
        host.receive(0, device.slice(..)).unwrap();
        assert_eq!(host.bytes().unwrap(), b"abc");
        drop((device, host));
        assert_eq!(ask_mock("capture_mode"), 0, "the thread gets its own mode back");
        ask_mock("end_capture");
    });
}

#[test]
fn memory_is_pinned_where_it_cannot_be_registered() {
    on_mock(&[("MOCK_CUDA_REGISTER", "0")], || {
        let gpu = Gpu::open(0).unwrap();
        let (device, mut host) = (gpu.upload(b"abc").unwrap(), gpu.allocate_pinned(5).unwrap());
        host.receive(1, device.slice(..)).unwrap();
        assert_eq!(host.bytes().unwrap(), b"\0abc\0");
    });
}

#[test]
fn a_limit_on_pinned_memory_is_named_and_leaves_the_gpu_usable() {
    on_mock(&[("MOCK_CUDA_PINNED", "1000")], || {
        let gpu = Gpu::open(0).unwrap();
        for len in [1001, 1 << 60] {
            assert_eq!(
                gpu.allocate_pinned(len).unwrap_err(),
                Error::OutOfPinnedMemory { needed: len as u64 }
            );
        }
        assert_eq!(gpu.allocate_pinned(1000).unwrap().bytes().unwrap(), [0; 1000]);
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_forked_child_has_no_share_in_pinned_pages() {
    use std::ffi::c_int;

    unsafe extern "C" {
        fn fork() -> c_int;
        fn _exit(status: c_int) -> !;
        fn waitpid(child: c_int, status: *mut c_int, options: c_int) -> c_int;
        fn mincore(page: *mut u8, len: usize, resident: *mut u8) -> c_int;
    }

    on_gpu(|| {
        let mut host = Gpu::open(0).unwrap().allocate_pinned(1).unwrap();
        let page = host.bytes().unwrap().as_mut_ptr();
        let mut status = -1;
        // SAFETY: the child takes no lock before it exits, and each pointer is to a local or only looked up.
        unsafe {
            assert_eq!(mincore(page, 1, &mut 0), 0);
            let child = fork();
            if child == 0 {
                let is_mapped = mincore(page, 1, &mut 0) == 0;
                let is_refused = host.bytes() == Err(Error::Forked);
                _exit(c_int::from(is_mapped) + 2 * c_int::from(!is_refused));
            }
            assert_eq!(waitpid(child, &mut status, 0), child);
        }
        assert_eq!(status, 0);
    });
}
