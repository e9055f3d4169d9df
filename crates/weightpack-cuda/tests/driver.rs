//! The driver binding: what it says when something is missing, and that it leaves nothing behind.

use std::thread;

use weightpack_cuda::rans::{Batch, Decoder};
use weightpack_cuda::{Error, Gpu, devices};
use weightpack_testkit::gpu::{ask_mock, on_gpu, on_mock};

fn refusal(setting: (&str, &str), expected: &str) {
    on_mock(&[setting], || {
        let message = Gpu::open(0).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    });
}

#[test]
fn a_missing_symbol_is_named() {
    refusal(("MOCK_CUDA_OLD", "1"), "too old: it lacks cuDevicePrimaryCtxRelease_v2");
}

#[test]
fn an_old_driver_is_named() {
    refusal(("MOCK_CUDA_VERSION", "11080"), "too old: it supports CUDA 11.8");
}

#[test]
fn a_missing_device_is_named() {
    refusal(("MOCK_CUDA_DEVICES", "0"), "there is no CUDA device 0: the driver sees 0");
}

#[test]
fn an_old_device_is_named() {
    refusal(("MOCK_CUDA_MAJOR", "6"), "Mock GPU has compute capability 6.0");
}

#[test]
fn only_the_chosen_device_gets_a_context() {
    on_mock(&[], || {
        assert_eq!(devices().unwrap().len(), 2);
        assert_eq!(ask_mock("retained_contexts"), 0);
        let gpu = Gpu::open(1).unwrap();
        assert_eq!(gpu.upload(b"abc").unwrap().to_vec().unwrap(), b"abc");
        assert_eq!((ask_mock("retained_contexts"), ask_mock("context_depth")), (0b10, 0));
    });
}

#[test]
fn memory_of_another_device_is_refused() {
    on_mock(&[], || {
        let (first, second) = (Gpu::open(0).unwrap(), Gpu::open(1).unwrap());
        let memory = second.allocate(64).unwrap();
        assert_eq!(Batch::new(&first).add_copy(0, memory.slice(..)), Err(Error::WrongDevice(0)));
        #[allow(unsafe_code)]
        // SAFETY: the buffer outlives the slices, which are not used.
        let [wrong, right] =
            [&first, &second].map(|gpu| unsafe { gpu.borrow_memory(memory.address(), 64) }.err());
        assert_eq!((wrong, right), (Some(Error::WrongDevice(0)), None));
    });
}

#[test]
fn things_are_made_used_and_dropped_on_different_threads() {
    on_gpu(|| {
        let make = || {
            let gpu = Gpu::open(0).unwrap();
            (gpu.allocate(5).unwrap(), gpu.allocate_pinned(16).unwrap(), Decoder::new(&gpu).unwrap())
        };
        let (device, mut host, decoder) = thread::spawn(make).join().unwrap();
        let work = move || {
            host.bytes().unwrap()[..5].copy_from_slice(b"hello");
            host.send(0, device.slice(..)).unwrap();
            host.receive(8, device.slice(1..)).unwrap();
            assert_eq!(host.bytes().unwrap(), b"hello\0\0\0ello\0\0\0\0");
            (device, host, decoder)
        };
        drop(thread::spawn(work).join().unwrap());
    });
}

#[test]
fn too_large_an_allocation_says_so_and_leaves_the_gpu_usable() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let error = gpu.allocate_many(&[1000, 1 << 44]).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { needed, .. } if needed == (1 << 44) + 1000), "{error}");
        let buffers = gpu.allocate_many(&[3, 0, 1000, 1]).unwrap();
        assert!(buffers.iter().all(|buffer| buffer.address() % 256 == 0));
        assert!(
            buffers[2].address() >= buffers[0].address() + 3
                && buffers[3].address() >= buffers[2].address() + 1000
        );
    });
}
