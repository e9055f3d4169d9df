//! Tensors and archives past 4 GiB, and very many tensors.

use std::io;

use weightpack::{Checkpoint, GpuLoader, Options, Source};
use weightpack_testkit::gpu::{is_real, on_gpu};
use weightpack_testkit::samples::{BF16, Rng, safetensors, safetensors_header};

use crate::support::*;

/// More than 2^32 elements.
const ROWS: u64 = 4400;
const ROW: u64 = 1 << 20;

/// A file that is made up as it is read. It depends on position, and only every 16th row compresses.
struct Huge(Vec<u8>);

fn fill(start: u64, out: &mut [u8]) {
    let word = |index: u64| {
        Rng(index).bits() & if (index * 8 / ROW).is_multiple_of(16) { 0x8f8f_8f8f_8f8f_8f8f } else { !0 }
    };
    let words: Vec<_> =
        (start / 8..=(start + out.len() as u64) / 8).map(|index| word(index).to_le_bytes()).collect();
    out.copy_from_slice(&words.as_flattened()[start as usize % 8..][..out.len()]);
}

impl Source for Huge {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.len() as u64 + ROWS * ROW + 1000)
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let header = self.0.get(offset as usize..).unwrap_or_default();
        let (start, rest) = buffer.split_at_mut(header.len().min(buffer.len()));
        start.copy_from_slice(&header[..start.len()]);
        fill(offset.saturating_sub(self.0.len() as u64), rest);
        Ok(())
    }
}

fn is_made_up(start: u64, bytes: &[u8]) -> bool {
    let mut expected = vec![0; bytes.len()];
    fill(start, &mut expected);
    expected == bytes
}

#[test]
fn nothing_stops_at_four_gibibytes() {
    let source =
        Huge(safetensors_header(&[("huge", "U8", &[ROWS, ROW], ROWS * ROW), ("after", "U8", &[1000], 1000)]));
    let archive = tempfile::NamedTempFile::new().unwrap();
    assert!(
        weightpack::pack("huge", source, archive.as_file(), &Options::new()).unwrap().stored_bytes > 1 << 32
    );
    weightpack::verify(archive.path(), &Options::new()).unwrap();
    let checkpoint = Checkpoint::open(archive.path()).unwrap();
    let (loaded, _) = weightpack::load(checkpoint.tensors(), &Options::new()).unwrap();
    assert!(loaded[0].chunks(ROW as usize).zip(0..).all(|(row, number)| is_made_up(number * ROW, row)));
    assert!(is_made_up(ROWS * ROW, &loaded[1]));
    let rows = load_bytes(None, &[checkpoint.tensors()[0].rows(4095..4098).unwrap()]).unwrap();
    assert!(is_made_up(4095 * ROW, &rows[0]));
    if is_real() {
        let (on_gpu, _) = GpuLoader::new(0).unwrap().load(checkpoint.tensors(), &Options::new()).unwrap();
        let end = loaded[0].len() - (400 << 20);
        assert!(
            on_gpu[0].slice(end..).to_vec().unwrap() == loaded[0][end..]
                && on_gpu[1].to_vec().unwrap() == *loaded[1]
        );
    }
}

fn many_tensors(count: usize, gpu: Option<&GpuLoader>) {
    let (data, names) =
        (BF16.values(16 * count, 1), Vec::from_iter((0..count).map(|index| format!("experts.{index}.w"))));
    let tensors = names.iter().zip(data.chunks(32)).enumerate();
    let tensors = tensors.map(|(index, (name, data))| {
        (&**name, ["BF16", "I16", "F32"][index % 3], &[16, 16, 8][index % 3..][..1], data)
    });
    let plain = safetensors(&tensors.collect::<Vec<_>>());
    let packed = pack(&plain);
    assert!(packed.len() < plain.len() / 2);
    for bytes in [packed, plain] {
        let (len, source) = (bytes.len(), Watched::new(bytes, 5));
        let checkpoint = Checkpoint::from_source("experts", source.clone()).unwrap();
        assert!(load_bytes(gpu, checkpoint.tensors()).unwrap().concat() == data);
        let reads = source.take_reads();
        assert!(reads.len() <= 12 + len / 500_000, "{} reads of {len} bytes", reads.len());
    }
}

#[test]
fn many_tensors_take_few_reads() {
    many_tensors(200_000, None);
}

#[test]
fn many_tensors_load_on_the_gpu() {
    on_gpu(|| many_tensors(if is_real() { 200_000 } else { 3000 }, Some(&GpuLoader::new(0).unwrap())));
}
