//! Updates: sparse chunks, bases in memory, and applying in place.

use std::io::{self, Cursor};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use weightpack::cuda::DeviceBuffer;
use weightpack::{
    Checkpoint, Contents, Dtype, ErrorKind, Excerpt, GpuLoader, GpuSaver, Isa, Options, Source, Tensor,
    TensorData,
};
use weightpack_testkit::gpu::{on_gpu, scaled};
use weightpack_testkit::reference;
use weightpack_testkit::samples::{BF16, KINDS, NOISE, stepped};

use crate::support::*;

#[derive(Clone, PartialEq)]
struct Weight {
    name: String,
    dtype: Dtype,
    shape: [u64; 1],
    bytes: Vec<u8>,
}

fn weight(name: impl ToString, dtype: Dtype, bytes: Vec<u8>) -> Weight {
    Weight { name: name.to_string(), dtype, shape: [8 * bytes.len() as u64 / dtype.bits() as u64], bytes }
}

/// Every float type and some integers, from a few values to several chunks.
fn weights() -> Vec<Weight> {
    let values = |kind: &str, count| KINDS.iter().find(|found| found.0 == kind).unwrap().values(count, 1);
    vec![
        weight("large", Dtype::Bf16, values("bf16", 1_200_003)),
        weight("norm", Dtype::Bf16, values("bf16 near one", 576)),
        weight("half", Dtype::F16, values("f16", 50_000)),
        weight("single", Dtype::F32, values("f32", 50_000)),
        weight("e4m3", Dtype::F8E4M3, values("fp8", 50_001)),
        weight("e5m2", Dtype::F8E5M2, values("fp8", 5000)),
        weight("long", Dtype::I64, values("f64", 5000)),
    ]
}

fn step(old: &[Weight], rarity: usize) -> Vec<Weight> {
    let step = |old: &Weight| Weight {
        bytes: stepped(&old.bytes, old.dtype.bits() as usize / 8, rarity, 5),
        ..old.clone()
    };
    old.iter().map(step).collect()
}

fn over(old: &[Weight]) -> Options {
    let tensor =
        |w: &Weight| Tensor::from_source("old", &w.name, w.dtype, &w.shape, w.bytes.clone()).unwrap();
    Options::new().base(Checkpoint::from_tensors("old", old.iter().map(tensor)).unwrap())
}

fn save(new: &[Weight], options: &Options) -> Vec<u8> {
    let tensors = new.iter().map(|w| TensorData::on_host(&w.name, w.dtype, &w.shape, &w.bytes));
    let mut archive = Cursor::new(Vec::new());
    Contents::new("new", tensors, None).unwrap().write_packed(&mut archive, options).unwrap();
    archive.into_inner()
}

fn apply(weights: &mut [Weight], update: &Checkpoint) -> weightpack::Result<weightpack::Stats> {
    let pairs = weights.iter_mut().map(|w| (update.tensor(&w.name).unwrap(), &mut w.bytes[..]));
    weightpack::apply(pairs, &Options::new())
}

fn codecs(tensor: &Tensor) -> Vec<&'static str> {
    tensor.codecs().iter().map(|used| used.codec).collect()
}

#[test]
fn every_tensor_of_an_update_is_sparse_and_applies_loads_and_follows_the_format() {
    let old = weights();
    let new = step(&old, 100);
    let archive = save(&new, &over(&old));
    assert!(archive.len() < old.iter().map(|w| w.bytes.len()).sum::<usize>() / 100);
    for isa in Isa::available() {
        assert!(save(&new, &over(&old).isa(isa).threads(1)) == archive);
    }

    let base = |name: &str| Some(&old.iter().find(|w| w.name == name)?.bytes);
    let source = oracle(&reference::archive_over(&archive, standard_chunk, base).unwrap());
    let update = open(archive);
    for w in &new {
        let tensor = update.tensor(&w.name).unwrap();
        assert_eq!(codecs(tensor), ["sparse"], "{}", w.name);
        assert!(source[&w.name].2 == w.bytes);
        let rows = tensor.rows(7..w.shape[0] - 1).unwrap();
        let loaded = load_with(None, &[tensor.clone(), rows], &over(&old)).unwrap();
        let width = w.dtype.bits() as usize / 8;
        assert!(loaded[0] == w.bytes && loaded[1] == w.bytes[7 * width..w.bytes.len() - width]);
    }
    let mut held = old.clone();
    apply(&mut held, &update).unwrap();
    assert!(held == new);
}

#[test]
fn any_share_of_changes_is_exact_and_no_larger_than_the_weights_alone() {
    let old = &weights()[1..];
    let unrelated =
        old.iter().map(|w| Weight { bytes: NOISE.values(w.bytes.len(), 9), ..w.clone() }).collect();
    for new in [step(old, 1), step(old, 2), step(old, 8), step(old, 10_000), unrelated] {
        let archive = save(&new, &over(old));
        assert!(archive.len() <= save(&new, &Options::new()).len() + 200);
        let mut held = old.to_vec();
        apply(&mut held, &open(archive)).unwrap();
        assert!(held == new);
    }
}

#[test]
fn an_unchanged_tensor_costs_a_few_bytes_and_still_knows_a_wrong_base() {
    let layer = |n| weight(format!("model.layers.{n}.mlp.weight"), Dtype::Bf16, BF16.values(4000, n));
    let old: Vec<_> = (0..500).map(layer).collect();
    let archive = save(&old, &over(&old));
    assert!(archive.len() < 25 * old.len(), "{}", archive.len());

    let mut wrong = old.clone();
    wrong[499].bytes[7] ^= 1;
    assert_eq!(apply(&mut wrong, &open(archive)).unwrap_err().kind(), ErrorKind::WrongBase);
}

#[test]
fn a_new_tensor_is_not_made_from_another_of_the_update() {
    let old = [weight("layers.0.norm", Dtype::Bf16, BF16.values(4000, 1))];
    let new = [old[0].clone(), Weight { name: "layers.1.norm".into(), ..old[0].clone() }];
    let mut held = [old[0].clone(), weight("layers.1.norm", Dtype::Bf16, vec![0; 8000])];
    apply(&mut held, &open(save(&new, &over(&old)))).unwrap();
    assert!(held == new);
}

#[test]
fn a_tensor_in_memory_must_have_the_bytes_of_its_shape() {
    let made = Tensor::from_source("old", "w", Dtype::Bf16, &[3], vec![0; 5]);
    assert_says(made, &["old", "\"w\"", "5 bytes do not make"]);
}

#[test]
fn a_packed_index_and_its_links_are_checked() {
    let old = weights();
    let archive = save(&step(&old, 1000), &over(&old));
    let start = u64::from_le_bytes(archive[16..24].try_into().unwrap()) as usize;
    assert_eq!(archive[start..][..4], *b"PACK");
    let sections = weightpack_zstd::decompress(&archive[start + 12..], 1 << 20).unwrap();
    let section = |tag: &[u8], body: &[u8]| [tag, &(body.len() as u64).to_le_bytes(), body].concat();
    let packed = |sections: &[u8]| section(b"PACK", &weightpack_zstd::compress(sections, 1));
    let with_index =
        |index: &[u8]| Checkpoint::from_source("m", reference::reseal([&archive[..start], index].concat()));
    let path = |text: &str| section(b"path", &[&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat());

    with_index(&[sections.clone(), path("../old")].concat()).unwrap();
    let chunks_len = 12 + u64::from_le_bytes(sections[4..12].try_into().unwrap()) as usize;
    for (index, cause) in [
        (sections[..chunks_len].to_vec(), "has no link"),
        ([sections.clone(), path("/old")].concat(), "not a relative one"),
        ([packed(&sections), section(b"note", b"")].concat(), "stand alone"),
        (packed(&packed(&sections)), "stand alone"),
        (packed(&[sections.clone(), section(b"note", &[0; 1 << 20])].concat()), "packed index is invalid"),
    ] {
        assert_says(with_index(&index), &[cause]);
    }
}

struct Failing {
    bytes: Vec<u8>,
    fails: AtomicBool,
}

impl Source for Failing {
    fn size(&self) -> io::Result<u64> {
        self.bytes.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if self.fails.load(Relaxed) {
            Err(io::Error::other("gone"))
        } else {
            self.bytes.read_at(offset, buffer)
        }
    }
}

#[test]
fn an_excerpt_of_an_update_outlives_its_source() {
    let mut old = weights();
    let mut new = step(&old, 100);
    let source = Arc::new(Failing { bytes: save(&new, &over(&old)), fails: false.into() });
    let update = Checkpoint::from_source("update", source.clone()).unwrap();
    // That leaves a gap among the others.
    for weights in [&mut old, &mut new] {
        weights.retain(|w| w.name != "norm");
    }
    let excerpt = Excerpt::new(old.iter().map(|w| update.tensor(&w.name).unwrap()));
    let mut copy = vec![0; excerpt.byte_len() as usize];
    excerpt.read(0, &mut copy, &Options::new()).unwrap();
    source.fails.store(true, Relaxed);

    assert_says(apply(&mut old, &update), &["gone"]);
    apply(&mut old, &Checkpoint::from_tensors("update", excerpt.tensors_in(copy).unwrap()).unwrap()).unwrap();
    assert!(old == new);
}

#[test]
fn a_gpu_encodes_an_update_from_a_base_that_it_holds_and_applies_it() {
    on_gpu(|| {
        let loader = GpuLoader::new(0).unwrap();
        let gpu = loader.gpu();
        let mut old = weights();
        old[0] = weight("large", Dtype::Bf16, BF16.values(scaled(40_003, 3_000_003), 1));
        old.push(weight("replaced", Dtype::Bf16, BF16.values(40_000, 2)));
        old.push(weight("frozen", Dtype::Bf16, BF16.values(3000, 3)));
        let mut new = step(&old, 50);
        new[7].bytes = BF16.values(40_000, 4);
        new[8] = old[8].clone();
        new.push(weight("added", Dtype::Bf16, BF16.values(40_000, 5)));

        let upload =
            |weights: &[Weight]| Vec::from_iter(weights.iter().map(|w| gpu.upload(&w.bytes).unwrap()));
        let tensor = |(w, buffer): (&Weight, _)| {
            Tensor::from_source("old", &w.name, w.dtype, &w.shape, buffer).unwrap()
        };
        let base = Checkpoint::from_tensors("old", old.iter().zip(upload(&old)).map(tensor)).unwrap();
        let options = Options::new().base(base);
        let buffers = upload(&new);
        let tensors = new
            .iter()
            .zip(&buffers)
            .map(|(w, buffer)| TensorData::on_gpu(&w.name, w.dtype, &w.shape, buffer.slice(..)));
        let contents = Contents::new("new", tensors, None).unwrap();
        let saver = GpuSaver::new(0).unwrap();
        let [(first, report), (second, _)] = [(); 2].map(|()| {
            let mut archive = Cursor::new(Vec::new());
            let report = saver.write_packed(&contents, &mut archive, &options).unwrap();
            (archive.into_inner(), report)
        });
        assert!(first == second);
        assert_eq!(report.bytes_encoded_on_gpu, new.iter().map(|w| w.bytes.len() as u64).sum::<u64>());

        let update = open(first);
        for w in &new {
            let is_alone = ["replaced", "added"].contains(&&*w.name);
            assert_eq!(codecs(update.tensor(&w.name).unwrap()) == ["sparse"], !is_alone, "{}", w.name);
        }
        let wanted = || new.iter().map(|w| update.tensor(&w.name).unwrap());
        let holds_new = |buffers: &[DeviceBuffer]| {
            buffers.iter().zip(&new).all(|(buffer, w)| buffer.to_vec().unwrap() == w.bytes)
        };
        assert!(holds_new(&loader.load(wanted(), &options).unwrap().0));

        old.push(Weight { bytes: vec![0; 80_000], ..new[9].clone() });
        let targets = upload(&old);
        let apply_there = || {
            let pairs = wanted().zip(targets.iter().map(|target| target.slice(..)));
            loader.apply(pairs, &gpu.default_stream(), &Options::new())
        };
        assert_eq!(apply_there().unwrap().bytes_decoded_on_cpu, 0);
        assert!(holds_new(&targets));
        assert_eq!(apply_there().unwrap_err().kind(), ErrorKind::WrongBase);
        assert!(holds_new(&targets));
        apply(&mut old, &update).unwrap();
        assert!(old == new);
    });
}
