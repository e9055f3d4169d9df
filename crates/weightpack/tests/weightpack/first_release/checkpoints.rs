//! The crate `weightpack`: rust.md, smaller.md, containers.md and resident.md.

use std::path::Path;

use weightpack::cuda::{DeviceBuffer, DeviceSlice, Gpu, Stream};
use weightpack::resident::{GpuPacker, Home, Packed, ResidentStore};
use weightpack::{
    Checkpoint, Codec, Contents, Device, Dtype, Error, ErrorKind, GpuLoader, Options, Output, Progress,
    Report, Source, Tensor, TensorData,
};

use super::{Outcome, is_shared_between_threads};

fn the_example() -> weightpack::Result<()> {
    let (path, options) = (std::env::temp_dir().join("example.safetensors.wpk"), Options::new().force(true));
    let bytes = 1.5f32.to_le_bytes().repeat(6);
    let contents = Contents::new(&path, [TensorData::on_host("w", Dtype::F32, &[2, 3], &bytes)], None)?;
    let output = Output::create(&path, &options)?;
    contents.write_packed(output.file(), &options)?;
    output.commit()?;

    let checkpoint = Checkpoint::open(&path)?;
    let (on_host, _) = weightpack::load(checkpoint.tensors(), &options)?;
    assert_eq!(*on_host[0], bytes);
    if let Ok(loader) = GpuLoader::new(0) {
        let (on_gpu, stats) = loader.load(checkpoint.tensors(), &options)?;
        println!("{stats}; the first tensor is at {:#x}", on_gpu[0].address());
    }
    Ok(std::fs::remove_file(path)?)
}

fn files_and_folders(packed: &Path) -> Outcome {
    let options = Options::new().threads(2).codec(Codec::Zstd).device(Device::Cuda(0));
    let reports: [Report; 3] = [
        weightpack::compress("model.safetensors", packed, &options)?,
        weightpack::decompress(packed, "back.safetensors", &options)?,
        weightpack::verify(packed, &options)?,
    ];
    let _: [u64; 2] = [reports[0].bytes, reports[0].stored_bytes];
    for file in weightpack::inspect(packed)? {
        println!("{}: {} of {} bytes", file.path.display(), file.stored_bytes, file.bytes);
    }
    Ok(())
}

struct OwnSource(Vec<u8>);

impl Source for OwnSource {
    fn size(&self) -> std::io::Result<u64> {
        Ok(self.0.len() as u64)
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> std::io::Result<()> {
        bytes.copy_from_slice(&self.0[offset as usize..][..bytes.len()]);
        Ok(())
    }
}

fn choosing_tensors(bytes: Vec<u8>, target: &mut [u8]) -> Outcome {
    is_shared_between_threads::<(Checkpoint, Tensor, GpuLoader, Options, Progress)>();
    Checkpoint::from_source("bytes", bytes.clone())?;
    let checkpoint = Checkpoint::from_source("own", OwnSource(bytes))?;
    let tensor: &Tensor = checkpoint.tensor("w")?;
    let _: (&str, Dtype, &[u64], usize) = (tensor.name(), tensor.dtype(), tensor.shape(), tensor.byte_len());
    let _: Option<(&str, &[u64])> = tensor.unloadable();
    let rows: Tensor = tensor.rows(0..2u64)?;
    weightpack::load_into([(&rows, target)], &Options::new())?;
    Ok(())
}

fn loading_into_own_gpu_memory(loader: &GpuLoader, tensor: &Tensor, address: u64, stream: usize) -> Outcome {
    let gpu: &Gpu = loader.gpu();
    // SAFETY: this is never run.
    let (memory, stream) =
        unsafe { (gpu.borrow_memory(address, tensor.byte_len())?, gpu.borrow_stream(stream)) };
    loader.load_into([(tensor, memory)], &stream, &Options::new())?;
    Ok(())
}

fn saving_from_the_gpu(memory: DeviceSlice<'_>, output: &Output) -> Outcome {
    let contents = Contents::new("model", [TensorData::on_gpu("w", Dtype::Bf16, &[2, 3], memory)], None)?;
    contents.write_plain(output.file(), &Options::new())?;
    Ok(())
}

fn smaller_files(base: Checkpoint, tensor: &Tensor, on_host: &mut [u8], on_gpu: &DeviceBuffer) -> Outcome {
    let options = Options::new().best(true).base(base).bits(4.5);
    weightpack::apply([(tensor, on_host)], &options)?;
    let loader = GpuLoader::new(0)?;
    loader.apply([(tensor, on_gpu.slice(..))], &loader.gpu().default_stream(), &options)?;
    Ok(())
}

fn resident_tensors(gpu: &Gpu, checkpoint: &Checkpoint, memory: DeviceSlice<'_>, stream: &Stream) -> Outcome {
    let options = Options::new();
    let store = ResidentStore::load(gpu, checkpoint.tensors(), Home::Gpu, &options)?;
    store.decode("w", memory, stream)?;
    let from_file: Packed = Packed::from_tensor(checkpoint.tensor("w")?, &options)?;
    let from_gpu: Packed = GpuPacker::new(gpu)?.pack(memory, 2, stream, &options)?;
    ResidentStore::new(gpu, [("a".to_owned(), from_file), ("b".to_owned(), from_gpu)], Home::Host)?;
    Ok(())
}

fn watching_and_cancelling(error: &Error) -> bool {
    let progress = Progress::default();
    let _: Options = Options::new().progress(&progress);
    let _: [u64; 2] = [progress.done(), progress.total()];
    progress.cancel();
    matches!(
        error.kind(),
        ErrorKind::BadArgument
            | ErrorKind::Cancelled
            | ErrorKind::Corrupt
            | ErrorKind::Gpu
            | ErrorKind::Io(std::io::ErrorKind::NotFound)
            | ErrorKind::NoGpu
            | ErrorKind::NoSuchTensor
            | ErrorKind::OutOfMemory
            | ErrorKind::OverLimit
            | ErrorKind::TooNew
            | ErrorKind::Truncated
            | ErrorKind::WrongBase
            | ErrorKind::WrongFormat
    )
}

#[cfg(feature = "remote")]
fn an_address_for_a_path() -> weightpack::Result<Checkpoint> {
    Checkpoint::open("hf://owner/name")
}

#[cfg(feature = "async")]
async fn futures(loader: std::sync::Arc<GpuLoader>) -> Outcome {
    use weightpack::nonblocking;

    let checkpoint = nonblocking::open("model.safetensors.wpk").await?;
    let (on_host, _) = nonblocking::load(checkpoint.tensors().to_vec(), Options::new()).await?;
    nonblocking::load_to_gpu(loader, checkpoint.tensors().to_vec(), Options::new()).await?;
    nonblocking::save(
        "copy.safetensors.wpk",
        on_host,
        |held| Contents::new("copy", [TensorData::on_host("w", Dtype::U8, &[6], &held[0])], None),
        Options::new(),
    )
    .await?;
    nonblocking::run(Options::new(), |options| weightpack::verify("copy.safetensors.wpk", options)).await?;
    Ok(())
}
