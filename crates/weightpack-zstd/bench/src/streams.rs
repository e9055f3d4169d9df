//! The memory and speed of streams of unknown size, fed and read 64 KiB at a time.

use std::hint::black_box;
use std::io::{Read, Write};
use std::time::Duration;

use weightpack_zstd::{CompressOptions, CompressWriter, DecompressReader};
use zstd_safe::zstd_sys::ZSTD_EndDirective::{ZSTD_e_continue, ZSTD_e_end};
use zstd_safe::{CCtx, CParameter, DCtx, InBuffer, OutBuffer};

use crate::measure::race;
use crate::system::peak_heap;

const PIECE: usize = 64 << 10;

/// Each of these four returns the size of its context.
fn their_encode(content: &[u8], level: i32, long: bool, frame: &mut Vec<u8>) -> usize {
    let mut context = CCtx::create();
    context.set_parameter(CParameter::CompressionLevel(level)).unwrap();
    if long {
        context.set_parameter(CParameter::EnableLongDistanceMatching(true)).unwrap();
    }
    frame.clear();
    let mut out = OutBuffer::around(frame);
    for piece in content.chunks(PIECE) {
        context.compress_stream2(&mut out, &mut InBuffer::around(piece), ZSTD_e_continue).unwrap();
    }
    assert_eq!(context.compress_stream2(&mut out, &mut InBuffer::around(&[]), ZSTD_e_end), Ok(0));
    context.sizeof()
}

fn our_encode(content: &[u8], level: i32, long: bool, frame: &mut Vec<u8>) -> usize {
    frame.clear();
    peak_heap(|| {
        let mut writer =
            CompressWriter::new(frame, CompressOptions::new(level).long_matches(long), None).unwrap();
        content.chunks(PIECE).for_each(|piece| writer.write_all(piece).unwrap());
        writer.finish().unwrap();
    })
}

fn their_decode(frame: &[u8], mut take: impl FnMut(&[u8])) -> usize {
    let (mut context, mut buffer) = (DCtx::create(), [0; PIECE]);
    for piece in frame.chunks(PIECE) {
        let mut input = InBuffer::around(piece);
        while input.pos() < piece.len() {
            let mut out = OutBuffer::around(&mut buffer[..]);
            context.decompress_stream(&mut out, &mut input).unwrap();
            take(out.as_slice());
        }
    }
    context.sizeof()
}

fn our_decode(frame: &[u8], mut take: impl FnMut(&[u8])) -> usize {
    peak_heap(|| {
        let (mut reader, mut buffer) = (DecompressReader::new(frame), [0; PIECE]);
        while let len @ 1.. = reader.read(&mut buffer).unwrap() {
            take(&buffer[..len]);
        }
    })
}

pub fn run(content: &[u8], levels: &[i32], long: bool, budget: Duration) {
    println!("{} MB; over libzstd, then libzstd's own figure", content.len() / 1_000_000);
    println!("level    size  encode: memory     KiB  speed  MB/s  decode: memory     KiB  speed  MB/s");
    let [mut theirs, mut ours, mut back] = [(); 3].map(|()| Vec::with_capacity(content.len() + (1 << 20)));
    for &level in levels {
        let (mut a, mut b) = (0, 0);
        let encode = race(
            content.len(),
            budget,
            [&mut || a = their_encode(content, level, long, &mut theirs), &mut || {
                b = our_encode(content, level, long, &mut ours)
            }],
        );
        print!("{level:5}  {:.4}", ours.len() as f64 / theirs.len() as f64);
        print!(" {:15.2} {:7} {:6.2} {:5.0}", b as f64 / a as f64, a >> 10, encode.ratio, encode.reference);

        back.clear();
        their_decode(&ours, |piece| back.extend_from_slice(piece));
        assert!(back == content, "our stream wrote a wrong frame");
        back.clear();
        our_decode(&theirs, |piece| back.extend_from_slice(piece));
        assert!(back == content, "our stream decoded wrongly");
        let discard = |piece: &[u8]| _ = black_box(piece);
        let decode = race(
            content.len(),
            budget,
            [&mut || a = their_decode(&theirs, discard), &mut || b = our_decode(&theirs, discard)],
        );
        println!(" {:15.2} {:7} {:6.2} {:5.0}", b as f64 / a as f64, a >> 10, decode.ratio, decode.reference);
    }
}
