//! Saving tensors that are in memory.

mod layout;

use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::path::Path;

use layout::Layout;
use weightpack_cuda::DeviceSlice;

use super::{GpuSaver, copy_store, pack_store};
use crate::error::InFile;
use crate::formats::store::Store;
use crate::{Codec, Dtype, Error, ErrorKind, Options, Report, Result, Tensor};

/// A tensor to save. Its bytes are only read.
#[derive(Clone, Debug)]
pub struct TensorData<'a> {
    name: &'a str,
    dtype: Dtype,
    shape: &'a [u64],
    bytes: Bytes<'a>,
}

#[derive(Clone, Copy, Debug)]
enum Bytes<'a> {
    Host(&'a [u8]),
    Gpu(DeviceSlice<'a>),
}

impl Bytes<'_> {
    fn len(self) -> u64 {
        match self {
            Self::Host(bytes) => bytes.len() as u64,
            Self::Gpu(slice) => slice.len() as u64,
        }
    }
}

impl<'a> TensorData<'a> {
    /// A tensor in host memory, little-endian and in row-major order.
    pub fn on_host(name: &'a str, dtype: Dtype, shape: &'a [u64], bytes: &'a [u8]) -> Self {
        Self { name, dtype, shape, bytes: Bytes::Host(bytes) }
    }

    /// A tensor in GPU memory. The work that writes it must have finished before it is saved.
    pub fn on_gpu(name: &'a str, dtype: Dtype, shape: &'a [u64], bytes: DeviceSlice<'a>) -> Self {
        Self { name, dtype, shape, bytes: Bytes::Gpu(bytes) }
    }

    fn bad_argument(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::BadArgument, cause).in_tensor(self.name)
    }
}

/// Tensors and metadata, ready to be written. The same contents give the same safetensors file in any order.
///
/// ```
/// # use weightpack::{Checkpoint, Contents, Dtype, Options, TensorData};
/// let bytes = 1.5f32.to_le_bytes().repeat(6);
/// let contents = Contents::new("example", [TensorData::on_host("w", Dtype::F32, &[2, 3], &bytes)], None)?;
/// let mut archive = std::io::Cursor::new(Vec::new());
/// contents.write_packed(&mut archive, &Options::new())?;
///
/// let checkpoint = Checkpoint::from_source("example", archive.into_inner())?;
/// assert_eq!(checkpoint.tensor("w")?.shape(), [2, 3]);
/// # Ok::<(), weightpack::Error>(())
/// ```
pub struct Contents<'a> {
    name: &'a Path,
    layout: Layout<'a>,
}

impl<'a> Contents<'a> {
    /// Checks the tensors. Errors, now and later, use the name.
    pub fn new(
        name: &'a (impl AsRef<Path> + ?Sized),
        tensors: impl IntoIterator<Item = TensorData<'a>>,
        metadata: Option<&BTreeMap<String, String>>,
    ) -> Result<Self> {
        let name = name.as_ref();
        Ok(Self { name, layout: Layout::new(tensors.into_iter().collect(), metadata).in_file(name)? })
    }

    /// Writes an archive. Use an [`Output`](crate::Output) to write a file safely.
    ///
    /// The first GPU that holds tensors encodes them itself, with a base too if that is on the same GPU. The CPU takes
    /// what remains: small or unaligned tensors, 8-byte types, data that needs another codec, and everything in the best
    /// mode, with a bit rate or with a base elsewhere. The report gives the shares. For many saves, keep a [`GpuSaver`].
    pub fn write_packed(&self, sink: impl Write + Seek + Send, options: &Options) -> Result<Report> {
        let saver =
            self.layout.gpu().map(|gpu| GpuSaver::new(gpu.info().ordinal)).transpose().in_file(self.name)?;
        self.write_packed_with(saver.as_ref(), sink, options)
    }

    pub(super) fn write_packed_with(
        &self,
        saver: Option<&GpuSaver>,
        sink: impl Write + Seek + Send,
        options: &Options,
    ) -> Result<Report> {
        let saver = saver.filter(|saver| can_encode(saver, options));
        match saver {
            Some(saver) => options.refuse_other_gpu(saver.ordinal()),
            None => options.refuse_gpu("packing host tensors, or with any but the default settings,"),
        }
        .in_file(self.name)?;
        let store = self.store(options)?;
        let report = options.progress.scope(|| pack_store(&store, saver, sink, self.name, &options.on_cpu()));
        saver.inspect(|saver| saver.trim());
        report
    }

    /// Writes a plain safetensors file. It refuses a codec, the best mode, a base and a bit rate.
    pub fn write_plain(&self, sink: impl Write + Send, options: &Options) -> Result<Report> {
        options.refuse_packing("a plain safetensors file").in_file(self.name)?;
        options.refuse_gpu("writing a plain file").in_file(self.name)?;
        copy_store(&self.store(options)?, sink, self.name, options)
    }

    fn store(&self, options: &Options) -> Result<Store<'_>> {
        let store = Store::plain(self.name, &self.layout)?;
        options.progress.expect(store.len());
        Ok(store)
    }
}

/// Whether the options leave a GPU anything to do.
fn can_encode(saver: &GpuSaver, options: &Options) -> bool {
    let holds = |tensor: &Tensor| {
        tensor.store.in_memory(tensor.entry.range.clone()).is_some_and(|bytes| bytes.on(&saver.gpu).is_some())
    };
    options.codec == Codec::Auto
        && !options.best
        && options.bits.is_none()
        && options.base.as_deref().is_none_or(|base| base.tensors().iter().any(holds))
}
