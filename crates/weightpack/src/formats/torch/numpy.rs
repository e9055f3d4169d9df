//! NumPy arrays in a pickle, which holds their values itself.

use super::tensor;
use crate::formats::listing::{Listing, MAX_AXES, StoredValues};
use crate::formats::npy;
use crate::formats::pickle::{Global, Id, Pickle, Value};
use crate::formats::view::{Coding, Unloadable};
use crate::{Dtype, Result};

pub(super) struct Array {
    shape: Vec<u64>,
    pub(super) kind: Kind,
    /// Its axes, from the slowest to the fastest in its bytes.
    axis_order: Vec<usize>,
    /// Its bytes or, for objects, a list of them.
    pub(super) data: Id,
}

pub(super) enum Kind {
    Numbers(Dtype),
    /// Strings, dates and durations are no weights.
    NotNumbers,
    Objects,
    Unloadable(Unloadable),
}

/// The kind that a pickled `numpy.dtype` stands for.
fn kind(pickle: &Pickle, id: Id) -> Option<Kind> {
    let (Global { package: "numpy", name: "dtype" }, &[code, ..]) = pickle.call(id)? else { return None };
    let Value::Object(object) = pickle.get(id) else { return None };
    let byte_order = pickle.text(*pickle.list(object.state)?.get(1)?)?;
    if let Some(class) = pickle.global(code) {
        let dtype = tensor::dtype(class.name).filter(|_| class.package == "ml_dtypes" && byte_order != ">");
        return Some(
            dtype.map_or_else(|| Kind::Unloadable(Unloadable::of_unknown_type(class.name)), Kind::Numbers),
        );
    }
    let code = pickle.text(code)?;
    Some(match code.chars().next()? {
        'O' => Kind::Objects,
        'S' | 'U' | 'M' | 'm' => Kind::NotNumbers,
        _ => npy::dtype(&format!("{byte_order}{code}")).map_or_else(Kind::Unloadable, Kind::Numbers),
    })
}

fn axis_order(axes: usize, is_by_column: bool) -> Vec<usize> {
    if is_by_column { (0..axes).rev().collect() } else { (0..axes).collect() }
}

impl Array {
    /// Recognises what `ndarray.__setstate__` is given. It is known by its form, since subclasses and other
    /// libraries' arrays pass it on through calls of their own.
    pub(super) fn from_state(pickle: &Pickle, state: &[Id]) -> Option<Self> {
        let (&[version, shape, dtype, is_by_column, data], mask_and_fill) = state.split_first_chunk()?;
        let (Some(1), &Value::Bool(is_by_column), 0 | 2) =
            (pickle.count(version), pickle.get(is_by_column), mask_and_fill.len())
        else {
            return None;
        };
        let shape = pickle.counts(shape, MAX_AXES)?;
        let mut kind = kind(pickle, dtype)?;
        if let (Kind::Numbers(dtype), [_, _]) = (&kind, mask_and_fill) {
            kind = Kind::Unloadable(Unloadable::new(dtype.name(), "it is a masked array"));
        }
        Some(Self { axis_order: axis_order(shape.len(), is_by_column), shape, kind, data })
    }

    /// Parses the arguments of `_frombuffer`, which protocol 5 uses for arrays that have no gaps.
    pub(super) fn from_buffer(pickle: &Pickle, arguments: &[Id]) -> Option<Self> {
        let (&[data, dtype, shape, order], rest) = arguments.split_first_chunk()?;
        let mut shape = pickle.counts(shape, MAX_AXES)?;
        let mut axis_order = axis_order(shape.len(), pickle.text(order)? == "F");
        if let ("K", &[permutation]) = (pickle.text(order)?, rest) {
            // The shape is then that of the bytes, and NumPy transposes it by the permutation.
            let permutation =
                pickle.counts(permutation, MAX_AXES).filter(|axes| axes.len() == shape.len())?;
            let position = |stored: usize| permutation.iter().position(|&axis| axis == stored as u64);
            axis_order = (0..shape.len()).map(position).collect::<Option<_>>()?;
            shape = permutation.iter().map(|&axis| shape[axis as usize]).collect();
        }
        Some(Self { shape, kind: kind(pickle, dtype)?, axis_order, data })
    }

    /// Lists it, if it holds numbers. `origin` is where the pickle's positions count from in the file.
    pub(super) fn add_to(
        self,
        listing: &mut Listing,
        name: String,
        pickle: &Pickle,
        origin: Option<u64>,
    ) -> Result<()> {
        listing.pickled_arrays += 1;
        let what = match self.kind {
            Kind::NotNumbers | Kind::Objects => return Ok(()),
            Kind::Unloadable(what) => what,
            Kind::Numbers(dtype) if origin.is_none() => {
                Unloadable::new(dtype.name(), "it is within a deflated pickle")
            }
            Kind::Numbers(dtype) => {
                if let Some(values) = origin.and_then(|origin| self.values(pickle, dtype, origin)) {
                    let mut strides = vec![0; self.shape.len()];
                    let mut stride = 1u64;
                    for &axis in self.axis_order.iter().rev() {
                        strides[axis] = stride;
                        stride = stride.saturating_mul(self.shape[axis]);
                    }
                    return listing.add_strided(name, dtype, self.shape, strides, &values, 0);
                }
                Unloadable::new(dtype.name(), "its values are not in the pickle as bytes of the right length")
            }
        };
        listing.add_unloadable(name, self.shape, 0..0, what)
    }

    fn values(&self, pickle: &Pickle, dtype: Dtype, origin: u64) -> Option<StoredValues> {
        let len = dtype.byte_len(&self.shape)?;
        if len == 0 {
            return Some(StoredValues::raw(origin..origin));
        }
        let text = pickle.encoded_text(self.data);
        let Value::String(string) = pickle.get(text.unwrap_or(self.data)) else { return None };
        let range = origin + string.stored.start..origin + string.stored.end;
        let stored_len = range.end - range.start;
        if text.is_some() {
            (len..=2 * len)
                .contains(&stored_len)
                .then_some(StoredValues { range, coding: Coding::Latin1 { len } })
        } else {
            (stored_len == len).then(|| StoredValues::raw(range))
        }
    }
}
