//! Compressed tensors that a GPU decodes, or multiplies by, by name.

use std::collections::BTreeMap;

use weightpack_cuda::tiles::Product;
use weightpack_cuda::{self as cuda, DeviceSlice, Gpu, Home, Stream};

use super::packed::Packed;
use super::placer::Placer;
use super::tensor::{Layout, ResidentTensor, bad_argument};
use crate::{Dtype, Error, ErrorKind, Options, Result, Tensor};

/// An allocation wastes up to 2 MiB, so tensors share one of up to about this size.
const SHARED_LEN: usize = 256 << 20;

/// Tensors held compressed for one GPU. It never changes, so threads and streams may share it.
#[derive(Debug, Default)]
pub struct ResidentStore {
    tensors: BTreeMap<String, ResidentTensor>,
    stored_len: usize,
}

/// Tensors with their names.
type Named<'a> = [(&'a str, &'a Packed)];

impl ResidentStore {
    /// Reads tensors from a checkpoint, packed or plain, into [`Layout::Rans`]. All pass through host memory,
    /// compressed.
    pub fn load<'a>(
        gpu: &Gpu,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        home: Home,
        options: &Options,
    ) -> Result<Self> {
        Self::load_as(gpu, tensors, Layout::Rans, home, options)
    }

    /// As [`load`](Self::load), in the layout that [`new_as`](Self::new_as) would give each tensor.
    pub fn load_as<'a>(
        gpu: &Gpu,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        layout: Layout,
        home: Home,
        options: &Options,
    ) -> Result<Self> {
        let read = |tensor: &Tensor| Ok((tensor.name().to_owned(), Packed::from_tensor(tensor, options)?));
        Self::new_as(gpu, tensors.into_iter().map(read).collect::<Result<Vec<_>>>()?, layout, home)
    }

    /// Takes tensors that are already compressed. If they do not fit, the error says how much they all need.
    pub fn new(gpu: &Gpu, tensors: impl IntoIterator<Item = (String, Packed)>, home: Home) -> Result<Self> {
        Self::new_as(gpu, tensors, Layout::Rans, home)
    }

    /// As [`new`](Self::new). With [`Layout::Tiles`], each lossless bf16 matrix or stack of matrices is tiled, unless it
    /// has too many outliers or a shape that wastes room. The other tensors stay in rANS.
    pub fn new_as(
        gpu: &Gpu,
        tensors: impl IntoIterator<Item = (String, Packed)>,
        layout: Layout,
        home: Home,
    ) -> Result<Self> {
        let mut packed = BTreeMap::new();
        for (name, tensor) in tensors {
            Packed::for_bundle(&[&tensor]).map_err(|error| error.in_tensor(&name))?;
            if packed.insert(name.clone(), tensor).is_some() {
                return Err(bad_argument("it is given twice").in_tensor(&name));
            }
        }
        let named = packed.iter().map(|(name, tensor)| (name.as_str(), tensor));
        let (to_tile, in_rans): (Vec<_>, Vec<_>) =
            named.partition(|(_, tensor)| layout == Layout::Tiles && least_tiled_len(tensor).is_some());
        match Self::place(gpu, &to_tile, &in_rans, home) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && home == Home::Gpu => {
                let needed = memory_needed(&to_tile, &in_rans)? as u64;
                Err(cuda::Error::OutOfMemory { needed, free: gpu.free_memory()? }.into())
            }
            placed => placed,
        }
    }

    fn place(gpu: &Gpu, to_tile: &Named<'_>, in_rans: &Named<'_>, home: Home) -> Result<Self> {
        let placer = Placer::new(gpu)?;
        let mut store = Self::default();
        let mut in_rans = in_rans.to_vec();
        for group in groups(to_tile) {
            let mut names = Vec::new();
            let mut made = Vec::new();
            for &(name, tensor) in group {
                match tile(gpu, &placer, tensor)? {
                    Some(tiled) => {
                        names.push(name.to_owned());
                        made.push(tiled);
                    }
                    None => in_rans.push((name, tensor)),
                }
            }
            let joined = placer.join_tiles(&Vec::from_iter(&made), home, &mut |len| gpu.allocate(len))?;
            store.stored_len += joined.iter().filter_map(ResidentTensor::tiled_len).sum::<usize>();
            store.tensors.extend(names.into_iter().zip(joined));
        }
        for group in groups(&in_rans) {
            let placed = placer.place(&unnamed(group), home, &mut |len| gpu.allocate(len))?;
            store.stored_len += placed.stored_len();
            let names = group.iter().map(|&(name, _)| name.to_owned());
            store.tensors.extend(names.zip(placed.tensors().iter().cloned()));
        }
        Ok(store)
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<&ResidentTensor> {
        let missing = || Error::new(ErrorKind::NoSuchTensor, "there is no such tensor").in_tensor(name);
        self.tensors.get(name).ok_or_else(missing)
    }

    /// A tensor's size once decoded.
    pub fn byte_len(&self, name: &str) -> Result<usize> {
        Ok(self.tensor(name)?.byte_len())
    }

    /// The bytes that all the tensors take in their home.
    pub fn stored_len(&self) -> usize {
        self.stored_len
    }

    /// [`ResidentTensor::decode`], by name.
    pub fn decode(&self, name: &str, to: DeviceSlice<'_>, stream: &Stream) -> Result<()> {
        self.tensor(name)?.decode(to, stream).map_err(|error| error.in_tensor(name))
    }

    /// [`ResidentTensor::multiply`], by name.
    pub fn multiply(&self, name: &str, product: Product<'_>, stream: &Stream) -> Result<()> {
        self.tensor(name)?.multiply(product, stream).map_err(|error| error.in_tensor(name))
    }
}

/// It is `None` for a tensor that is not to be tiled. A lossy one is far smaller as it is.
fn least_tiled_len(tensor: &Packed) -> Option<usize> {
    if tensor.dtype() != Dtype::Bf16 || tensor.is_lossy() {
        return None;
    }
    Placer::least_tiled_len(tensor.shape()).filter(|&len| len < tensor.byte_len())
}

fn tile(gpu: &Gpu, placer: &Placer, tensor: &Packed) -> Result<Option<ResidentTensor>> {
    let stream = gpu.default_stream();
    let raw = gpu.allocate(tensor.byte_len())?;
    placer.place(&[tensor], Home::Gpu, &mut |len| gpu.allocate(len))?.tensors()[0]
        .decode(raw.slice(..), &stream)?;
    placer.tile(raw.slice(..), tensor.shape(), &stream)
}

/// The bytes that the tensors take, and the most that making their tiles takes besides.
fn memory_needed(to_tile: &Named<'_>, in_rans: &Named<'_>) -> Result<usize> {
    let tiled_len =
        |group: &Named<'_>| group.iter().filter_map(|(_, tensor)| least_tiled_len(tensor)).sum::<usize>();
    let largest = to_tile.iter().map(|(_, tensor)| tensor.byte_len()).max().unwrap_or(0);
    let mut needed =
        tiled_len(to_tile) + groups(to_tile).into_iter().map(tiled_len).max().unwrap_or(0).max(largest);
    for group in groups(in_rans) {
        needed += Placer::rans_len(&unnamed(group))?;
    }
    Ok(needed)
}

fn unnamed<'a>(tensors: &Named<'a>) -> Vec<&'a Packed> {
    tensors.iter().map(|&(_, tensor)| tensor).collect()
}

/// Runs of neighbours that are to share an allocation.
fn groups<'s, 'a>(mut tensors: &'s Named<'a>) -> Vec<&'s Named<'a>> {
    let mut groups = Vec::new();
    while !tensors.is_empty() {
        let mut len = 0;
        let fitting = tensors.iter().take_while(|(_, tensor)| {
            len += tensor.stored_len();
            len <= SHARED_LEN
        });
        let (group, rest) = tensors.split_at(fitting.count().max(1));
        groups.push(group);
        tensors = rest;
    }
    groups
}
