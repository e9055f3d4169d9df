//! Models, archives and loads that the tests share.

use std::collections::BTreeMap;
use std::io::{self, Cursor};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use weightpack::{Checkpoint, Codec, GpuLoader, Options, Result, Source, Tensor};
use weightpack_testkit::samples::{BF16, KINDS, NOISE, safetensors};

pub const CODECS: [Codec; 3] = [Codec::Auto, Codec::Zstd, Codec::Lz4];

pub fn pack_with(source: &[u8], options: &Options) -> Vec<u8> {
    let mut archive = Cursor::new(Vec::new());
    let report = weightpack::pack("source", source, &mut archive, options).unwrap();
    assert_eq!((report.bytes, report.stored_bytes), (source.len() as u64, archive.get_ref().len() as u64));
    archive.into_inner()
}

pub fn pack(source: &[u8]) -> Vec<u8> {
    pack_with(source, &Options::new())
}

pub fn open(bytes: Vec<u8>) -> Checkpoint {
    Checkpoint::from_source("model.wpk", bytes).unwrap()
}

/// A file with every form of chunk, and tensors at odd offsets.
pub fn model() -> Vec<u8> {
    let mut tensors = vec![("odd".to_owned(), "U8", vec![3], vec![1, 2, 3])];
    for kind in &KINDS {
        let dtype = ["U8", "BF16", "F32", "I64"][kind.1.ilog2() as usize];
        tensors.push((kind.0.to_owned(), dtype, vec![40, 1001], kind.values(40_040, 1)));
    }
    let large = BF16.values(700_000, 2);
    tensors.extend(["large", "twin"].map(|name| (name.to_owned(), "BF16", vec![700, 1000], large.clone())));
    tensors
        .extend((0..50).map(|i| (format!("small.{i}"), "BF16", vec![i * 9], BF16.values(i as usize * 9, i))));
    tensors.push(("scalar".into(), "F32", vec![], NOISE.values(4, 3)));
    safetensors(
        &tensors
            .iter()
            .map(|(name, dtype, shape, data)| (&**name, *dtype, &shape[..], &data[..]))
            .collect::<Vec<_>>(),
    )
}

/// One bf16 tensor, `w`, of this many values.
pub fn one_tensor(count: usize, seed: u64) -> Vec<u8> {
    safetensors(&[("w", "BF16", &[count as u64], &BF16.values(count, seed))])
}

pub type Tensors = BTreeMap<String, (String, Vec<u64>, Vec<u8>)>;

/// What the safetensors library finds in a file.
pub fn oracle(file: &[u8]) -> Tensors {
    let describe = |view: safetensors::tensor::TensorView<'_>| {
        (
            view.dtype().to_string(),
            view.shape().iter().map(|&extent| extent as u64).collect(),
            view.data().to_vec(),
        )
    };
    safetensors::SafeTensors::deserialize(file)
        .unwrap()
        .iter()
        .map(|(name, view)| (name.to_owned(), describe(view)))
        .collect()
}

/// Loads on the GPU if there is a loader, and checks the buffers' alignment.
pub fn load_bytes(gpu: Option<&GpuLoader>, tensors: &[Tensor]) -> Result<Vec<Vec<u8>>> {
    let options = Options::new().threads(3);
    Ok(match gpu {
        Some(gpu) => {
            let (buffers, stats) = gpu.load(tensors, &options)?;
            assert_eq!(stats.bytes_decoded_on_cpu, 0);
            assert!(buffers.iter().all(|buffer| buffer.address() % 256 == 0));
            buffers.iter().map(|buffer| buffer.to_vec().unwrap()).collect()
        }
        None => {
            let buffers = weightpack::load(tensors, &options)?.0;
            assert!(buffers.iter().all(|buffer| buffer.as_ptr().addr() % 64 == 0));
            buffers.iter().map(|buffer| buffer.to_vec()).collect()
        }
    })
}

/// Loads on the GPU if there is a loader.
pub fn load_with(gpu: Option<&GpuLoader>, tensors: &[Tensor], options: &Options) -> Result<Vec<Vec<u8>>> {
    Ok(match gpu {
        Some(gpu) => gpu.load(tensors, options)?.0.iter().map(|buffer| buffer.to_vec().unwrap()).collect(),
        None => weightpack::load(tensors, options)?.0.iter().map(|buffer| buffer.to_vec()).collect(),
    })
}

/// Decodes the Zstandard and LZ4 chunks for the reference decoder.
pub fn standard_chunk(codec: usize, payload: &[u8], len: usize) -> Option<Vec<u8>> {
    match codec {
        2 => weightpack_zstd::decompress(payload, len).ok(),
        _ => lz4_flex::block::decompress(payload, len).ok(),
    }
}

pub fn load_all(gpu: Option<&GpuLoader>, checkpoint: &Checkpoint) -> Result<Tensors> {
    let describe = |(tensor, bytes): (&Tensor, _)| {
        (tensor.name().to_owned(), (tensor.dtype().to_string(), tensor.shape().to_vec(), bytes))
    };
    Ok(checkpoint.tensors().iter().zip(load_bytes(gpu, checkpoint.tensors())?).map(describe).collect())
}

/// Each path in a folder and below: a file's bytes, a broken link's target, or nothing for a folder.
pub fn tree(root: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let content = |path: &Path| match path.read_link() {
        Ok(target) if !path.exists() => Some(target.into_os_string().into_encoded_bytes()),
        _ => path.is_file().then(|| std::fs::read(path).unwrap()),
    };
    let paths = walkdir::WalkDir::new(root).min_depth(1).into_iter().map(|entry| entry.unwrap().into_path());
    paths.map(|path| (path.strip_prefix(root).unwrap().to_owned(), content(&path))).collect()
}

/// A source that notes the size of each read, and may take its time.
pub struct Watched {
    pub bytes: Vec<u8>,
    pub delay: Duration,
    pub reads: Mutex<Vec<usize>>,
}

impl Watched {
    pub fn new(bytes: Vec<u8>, delay_ms: u64) -> std::sync::Arc<Self> {
        Self { bytes, delay: Duration::from_millis(delay_ms), reads: Mutex::default() }.into()
    }

    pub fn take_reads(&self) -> Vec<usize> {
        std::mem::take(&mut self.reads.lock().unwrap())
    }
}

impl Source for Watched {
    fn size(&self) -> io::Result<u64> {
        self.bytes.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.reads.lock().unwrap().push(buffer.len());
        std::thread::sleep(self.delay);
        self.bytes.read_at(offset, buffer)
    }
}

#[track_caller]
pub fn assert_says<T>(result: Result<T>, words: &[&str]) {
    let message = result.err().expect("it should fail").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
