//! Damaged, cut and oversized input.

use std::fs;
use std::io::{Read, Write};

use weightpack_zstd::format::MAGIC;
use weightpack_zstd::{
    CompressOptions, Compressor, DecompressOptions, DecompressReader, DecompressWriter, Decompressor, Error,
    compress, decompress, decompress_into,
};

use crate::support::{Random, assert_decodes, compress_with, oracle, our_error, read_stream, sample, shared};

/// Decodes on every path. They must agree with each other, and with libzstd where both take the frame.
/// Returns whether the frame was taken.
#[track_caller]
fn check_damaged(contexts: &mut [Decompressor; 2], frame: &[u8], len: usize) -> bool {
    // Buffers of just the right size let a sanitizer see any overrun.
    let frame = &Box::<[u8]>::from(frame);
    let [fast, portable] = contexts.each_mut().map(|context| {
        let mut output = vec![0; len];
        context.decompress_into(frame, &mut output).map(|len| output[..len].to_vec())
    });
    assert!(fast == portable, "the paths differ on {frame:02x?}");
    // A stream may also refuse a window, or an offset that reaches past one.
    if let Ok(streamed) = read_stream(frame, &DecompressOptions::new().max_output(len as u64)) {
        assert!(fast == Ok(streamed), "the stream differs on {frame:02x?}");
    }
    let Ok(content) = fast else { return false };
    if let Ok(expected) = zstd::bulk::decompress(frame, len) {
        assert!(content == expected, "libzstd reads other content from {frame:02x?}");
    }
    true
}

fn contexts() -> [Decompressor; 2] {
    [false, true].map(|portable| Decompressor::with_options(DecompressOptions::new().portable(portable)))
}

fn damage(frame: &[u8], random: &mut Random) -> Vec<u8> {
    let mut frame = frame.to_vec();
    for _ in 0..=random.scaled(3) {
        // Headers and tables lie near the start, and the first sequences near the end.
        let near = random.scaled(10) % frame.len();
        let at = [near, frame.len() - 1 - near, random.below(frame.len())][random.below(3)];
        frame[at] = [frame[at] ^ 1 << random.below(8), random.next() as u8, 0, 0xff][random.below(4)];
    }
    frame
}

#[test]
fn a_frame_cut_anywhere_is_truncated() {
    for seed in 0..12 {
        let options = CompressOptions::new(seed as i32)
            .window_log(10)
            .checksum(seed % 2 == 0)
            .declare_size(seed % 3 == 0);
        let frame = compress_with(&options, &sample(seed, 4000));
        for cut in (0..frame.len()).map(|len| &frame[..len]) {
            assert_eq!(decompress(cut, 4000), Err(Error::Truncated));
            assert_eq!(read_stream(cut, &DecompressOptions::new()), Err(Error::Truncated));
            let mut writer = DecompressWriter::new(Vec::new());
            writer.write_all(cut).unwrap();
            assert_eq!(our_error(writer.finish()), Error::Truncated);
            if !cut.is_empty() {
                assert_eq!(decompress(&[&frame, cut].concat(), 8000), Err(Error::Truncated));
            }
        }
    }
}

#[test]
fn no_flipped_bit_gets_past_a_checksum() {
    let mut context = Decompressor::new();
    for seed in 0..12 {
        let data = sample(seed, 2000);
        let mut frame = compress_with(&CompressOptions::new(3).checksum(true), &data);
        let mut refused = 0;
        for bit in 0..8 * frame.len() {
            frame[bit / 8] ^= 1 << (bit % 8);
            match context.decompress(&frame, 1 << 20) {
                Ok(content) => assert!(content == data, "seed {seed}, bit {bit}"),
                Err(_) => refused += 1,
            }
            frame[bit / 8] ^= 1 << (bit % 8);
        }
        assert!(refused > 4 * frame.len());
    }
}

#[test]
fn damaged_frames_are_refused_or_read_as_libzstd_reads_them() {
    let (mut contexts, mut random, mut outcomes) = (contexts(), Random(1), [0; 2]);
    for seed in 0..400 {
        let data = sample(seed, 20 + random.scaled(19));
        let options = CompressOptions::new(random.below(8) as i32).window_log(10 + random.below(10) as u32);
        let frame = match seed % 2 {
            0 => compress_with(&options.declare_size(seed % 4 == 0), &data),
            _ => zstd::bulk::compress(&data, 1 + random.below(16) as i32).unwrap(),
        };
        for _ in 0..100 {
            outcomes[usize::from(check_damaged(&mut contexts, &damage(&frame, &mut random), data.len()))] +=
                1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > 2000), "refused and taken: {outcomes:?}");
}

#[test]
fn damaged_frames_of_every_shape_are_refused_or_read_alike() {
    let Some(folder) = shared() else { return };
    let (mut contexts, mut taken) = (contexts(), 0);
    for entry in fs::read_dir(folder.join("decodecorpus")).unwrap() {
        let mut frame = fs::read(entry.unwrap().path()).unwrap();
        let len = decompress(&frame, usize::MAX).unwrap().len();
        // Without its checksum, damage that still decodes is compared too.
        frame[4] &= !4;
        frame.truncate(frame.len() - 4);
        let mut random = Random(len as u64);
        for _ in 0..(2_000_000 / (len + 1)).clamp(5, 300) {
            taken += usize::from(check_damaged(&mut contexts, &damage(&frame, &mut random), len));
        }
    }
    assert!(taken > 200, "only {taken} were taken");
}

/// A frame with a window of 1 KiB and one compressed block.
fn frame_of(block: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &[0, 0], &((block.len() as u32) << 3 | 5).to_le_bytes()[..3], block].concat()
}

#[test]
fn each_broken_rule_is_named() {
    // The literals "ab", then one sequence whose three symbols are given outright.
    let sequence = |literals: u8, offset: u8, stream: u8| {
        frame_of(&[2 << 3, b'a', b'b', 1, 0x54, literals, offset, 0, stream])
    };
    assert_decodes(&sequence(2, 2, 0b101), &DecompressOptions::new(), b"ababa");
    assert_eq!(oracle(&sequence(2, 2, 0b101), &[]).unwrap(), b"ababa");
    for (frame, reason) in [
        (sequence(2, 2, 0b110), "a match starts before the content"),
        (sequence(0, 1, 0b11), "a match starts before the content"),
        (sequence(3, 2, 0b101), "too few literals"),
        (sequence(2, 2, 0b1010), "does not match its number of sequences"),
        (sequence(2, 2, 0), "no end marker"),
        (sequence(36, 2, 0b101), "symbol is out of range"),
        (frame_of(&[0, 1, 0xfc, 1]), "repeats an FSE table"),
        (frame_of(&[0, 1, 0x01, 1]), "reserved bits"),
        (frame_of(&[0, 0, 0]), "bytes follow"),
        (frame_of(&[0x13, 0x40, 0, 1, 0]), "repeats a Huffman table"),
        (frame_of(&[9 << 3, 0]), "literals run past"),
        ([&MAGIC[..], &[8, 0, 1, 0, 0]].concat(), "reserved bit"),
        ([&MAGIC[..], &[0, 0, 7, 0, 0]].concat(), "reserved type"),
        ([&MAGIC[..], &[0, 0, 0x0b, 0x20, 0, 7]].concat(), "larger than its frame allows"),
        ([&MAGIC[..], &[0x20, 2, 9, 0, 0, 7]].concat(), "not the size that the frame declares"),
    ] {
        for result in [decompress(&frame, 1 << 20), read_stream(&frame, &DecompressOptions::new())] {
            assert!(
                matches!(result, Err(Error::Corrupt(text)) if text.contains(reason)),
                "{reason}: {result:?}"
            );
        }
    }
}

#[test]
fn other_faults_have_errors_of_their_own() {
    let frame = compress_with(&CompressOptions::new(1).checksum(true), b"content");
    assert_eq!(decompress(b"PK\x03\x04", 100), Err(Error::UnknownMagic));
    assert_eq!(decompress(&[&frame[..], b"tail"].concat(), 100), Err(Error::UnknownMagic));
    assert!(matches!(
        Compressor::with_options(CompressOptions::new(1).window_log(31)),
        Err(Error::InvalidOption(_))
    ));

    let mut wrong = frame.clone();
    *wrong.last_mut().unwrap() ^= 1;
    assert!(matches!(decompress(&wrong, 100), Err(Error::ChecksumMismatch { .. })));
    assert_decodes(&wrong, &DecompressOptions::new().verify_checksums(false), b"content");
    let mut reader = DecompressReader::new(&wrong[..]);
    for _ in 0..2 {
        assert!(matches!(our_error(reader.read_to_end(&mut Vec::new())), Error::ChecksumMismatch { .. }));
    }
}

#[test]
fn the_window_limit_can_be_moved() {
    let frame = [&MAGIC[..], &[0, 18 << 3, 9, 0, 0, 7]].concat();
    let too_large = |limit| Err(Error::WindowTooLarge { window: 1 << 28, limit });
    assert_eq!(read_stream(&frame, &DecompressOptions::new()), too_large(1 << 27));
    assert_eq!(
        Decompressor::with_options(DecompressOptions::new().max_window(1000)).decompress(&frame, 9),
        too_large(1000)
    );
    assert_decodes(&frame, &DecompressOptions::new().max_window(1 << 28), &[7]);
}

#[test]
fn the_cap_on_output_is_exact() {
    for (len, declare_size) in [(1, true), (1, false), (300_000, true), (300_000, false)] {
        let data = sample(3, len);
        let frames =
            [compress(&data, 1), compress_with(&CompressOptions::new(1).declare_size(declare_size), &data)]
                .concat();
        assert_decodes(&frames, &DecompressOptions::new().max_output(2 * len as u64), &data.repeat(2));
        let limit = 2 * len - 1;
        let too_large = Some(Error::OutputTooLarge { limit: limit as u64 });
        assert_eq!(decompress(&frames, limit).err(), too_large);
        assert_eq!(decompress_into(&frames, &mut vec![0; limit]).err(), too_large);
        assert_eq!(read_stream(&frames, &DecompressOptions::new().max_output(limit as u64)).err(), too_large);
    }
}
