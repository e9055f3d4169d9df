//! Readers and writers, threads and long matches.

use std::io::{self, Read, Write};

use proptest::prelude::*;
use weightpack_zstd::{
    CompressOptions, CompressReader, CompressWriter, DecompressOptions, DecompressReader, DecompressWriter,
    Dictionary, Error, compress, decompress,
};

use crate::support::{Random, compress_with, config, oracle, our_error, sample, sizes};

/// Moves bytes in pieces of random length, and now and then fails in a way that may be retried.
struct Choppy<T>(T, Random);

impl<T> Choppy<T> {
    fn allow(&mut self, len: usize) -> io::Result<usize> {
        match self.1.below(8) {
            0 => Err(io::ErrorKind::Interrupted.into()),
            _ => Ok(len.min(1 + self.1.scaled(18))),
        }
    }
}

impl<T: Read> Read for Choppy<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.allow(buffer.len())?;
        self.0.read(&mut buffer[..len])
    }
}

impl<T: Write> Write for Choppy<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.allow(bytes.len())?;
        self.0.write(&bytes[..len])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn read_all(reader: impl Read, seed: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    Choppy(reader, Random(seed)).read_to_end(&mut bytes).unwrap();
    bytes
}

fn write_frame(options: &CompressOptions, size: Option<u64>, data: &[u8], seed: u64) -> Vec<u8> {
    let writer = CompressWriter::new(Choppy(Vec::new(), Random(seed)), options.clone(), size).unwrap();
    let mut writer = Choppy(writer, Random(!seed));
    writer.write_all(data).unwrap();
    writer.0.finish().unwrap().0
}

proptest! {
    #![proptest_config(config(400))]

    #[test]
    fn all_four_streams_agree_with_one_shot_calls(
        seed: u64, len in sizes(21), level in -7..=12, window_log in 10..22u32, flags: [bool; 4],
    ) {
        let dictionary = sample(seed, if flags[0] { 3000 } else { 0 });
        let data = sample(seed, len);
        let mut options = CompressOptions::new(level).window_log(window_log).checksum(flags[1]).long_matches(flags[2]);
        let mut reading = DecompressOptions::new();
        if flags[0] {
            options = options.dictionary(Dictionary::new(&dictionary).unwrap());
            reading = reading.dictionary(Dictionary::new(&dictionary).unwrap());
        }
        let size = flags[3].then_some(len as u64);

        let frame = write_frame(&options, size, &data, seed);
        prop_assert!(oracle(&frame, &dictionary).unwrap() == data);
        prop_assert!(size.is_none() || frame == compress_with(&options, &data));
        let reader = CompressReader::new(Choppy(&data[..], Random(seed)), options.threads(2), size).unwrap();
        prop_assert!(read_all(reader, seed) == frame);

        let reader = DecompressReader::with_options(Choppy(&frame[..], Random(seed)), reading.clone());
        prop_assert!(read_all(reader, seed) == data);
        let writer = DecompressWriter::with_options(Choppy(Vec::new(), Random(seed)), reading);
        let mut writer = Choppy(writer, Random(!seed));
        writer.write_all(&frame).unwrap();
        prop_assert!(writer.0.finish().unwrap().0 == data);
    }

    #[test]
    fn a_flush_makes_all_content_decodable(seed: u64, len in sizes(19), level in -7..=14, threads in 1..3usize) {
        let (data, mut random) = (sample(seed, len), Random(seed));
        let options = CompressOptions::new(level).window_log(14).checksum(true).long_matches(seed % 2 == 0);
        let sink = DecompressWriter::new(Vec::new());
        let mut writer = CompressWriter::new(sink, options.threads(threads), None).unwrap();
        let mut done = 0;
        while done < len {
            let end = len.min(done + random.scaled(19));
            writer.write_all(&data[done..end]).unwrap();
            writer.flush().unwrap();
            done = end;
            prop_assert_eq!(writer.get_ref().get_ref().len(), done);
        }
        prop_assert!(writer.finish().unwrap().finish().unwrap() == data);
    }
}

#[test]
fn the_number_of_threads_does_not_change_the_frame() {
    let data = sample(1, 25 << 20);
    for (level, long) in [(-3, false), (1, true), (3, false), (4, true), (6, false)] {
        let options = CompressOptions::new(level).window_log(19).checksum(true).long_matches(long);
        let options = options.dictionary(Dictionary::new(&data[..5000]).unwrap());
        let frame = compress_with(&options, &data);
        assert!(oracle(&frame, &data[..5000]).unwrap() == data);
        assert!(compress_with(&options.clone().threads(3), &data) == frame, "level {level}");
        for threads in [1, 2] {
            let options = options.clone().threads(threads);
            assert!(write_frame(&options, Some(data.len() as u64), &data, 1) == frame, "{options:?}");
        }
    }
}

#[test]
fn long_matches_reach_across_jobs() {
    let data = Random(1).bytes(17 << 20).repeat(2);
    let options = CompressOptions::new(1).long_matches(true);
    let frames = [compress_with(&options, &data), write_frame(&options.threads(2), None, &data, 1)];
    for frame in frames {
        assert!(frame.len() < (17 << 20) + 20_000, "{} bytes", frame.len());
        assert!(oracle(&frame, &[]).unwrap() == data);
        assert!(read_all(DecompressReader::new(&frame[..]), 1) == data);
    }
}

#[test]
fn joined_and_skippable_frames_read_as_one() {
    let skippable =
        |len: u32| [&[0x5e, 0x2a, 0x4d, 0x18], &len.to_le_bytes(), &vec![7; len as usize][..]].concat();
    let parts = [sample(1, 300_000), Vec::new(), sample(2, 100)];
    let [a, b, c] = parts.each_ref().map(|part| compress(part, 3));
    let frames = [skippable(0), a, skippable(100_000), b, c, skippable(3)].concat();
    assert!(decompress(&frames, usize::MAX).unwrap() == parts.concat());
    assert!(read_all(DecompressReader::new(Choppy(&frames[..], Random(1))), 2) == parts.concat());
}

#[test]
fn a_declared_size_is_enforced() {
    let start = || CompressWriter::new(Vec::new(), CompressOptions::new(1), Some(5)).unwrap();
    let mut writer = start();
    writer.write_all(b"four").unwrap();
    assert_eq!(our_error(writer.finish()), Error::SizeMismatch { declared: 5, given: 4 });
    let mut writer = start();
    assert_eq!(our_error(writer.write_all(b"sixsix")), Error::SizeMismatch { declared: 5, given: 6 });
    assert_eq!(our_error(writer.finish()), Error::SizeMismatch { declared: 5, given: 6 });
}
