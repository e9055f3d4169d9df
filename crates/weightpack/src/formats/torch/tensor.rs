//! The arguments from which PyTorch would rebuild a dense tensor, and the storage that they refer to.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::formats::listing::{Listing, MAX_AXES, StoredValues, is_in_row_order};
use crate::formats::pickle::{Id, NONE, Pickle, Value};
use crate::formats::view::{Coding, Unloadable};
use crate::{Dtype, Result};

/// Two FP4 values in a byte. PyTorch counts bytes in a shape, and safetensors counts values.
const FP4_PAIRS: &str = "float4_e2m1fn_x2";

/// The storages that one pickle may refer to.
pub(super) struct Storages {
    pub(super) by_key: BTreeMap<String, StoredValues>,
    pub(super) is_little_endian: bool,
}

/// A pickle's reference to a storage.
pub(super) struct StorageRef<'a> {
    pub(super) key: &'a str,
    /// Such as `FloatStorage`.
    class: &'a str,
    pub(super) count: u64,
    /// The value at which the pickle's storage starts. Before PyTorch 0.4, one could be a view of another.
    first: u64,
}

impl<'a> StorageRef<'a> {
    pub(super) fn parse(pickle: &'a Pickle, id: Id) -> Option<Self> {
        let (&[_, class, key, _device, count], rest) = pickle.list(id)?.split_first_chunk()?;
        let first = match *rest {
            [] | [NONE] => 0,
            [view] => pickle.count(*pickle.list(view)?.get(1)?)?,
            _ => return None,
        };
        let class = pickle.global(class).filter(|class| class.package == "torch")?.name;
        Some(Self { key: pickle.text(key)?, class, count: pickle.count(count)?, first })
    }

    /// `None` if the class is unknown.
    pub(super) fn byte_len(&self) -> Option<u64> {
        let width = match self.class {
            "ComplexDoubleStorage" => 16,
            "QInt32Storage" => 4,
            "QInt8Storage" | "QUInt8Storage" | "QUInt4x2Storage" | "QUInt2x4Storage" => 1,
            class => dtype(class)?.bits() / 8,
        };
        self.count.checked_mul(width.into())
    }

    fn find<'s>(&self, storages: &'s Storages) -> Option<&'s StoredValues> {
        let storage = storages.by_key.get(self.key)?;
        (dtype(self.class).is_none() || self.byte_len() == Some(storage.len())).then_some(storage)
    }
}

pub(super) struct Dense<'a> {
    pub(super) key: &'a str,
    storage: &'a StoredValues,
    /// What PyTorch calls its type, or the class of its storage.
    kind: &'a str,
    first: u64,
    shape: Vec<u64>,
    strides: Vec<u64>,
    /// Why it cannot be loaded, whatever its type.
    obstacle: Option<&'static str>,
}

impl<'a> Dense<'a> {
    pub(super) fn is_rebuilt_by(function: &str) -> bool {
        matches!(
            function,
            "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3" | "_rebuild_qtensor"
        )
    }

    /// Gives `None` if the arguments are malformed, or do not match the storage.
    pub(super) fn parse(
        pickle: &'a Pickle,
        storages: &'a Storages,
        function: &str,
        arguments: &[Id],
    ) -> Option<Self> {
        let (&[storage, first, shape, strides], rest) = arguments.split_first_chunk()?;
        let Value::Persistent(storage) = *pickle.get(storage) else { return None };
        let reference = StorageRef::parse(pickle, storage)?;
        let mut tensor = Self::of_storage(&reference, storages)?;
        tensor.first = reference.first.checked_add(pickle.count(first)?)?;
        tensor.shape = pickle.counts(shape, MAX_AXES)?;
        tensor.strides = pickle.counts(strides, MAX_AXES)?;
        let flags = match (function, rest) {
            ("_rebuild_tensor", []) => None,
            ("_rebuild_tensor_v2", [_requires_grad, _hooks, flags @ ..]) => flags.first(),
            ("_rebuild_tensor_v3", [_requires_grad, _hooks, dtype, flags @ ..]) => {
                tensor.kind = pickle.global(*dtype).filter(|dtype| dtype.package == "torch")?.name;
                flags.first()
            }
            ("_rebuild_qtensor", _) => {
                tensor.kind = "quantised";
                None
            }
            _ => return None,
        };
        if flags.is_some_and(|&flags| flags != NONE && pickle.pairs(flags) != Some(&[])) {
            tensor.obstacle = Some("it is a negated or conjugated view");
        }
        Some(tensor)
    }

    /// All of a storage, as a vector.
    pub(super) fn of_storage(reference: &StorageRef<'a>, storages: &'a Storages) -> Option<Self> {
        Some(Self {
            key: reference.key,
            storage: reference.find(storages)?,
            kind: reference.class,
            first: 0,
            shape: vec![reference.count],
            strides: vec![1],
            obstacle: (!storages.is_little_endian).then_some("its values are not little-endian"),
        })
    }

    /// The bytes of its storage.
    pub(super) fn stored(&self) -> Range<u64> {
        self.storage.range.clone()
    }

    pub(super) fn add_to(self, listing: &mut Listing, name: String) -> Result<()> {
        let Self { storage, kind, first, shape, strides, obstacle, .. } = self;
        let what = match (dtype(kind), obstacle) {
            (Some(dtype), None) => return listing.add_strided(name, dtype, shape, strides, storage, first),
            (Some(dtype), Some(why)) => Unloadable::new(dtype.name(), why),
            (None, None) if kind == FP4_PAIRS => {
                if let Some((shape, values)) = as_fp4(&shape, &strides, storage, first) {
                    return listing.add_whole(name, Dtype::F4, shape, values);
                }
                Unloadable::new(kind, "its pairs of values are not stored in row order")
            }
            (None, _) => Unloadable::of_unknown_type(kind),
        };
        listing.add_unloadable(name, shape, storage.range.clone(), what)
    }
}

/// The shape in values and the bytes of an FP4 tensor, if it lies in its storage as it would in safetensors.
fn as_fp4(
    pairs: &[u64],
    strides: &[u64],
    storage: &StoredValues,
    first: u64,
) -> Option<(Vec<u64>, StoredValues)> {
    let end = first.checked_add(Dtype::U8.byte_len(pairs)?)?;
    let is_plain = storage.coding == Coding::Raw
        && end <= storage.len()
        && pairs.len() == strides.len()
        && (end == first || is_in_row_order(pairs.iter().copied().zip(strides.iter().copied())));
    let mut shape = pairs.to_vec();
    let row_len = shape.last_mut().filter(|_| is_plain)?;
    *row_len = row_len.checked_mul(2)?;
    Some((shape, StoredValues::raw(storage.range.start + first..storage.range.start + end)))
}

/// The type of a class of storage, or the one that PyTorch and `ml_dtypes` call this.
pub(super) fn dtype(name: &str) -> Option<Dtype> {
    Some(match name {
        "BoolStorage" | "bool" => Dtype::Bool,
        "ByteStorage" | "UntypedStorage" | "uint8" => Dtype::U8,
        "CharStorage" | "int8" => Dtype::I8,
        "ShortStorage" | "int16" => Dtype::I16,
        "IntStorage" | "int32" => Dtype::I32,
        "LongStorage" | "int64" => Dtype::I64,
        "HalfStorage" | "float16" => Dtype::F16,
        "BFloat16Storage" | "bfloat16" => Dtype::Bf16,
        "FloatStorage" | "float32" => Dtype::F32,
        "DoubleStorage" | "float64" => Dtype::F64,
        "ComplexFloatStorage" | "complex64" => Dtype::C64,
        "uint16" => Dtype::U16,
        "uint32" => Dtype::U32,
        "uint64" => Dtype::U64,
        "float8_e4m3fn" => Dtype::F8E4M3,
        "float8_e4m3fnuz" => Dtype::F8E4M3Fnuz,
        "float8_e5m2" => Dtype::F8E5M2,
        "float8_e5m2fnuz" => Dtype::F8E5M2Fnuz,
        "float8_e8m0fnu" => Dtype::F8E8M0,
        _ => return None,
    })
}
