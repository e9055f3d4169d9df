//! The committed archives of format version 1: they always open, and no damage to them gives a wrong byte.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, io};

use twox_hash::XxHash3_128;
use weightpack::{Checkpoint, Device, ErrorKind, GpuLoader, Isa, Options, Result, Source, Tensor};
use weightpack_testkit::gpu::{on_gpu, scaled};
use weightpack_testkit::reference::{self, reseal};
use weightpack_testkit::samples::Rng;

use crate::support::*;

fn path_of(name: &str) -> PathBuf {
    Path::new("tests/format-1").join(name)
}

struct Frozen {
    path: PathBuf,
    bytes: Vec<u8>,
    content: &'static str,
    tensors: &'static str,
}

fn archives() -> Vec<Frozen> {
    let frozen = |line: &'static str| {
        let [name, own, content, tensors] = Vec::from_iter(line.split(' '))[..] else { panic!("{line}") };
        let bytes = fs::read(path_of(name)).unwrap();
        assert_eq!(hash(&bytes), own, "{name} must never change");
        Frozen { path: path_of(name), bytes, content, tensors }
    };
    include_str!("../format-1/hashes.txt").lines().map(frozen).collect()
}

/// The archives that need no base pass over it.
fn options() -> Options {
    Options::new().base(Checkpoint::open(path_of("best.safetensors.wpk")).unwrap())
}

fn hash(bytes: &[u8]) -> String {
    format!("{:032x}", XxHash3_128::oneshot(bytes))
}

/// The archive's source. A lossy archive is restored with a mark in its header, so the source's header is put back.
fn restore(archive: &Path, options: &Options) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    weightpack::decompress(archive, folder.path().join("out"), options).unwrap();
    let restored = fs::read(folder.path().join("out")).unwrap();
    if weightpack::inspect(archive).unwrap()[0].loss.is_none() {
        return restored;
    }
    assert!(open(restored.clone()).lossy().is_some());
    let header_len = |file: &[u8]| 8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
    let source = load_bytes(None, &[Tensor::whole_file(archive).unwrap()]).unwrap().remove(0);
    [&source[..header_len(&source)], &restored[header_len(&restored)..]].concat()
}

fn tensors_hash(gpu: Option<&GpuLoader>, tensors: &[Tensor], options: &Options) -> Result<String> {
    // The hashes cover the tensors that the first release could load.
    let is_covered = |tensor: &&Tensor| tensor.unloadable().is_none() && tensor.blocks().is_none();
    let mut tensors = Vec::from_iter(tensors.iter().filter(is_covered).cloned());
    tensors.sort_by(|a, b| a.name().cmp(b.name()));
    let describe = |(tensor, bytes): (&Tensor, Vec<u8>)| {
        format!("{} {} {:?} {}\n", tensor.name(), tensor.dtype(), tensor.shape(), hash(&bytes))
    };
    let lines: String = tensors.iter().zip(load_with(gpu, &tensors, options)?).map(describe).collect();
    Ok(hash(lines.as_bytes()))
}

fn all_open(gpu: Option<&GpuLoader>, options: &Options) {
    for Frozen { path, content, tensors, .. } in archives() {
        assert_eq!(hash(&restore(&path, options)), content, "{path:?}");
        let checkpoint = Checkpoint::open(&path).unwrap();
        assert_eq!(tensors_hash(gpu, checkpoint.tensors(), options).unwrap(), tensors, "{path:?}");
    }
    assert_eq!(restore(&path_of("empty.wpk"), options), b"");
    let ramp = load_with(gpu, Checkpoint::open(path_of("ramp.hct")).unwrap().tensors(), options).unwrap();
    let values = Vec::from_iter(ramp[0].as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)));
    assert_eq!(values.len(), 32 * 48);
    assert!(values.iter().enumerate().all(|(index, value)| (value - index as f32 / 1000.0).abs() < 2e-3));
}

#[test]
fn version_1_opens_on_every_instruction_set() {
    Isa::available().for_each(|isa| all_open(None, &options().isa(isa)));
}

#[test]
fn version_1_opens_on_the_gpu() {
    on_gpu(|| all_open(Some(&GpuLoader::new(0).unwrap()), &options().device(Device::Cuda(0))));
}

#[test]
fn version_1_is_what_the_document_says_and_has_every_codec() {
    let base = oracle(&restore(&path_of("best.safetensors.wpk"), &Options::new()));
    let mut codecs = BTreeSet::new();
    for Frozen { path, bytes, content, .. } in archives() {
        let decoded = reference::archive_over(&bytes, standard_chunk, |name| Some(&base.get(name)?.2));
        assert_eq!(hash(&decoded.unwrap()), content, "{path:?}");
        codecs.extend(weightpack::inspect(&path).unwrap()[0].codecs.iter().map(|used| used.codec));
    }
    assert_eq!(
        Vec::from_iter(codecs),
        ["difference", "duplicate", "filtered", "lz4", "rans", "sparse", "stored", "zstd"]
    );
}

#[test]
fn copied_headers_spare_reads_and_give_the_same_tensors() {
    struct Counted(Vec<u8>, &'static AtomicUsize);
    impl Source for Counted {
        fn size(&self) -> io::Result<u64> {
            self.0.size()
        }

        fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
            self.1.fetch_add(1, Relaxed);
            self.0.read_at(offset, buffer)
        }

        fn is_remote(&self) -> bool {
            true
        }
    }
    static READS: AtomicUsize = AtomicUsize::new(0);
    let archive = archives().into_iter().find(|archive| archive.path.ends_with("headers.npz.wpk")).unwrap();
    let reads_to_open = |bytes: Vec<u8>| {
        READS.store(0, Relaxed);
        let checkpoint = Checkpoint::from_source("headers", Counted(bytes, &READS)).unwrap();
        let reads = READS.load(Relaxed);
        assert_eq!(tensors_hash(None, checkpoint.tensors(), &Options::new()).unwrap(), archive.tensors);
        reads
    };
    // A reader passes over a section of an unknown name in lower case.
    let mut without = archive.bytes.clone();
    let tag = without.windows(4).rposition(|tag| tag == b"head").unwrap();
    without[tag] = b'x';
    assert!(reads_to_open(archive.bytes.clone()) < reads_to_open(reseal(without)));
}

/// Flips up to three bits, and often near an end, where the header and the index are. Or it cuts off the end, or
/// cuts out a stretch.
fn damage(rng: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    let len = bytes.len();
    match rng.below(8) {
        0 => bytes.truncate(rng.below(len)),
        1 => {
            let start = rng.below(len);
            bytes.drain(start..=start + rng.below(len - start));
        }
        _ => {
            let near = rng.below(len.min(300));
            let at = [near, len - 1 - near, rng.below(len), rng.below(len)][rng.below(4)];
            let flips = BTreeSet::from_iter((0..=rng.below(3)).map(|_| (8 * at + rng.below(64)) % (8 * len)));
            flips.into_iter().for_each(|bit| bytes[bit / 8] ^= 1 << (bit % 8));
        }
    }
    bytes
}

/// Every damaged archive fails `verify`, and a load fails unless it reads none of the damage. With the checksums
/// mended, the decoders meet the damage, and `verify` passes only what restores the right bytes.
fn no_damage_gives_a_wrong_byte(gpu: Option<&GpuLoader>, cases: usize) {
    let options = options().threads(1);
    let options = if gpu.is_some() { options.device(Device::Cuda(0)) } else { options };
    let (archives, folder, mut rng) = (archives(), tempfile::tempdir().unwrap(), Rng(1));
    let (path, mut refused) = (folder.path().join("bad.wpk"), 0);
    let is_about_content = |error: &weightpack::Error| {
        use ErrorKind::*;
        let kinds = [WrongFormat, Truncated, Corrupt, TooNew, OverLimit, WrongBase];
        assert!(kinds.contains(&error.kind()) && error.file() == Some(&*path), "{error}");
    };
    for (case, archive) in archives.iter().cycle().take(cases).enumerate() {
        let bytes = damage(&mut rng, archive.bytes.clone());
        let load = || Checkpoint::open(&path).and_then(|found| tensors_hash(gpu, found.tensors(), &options));
        // Making a GPU's loader for each case would take far longer than the case.
        let checking = if case % 50 == 0 { options.clone() } else { options.clone().device(Device::Cpu) };
        fs::write(&path, &bytes).unwrap();
        is_about_content(&weightpack::verify(&path, &checking).expect_err("a damaged archive passed"));
        match load().inspect_err(is_about_content) {
            Ok(tensors) => assert_eq!(tensors, archive.tensors, "case {case}"),
            Err(_) => refused += 1,
        }
        if bytes.len() == archive.bytes.len() {
            fs::write(&path, reseal(bytes)).unwrap();
            let loaded = load();
            if weightpack::verify(&path, &checking).is_ok() {
                assert_eq!(hash(&restore(&path, &checking)), archive.content, "case {case}");
                assert_eq!(loaded.unwrap(), archive.tensors, "case {case}");
            }
        }
    }
    assert!(refused > cases * 9 / 10, "{refused} of {cases} loads were refused");
}

#[test]
fn ten_thousand_flips_and_cuts_give_no_wrong_byte() {
    no_damage_gives_a_wrong_byte(None, 10_000);
}

#[test]
fn flips_and_cuts_give_no_wrong_byte_on_the_gpu() {
    let cases = scaled(40, 10_000);
    on_gpu(|| no_damage_gives_a_wrong_byte(Some(&GpuLoader::new(0).unwrap()), cases));
}
