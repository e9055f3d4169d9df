//! PyTorch's zip files: a pickle that describes the tensors, and a member for each storage that they are views of.

use std::collections::HashMap;

use super::listing::{Listing, MOST_AXES, SOLE_NAME};
use super::pickle::{Id, OTHER, Pickle, Value};
use super::view::Unloadable;
use super::zip::Member;
use super::{at_most, invalid};
use crate::formats::store::Store;
use crate::{Dtype, Result};

const FORMAT: &str = "PyTorch";
const MOST_PICKLE: usize = 32 << 20;
const MOST_DEPTH: usize = 128;
/// A value is visited once for each way that leads to it.
const MOST_VISITS: usize = 1 << 23;
const MOST_NAME: usize = 1 << 16;
/// A module's attributes of these names hold what `state_dict` lists without them.
const MODULE_PARTS: [&[u8]; 3] = [b"_parameters", b"_buffers", b"_modules"];

/// Lists the tensors, if this is PyTorch's. Its members are all in one folder.
pub(super) fn list(store: &Store<'_>, members: &[Member]) -> Result<Option<Listing>> {
    let Some((folder, _)) = members.first().and_then(|first| first.name.split_once('/')) else {
        return Ok(None);
    };
    let mut by_name = HashMap::new();
    for member in members {
        let name = member.name.strip_prefix(folder).and_then(|rest| rest.strip_prefix('/'));
        if name.and_then(|name| by_name.insert(name, member)).is_some() {
            return Err(invalid(FORMAT, format_args!("it has {} twice", member.name)));
        }
    }
    let Some(pickle) = by_name.get("data.pkl") else { return Ok(None) };
    let order = by_name.get("byteorder").map(|member| member.read(store, 16)).transpose()?;
    let pickle = pickle.read(store, MOST_PICKLE)?;
    let pickle = &Pickle::parse(&pickle)?;
    let is_little_endian = order.is_none_or(|order| order == b"little");
    let (listing, path, ancestors) = (Listing::new(FORMAT), Vec::new(), Vec::new());
    let mut walk = Walk { pickle, members: by_name, is_little_endian, listing, path, ancestors, visits: 0 };
    walk.visit(pickle.root, false)?;
    Ok(Some(walk.listing))
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Text(&'a [u8]),
    Number(i64),
}

/// A search for tensors, which names each by the keys and positions that lead to it.
struct Walk<'a> {
    pickle: &'a Pickle<'a>,
    members: HashMap<&'a str, &'a Member>,
    is_little_endian: bool,
    listing: Listing,
    path: Vec<Step<'a>>,
    ancestors: Vec<Id>,
    visits: u64,
}

/// The arguments from which a tensor would be rebuilt.
struct Described<'a> {
    member: &'a Member,
    dtype: std::result::Result<Dtype, String>,
    first: u64,
    shape: Vec<u64>,
    strides: Vec<u64>,
    /// Whether PyTorch would negate or conjugate the values as they are read.
    is_lazy: bool,
}

impl<'a> Walk<'a> {
    fn visit(&mut self, id: Id, is_state: bool) -> Result<()> {
        self.visits += 1;
        at_most(self.visits, MOST_VISITS, "ways to pickled values")?;
        let value = self.pickle.get(id);
        if !matches!(value, Value::List(_) | Value::Dictionary(_) | Value::Object { .. })
            || self.ancestors.contains(&id)
        {
            return Ok(());
        }
        self.ancestors.push(id);
        at_most(self.ancestors.len() as u64, MOST_DEPTH, "pickled values within each other")?;
        match *value {
            Value::List(ref items) => {
                items
                    .iter()
                    .zip(0..)
                    .try_for_each(|(&item, index)| self.descend(Step::Number(index), item))?;
            }
            Value::Dictionary(ref items) => {
                for (&[key, item], index) in items.as_chunks().0.iter().zip(0..) {
                    match *self.pickle.get(key) {
                        Value::Text(key) if is_state && MODULE_PARTS.contains(&key) => {
                            self.visit(item, false)
                        }
                        Value::Text(key) => self.descend(Step::Text(key), item),
                        Value::Integer(key) => self.descend(Step::Number(key), item),
                        _ => self.descend(Step::Number(index), item),
                    }?;
                }
            }
            Value::Object { callee, arguments, state, items } => {
                self.call(callee, arguments, state == OTHER && items == OTHER)?;
                self.visit(items, false).and_then(|()| self.visit(state, true))?;
            }
            _ => {}
        }
        self.ancestors.pop();
        Ok(())
    }

    fn descend(&mut self, step: Step<'a>, id: Id) -> Result<()> {
        self.path.push(step);
        self.visit(id, false)?;
        self.path.pop();
        Ok(())
    }

    /// `is_final` says that nothing was done to the call's result.
    fn call(&mut self, callee: Id, arguments: Id, is_final: bool) -> Result<()> {
        let pickle = self.pickle;
        match (pickle.global(callee, "torch").unwrap_or_default(), pickle.list(arguments).unwrap_or_default())
        {
            (b"_rebuild_parameter" | b"_rebuild_parameter_with_state", &[tensor, ..]) => {
                self.visit(tensor, false)
            }
            // A tensor that has attributes, or is of a subclass.
            (b"_rebuild_from_type" | b"_rebuild_from_type_v2", &[callee, _, arguments, state]) => {
                self.rebuild(callee, arguments, is_final).and_then(|()| self.visit(state, true))
            }
            _ => self.rebuild(callee, arguments, is_final),
        }
    }

    fn rebuild(&mut self, callee: Id, arguments: Id, is_final: bool) -> Result<()> {
        let function = self.pickle.global(callee, "torch._utils").unwrap_or_default();
        let (b"_rebuild_tensor" | b"_rebuild_tensor_v2" | b"_rebuild_tensor_v3" | b"_rebuild_qtensor") =
            function
        else {
            return self.visit(arguments, false);
        };
        let name = self.name()?;
        let described = self.describe(function, arguments).filter(|_| is_final);
        let Described { member, dtype, first, shape, strides, is_lazy } = described.ok_or_else(|| {
            invalid(FORMAT, "its description is malformed, or does not match its storage").in_tensor(&name)
        })?;
        let what = match dtype {
            Err(kind) => Unloadable::of_unknown_type(kind),
            Ok(dtype) if is_lazy => Unloadable::new(dtype.name(), "it is a negated or conjugated view"),
            Ok(dtype) if !self.is_little_endian => {
                Unloadable::new(dtype.name(), "its values are not little-endian")
            }
            Ok(dtype) => {
                return self.listing.add_strided(name, dtype, (shape, strides), &member.storage, first);
            }
        };
        self.listing.add_unloadable(name, shape, member.storage.range.clone(), what)
    }

    fn name(&self) -> Result<String> {
        let mut name = String::new();
        for (index, step) in self.path.iter().enumerate() {
            name.extend((index > 0).then_some('.'));
            match step {
                Step::Text(text) => name.push_str(&String::from_utf8_lossy(text)),
                Step::Number(number) => name.push_str(&number.to_string()),
            }
            at_most(name.len() as u64, MOST_NAME, "bytes in a name")?;
        }
        Ok(if self.path.is_empty() { SOLE_NAME.into() } else { name })
    }

    fn describe(&self, function: &[u8], arguments: Id) -> Option<Described<'a>> {
        let pickle = self.pickle;
        let (&[storage, first, shape, strides], rest) = pickle.list(arguments)?.split_first_chunk()?;
        let Value::Persistent(storage) = *pickle.get(storage) else { return None };
        let &[_, class, key, _, count] = pickle.list(storage)? else { return None };
        let short = |text: &'a [u8]| str::from_utf8(Some(text).filter(|text| text.len() < 256)?).ok();
        let member = *self.members.get(&*format!("data/{}", short(pickle.text(key)?)?))?;
        let named =
            |id| short(pickle.global(id, "torch")?).map(|name| dtype(name).ok_or_else(|| name.to_owned()));
        let class = named(class)?;
        if let Ok(dtype) = class
            && dtype.byte_len(&[pickle.count(count)?])? != member.storage.len()
        {
            return None;
        }
        let (dtype, flags) = match (function, rest) {
            (b"_rebuild_tensor_v3", &[_, _, dtype, ref flags @ ..]) => (named(dtype)?, flags),
            (b"_rebuild_tensor_v2", [_, _, flags @ ..]) => (class, flags),
            (b"_rebuild_tensor", []) => (class, rest),
            (b"_rebuild_qtensor", _) => (Err("quantised".into()), &[][..]),
            _ => return None,
        };
        let is_set = |&flags: &Id| {
            flags != OTHER && !matches!(pickle.get(flags), Value::Dictionary(flags) if flags.is_empty())
        };
        let counts = |id| -> Option<Vec<u64>> {
            pickle
                .list(id)
                .filter(|axes| axes.len() <= MOST_AXES)?
                .iter()
                .map(|&id| pickle.count(id))
                .collect()
        };
        let (first, shape, strides) = (pickle.count(first)?, counts(shape)?, counts(strides)?);
        Some(Described { member, dtype, first, shape, strides, is_lazy: flags.first().is_some_and(is_set) })
    }
}

/// The type of a class of storage, or the one that PyTorch calls this.
fn dtype(name: &str) -> Option<Dtype> {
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
