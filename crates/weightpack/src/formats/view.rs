//! Tensors whose bytes are not in their file as they are: strided, deflated, or of a kind that cannot be loaded.
//!
//! Each gets a range that is past the end of any file. The loaders hand those to this module.

use std::ops::Range;

use super::onnx::expand_varints;
use super::zip::{Deflated, inflate};
use super::{Record, listing::Found};
use crate::formats::store::Store;
use crate::{Dtype, Error, ErrorKind, HostBuffer, Options, Result, workers};

pub(super) const FIRST_POSITION: u64 = 1 << 61;
const GATHER_LEN: usize = 1 << 20;

/// How a tensor's stored bytes stand for it.
#[derive(Clone, Debug)]
pub(super) enum Form {
    /// Strides count values. Without them, the values are in row order.
    Values {
        dtype: Dtype,
        coding: Coding,
        strides: Option<Vec<u64>>,
    },
    Unloadable(Unloadable),
}

/// How stored bytes become values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Coding {
    Raw,
    /// The values start at this offset of what the bytes inflate to.
    Deflated(Deflated, u64),
    Varints,
}

#[derive(Clone, Debug)]
pub(super) struct Unloadable {
    /// What the file calls its type.
    pub(super) kind: String,
    pub(super) why: &'static str,
    /// The type that its bytes are best coded as.
    pub(super) like: Dtype,
    pub(super) record: Option<Record>,
}

impl Unloadable {
    pub(super) fn new(kind: impl Into<String>, why: &'static str) -> Self {
        Self { kind: kind.into(), why, like: Dtype::U8, record: None }
    }

    pub(super) fn of_unknown_type(kind: impl Into<String>) -> Self {
        Self::new(kind, "that type is not supported")
    }
}

#[derive(Debug)]
pub(crate) struct View {
    pub(crate) name: String,
    /// The bytes of the file that it is made from.
    pub(crate) stored: Range<u64>,
    start: u64,
    shape: Vec<u64>,
    form: Form,
}

impl View {
    pub(super) fn new(Found { name, shape, stored, form }: Found, start: u64) -> Self {
        Self { name, stored, start, shape, form }
    }

    /// The view whose range holds this position, or ends at it.
    pub(crate) fn at<'a>(store: &'a Store<'_>, position: u64) -> Option<&'a Self> {
        let views = &store.container.as_ref()?.views;
        views[..views.partition_point(|view| view.start <= position)].last()
    }

    pub(crate) fn unloadable(&self) -> Option<(&str, &[u64])> {
        if let Form::Unloadable(what) = &self.form { Some((&what.kind, &self.shape)) } else { None }
    }

    /// Fails unless it can be loaded.
    pub(crate) fn check(&self, store: &Store<'_>) -> Result<()> {
        let Form::Unloadable(Unloadable { kind, why, .. }) = &self.form else { return Ok(()) };
        let cause = format_args!("it is {kind} {:?}, and cannot be loaded: {why}", self.shape);
        Err(Error::new(ErrorKind::WrongFormat, cause).in_tensor(&self.name).in_file(&store.name))
    }

    /// Fills `target` with whole values from `position` on, given the stored bytes.
    pub(crate) fn fill(
        &self,
        stored: HostBuffer,
        position: u64,
        target: &mut [u8],
        options: &Options,
    ) -> Result<()> {
        let Form::Values { dtype, coding, strides } = &self.form else {
            unreachable!("a request is checked")
        };
        let (width, offset) = (dtype.bits() as usize / 8, (position - self.start) as usize);
        let (bytes, first) = match *coding {
            Coding::Raw => (stored, 0),
            Coding::Deflated(deflated, first) => (inflate(&stored, deflated)?, first as usize),
            Coding::Varints => (expand_varints(&stored, width, self.shape.iter().product())?, 0),
        };
        let values = &bytes[first..];
        let Some(strides) = strides else {
            target.copy_from_slice(&values[offset..][..target.len()]);
            return Ok(());
        };
        let gather = match width {
            1 => gather::<1>,
            2 => gather::<2>,
            4 => gather::<4>,
            _ => gather::<8>,
        };
        let threads = options.pace(false, GATHER_LEN, target.len() as u64).threads;
        workers::run(
            threads,
            (offset..).step_by(GATHER_LEN).zip(target.chunks_mut(GATHER_LEN)),
            |mut parts| {
                parts.try_for_each(|(offset, part)| {
                    gather(values, &self.shape, strides, (offset / width) as u64, part);
                    options.progress.advance(0)
                })
            },
        )
    }
}

/// Writes a strided tensor's values in row order, from the one of number `next` on.
fn gather<const WIDTH: usize>(
    values: &[u8],
    shape: &[u64],
    strides: &[u64],
    mut next: u64,
    target: &mut [u8],
) {
    let (values, mut target) = (values.as_chunks::<WIDTH>().0, target.as_chunks_mut::<WIDTH>().0);
    let (row_len, step) = (shape[shape.len() - 1], strides[strides.len() - 1]);
    while !target.is_empty() {
        let axes = shape.iter().zip(strides).rev();
        let (_, first) = axes
            .fold((next, 0), |(rest, sum), (extent, stride)| (rest / extent, sum + rest % extent * stride));
        let row;
        (row, target) = target.split_at_mut(target.len().min((row_len - next % row_len) as usize));
        for (value, index) in row.iter_mut().zip(0..) {
            *value = values[(first + index * step) as usize];
        }
        next += row.len() as u64;
    }
}
