//! Compressed tensors that a GPU decodes by name.

use std::collections::BTreeMap;

use weightpack_cuda::rans::{Bundle, Decoder};
use weightpack_cuda::{self as cuda, DeviceSlice, Gpu, Home, Stream};

use super::packed::{Packed, check_target};
use crate::{Error, ErrorKind, Options, Result, Tensor};

/// An allocation wastes up to 2 MiB, so tensors share one of up to this size.
const BUNDLE_LEN: usize = 512 << 20;

/// Tensors held compressed for one GPU. It never changes, so threads and streams may share it.
#[derive(Debug)]
pub struct ResidentStore {
    bundles: Vec<Bundle>,
    places: BTreeMap<String, Place>,
}

#[derive(Clone, Copy, Debug)]
struct Place {
    bundle: usize,
    member: usize,
    len: usize,
}

impl ResidentStore {
    /// Reads tensors from a checkpoint, packed or plain. All pass through host memory, compressed.
    pub fn load<'a>(
        gpu: &Gpu,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        home: Home,
        options: &Options,
    ) -> Result<Self> {
        let read = |tensor: &Tensor| Ok((tensor.name().to_owned(), Packed::from_tensor(tensor, options)?));
        Self::new(gpu, tensors.into_iter().map(read).collect::<Result<Vec<_>>>()?, home)
    }

    /// Takes tensors that are already compressed. If they do not fit, the error says how much they all need.
    pub fn new(gpu: &Gpu, tensors: impl IntoIterator<Item = (String, Packed)>, home: Home) -> Result<Self> {
        let (mut groups, mut places, mut filled) = (Vec::<Vec<Packed>>::new(), BTreeMap::new(), 0);
        for (name, tensor) in tensors {
            Packed::for_bundle([&tensor]).map_err(|error| error.in_tensor(&name))?;
            filled += tensor.stored_len();
            if groups.is_empty() || filled > BUNDLE_LEN {
                groups.push(Vec::new());
                filled = tensor.stored_len();
            }
            let bundle = groups.len() - 1;
            let place = Place { bundle, member: groups[bundle].len(), len: tensor.byte_len() };
            if places.insert(name.clone(), place).is_some() {
                return Err(Error::new(ErrorKind::BadArgument, "it is given twice").in_tensor(&name));
            }
            groups[bundle].push(tensor);
        }
        let groups = groups.iter().map(Packed::for_bundle).collect::<Result<Vec<_>>>()?;
        let decoder = Decoder::new(gpu)?;
        match groups.iter().map(|group| Bundle::new(&decoder, group, home)).collect() {
            Ok(bundles) => Ok(Self { bundles, places }),
            Err(cuda::Error::OutOfMemory { .. }) if home == Home::Gpu => {
                let needed = groups.iter().map(|group| Bundle::measure(group) as u64).sum();
                Err(cuda::Error::OutOfMemory { needed, free: gpu.free_memory()? }.into())
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.places.keys().map(String::as_str)
    }

    /// A tensor's size once decoded.
    pub fn byte_len(&self, name: &str) -> Result<usize> {
        Ok(self.find(name)?.len)
    }

    /// The bytes that all the tensors take in their home.
    pub fn stored_len(&self) -> usize {
        self.bundles.iter().map(Bundle::stored_len).sum()
    }

    /// Queues the decoding of a tensor into memory of its size, which for a lossy tensor must be aligned to 4
    /// bytes. Nothing is allocated or waited for, and a CUDA graph can capture it.
    pub fn decode(&self, name: &str, to: DeviceSlice<'_>, stream: &Stream) -> Result<()> {
        let Place { bundle, member, len } = self.find(name)?;
        let bundle = &self.bundles[bundle];
        if !to.address().is_multiple_of(bundle.alignment(member)) {
            return Err(
                Error::new(ErrorKind::BadArgument, "its target is not aligned to 4 bytes").in_tensor(name)
            );
        }
        check_target(len, to.len())
            .and_then(|()| Ok(bundle.decode(member, to, stream)?))
            .map_err(|error| error.in_tensor(name))
    }

    fn find(&self, name: &str) -> Result<Place> {
        let missing = || Error::new(ErrorKind::NoSuchTensor, "there is no such tensor").in_tensor(name);
        self.places.get(name).copied().ok_or_else(missing)
    }
}
