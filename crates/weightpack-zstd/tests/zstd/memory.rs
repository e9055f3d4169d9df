//! What is allocated, by a count for each thread.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{self, Write};

use weightpack_zstd::format::MAGIC;
use weightpack_zstd::{
    CompressOptions, CompressWriter, DecompressOptions, DecompressReader, Decompressor, Error, compress,
    decompress,
};

use crate::support::{read_stream, sample};

thread_local! {
    /// The bytes held now, and the most so far.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

fn count(change: isize) {
    let (now, most) = HELD.get();
    HELD.set((now + change, most.max(now + change)));
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

fn peak(action: impl FnOnce()) -> usize {
    HELD.set((0, 0));
    action();
    HELD.get().1 as usize
}

#[test]
fn a_context_never_allocates() {
    let mut context = Decompressor::new();
    for seed in 0..20 {
        let data = sample(seed, 500_000);
        let (frame, mut output) = (compress(&data, 3), vec![0; data.len()]);
        assert_eq!(peak(|| assert_eq!(context.decompress_into(&frame, &mut output), Ok(data.len()))), 0);
    }
}

#[test]
fn a_claim_in_a_header_is_not_allocated() {
    let options = DecompressOptions::new().max_window(u64::MAX);
    let huge_window = [&MAGIC[..], &[0, 0xff, 8, 0, 0, 7]].concat();
    let huge_content = [&MAGIC[..], &[0xe0], &(1u64 << 60).to_le_bytes(), &[8, 0, 0, 7]].concat();
    let huge_skip = [0x50, 0x2a, 0x4d, 0x18, 0xff, 0xff, 0xff, 0xff, 7].to_vec();
    for frame in [huge_window, huge_content, huge_skip] {
        assert!(peak(|| assert_eq!(decompress(&frame, usize::MAX), Err(Error::Truncated))) < 400 << 10);
        assert!(peak(|| assert_eq!(read_stream(&frame, &options), Err(Error::Truncated))) < 400 << 10);
    }
}

#[test]
fn streams_hold_little_more_than_their_window() {
    let data = sample(1, 12 << 20);
    let mut frame = Vec::with_capacity(data.len());
    let writing = peak(|| {
        let mut writer =
            CompressWriter::new(&mut frame, CompressOptions::new(1).window_log(19), None).unwrap();
        writer.write_all(&data).unwrap();
        writer.finish().unwrap();
    });
    let reading = peak(|| {
        assert_eq!(io::copy(&mut DecompressReader::new(&frame[..]), &mut io::sink()).unwrap(), 12 << 20)
    });
    assert!(writing < 2000 << 10, "{writing}");
    assert!(reading < (512 + 600) << 10, "{reading}");
}
