//! Tensors whose bytes are not in their file as they are: strided, deflated, or of a kind that cannot be loaded.

use std::ops::Range;

use super::onnx::expand_varints;
use super::pickle::decode_latin1;
use super::zip::{Deflated, inflate};
use crate::{Dtype, Error, ErrorKind, HostBuffer, Progress, Result, workers};

/// How stored bytes become values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Coding {
    Raw,
    /// The values start at this offset of what the bytes inflate to.
    Deflated(Deflated, u64),
    Varints,
    /// Text in UTF-8 that has a character for each of `len` bytes.
    Latin1 {
        len: u64,
    },
}

#[derive(Clone, Debug)]
pub(super) struct Unloadable {
    /// What the file calls its type.
    pub(super) kind: String,
    pub(super) why: &'static str,
    /// The type that its bytes are best coded as.
    pub(super) like: Dtype,
    pub(super) external: Option<External>,
}

/// Where the values of an ONNX tensor are, if they are in another file. A checkpoint that is opened by its path
/// loads them from there.
#[derive(Clone, Debug)]
pub(crate) struct External {
    /// Relative to the model's folder.
    pub(crate) file: String,
    pub(crate) range: Range<u64>,
    pub(crate) dtype: Dtype,
}

impl Unloadable {
    pub(super) fn new(kind: impl Into<String>, why: &'static str) -> Self {
        Self { kind: kind.into(), why, like: Dtype::U8, external: None }
    }

    pub(super) fn text_len(&self) -> usize {
        self.kind.len() + self.external.as_ref().map_or(0, |external| external.file.len())
    }

    pub(super) fn of_unknown_type(kind: impl Into<String>) -> Self {
        Self::new(kind, "that type is not supported")
    }
}

/// A tensor that is listed, and cannot be loaded.
#[derive(Debug)]
pub(crate) struct UnloadableTensor {
    pub(super) what: Unloadable,
    /// Its shape as its file gives it.
    pub(crate) shape: Vec<u64>,
}

impl UnloadableTensor {
    /// What the file calls its type.
    pub(crate) fn kind(&self) -> &str {
        &self.what.kind
    }

    pub(crate) fn external(&self) -> Option<&External> {
        self.what.external.as_ref()
    }

    /// The error for an attempt to load it.
    pub(crate) fn refusal(&self) -> Error {
        let Unloadable { kind, why, .. } = &self.what;
        let cause = format_args!("it is {kind} {:?}, and cannot be loaded: {why}", self.shape);
        let error = Error::new(ErrorKind::WrongFormat, cause);
        match self.external() {
            Some(External { file, .. }) => {
                error.and(format_args!("open the model by its path, with {file} beside it"))
            }
            None => error,
        }
    }
}

/// Bytes of a file's content that decode, as a whole, to values of views.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Backing {
    pub(crate) stored: Range<u64>,
    coding: Coding,
    /// The bytes of its values.
    pub(crate) len: u64,
}

/// How to make a tensor's bytes, in row order, from those that its file has.
#[derive(Debug)]
pub(crate) struct View {
    pub(crate) name: String,
    /// The bytes of the file's content that it is made from.
    pub(crate) stored: Range<u64>,
    /// Those, with the bytes of the other views that lie among them, as the columns of a matrix do.
    pub(super) shared: Range<u64>,
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<u64>,
    pub(super) coding: Coding,
    /// In values. Without them, the values are in row order.
    pub(super) strides: Option<Vec<u64>>,
}

impl View {
    /// How many bytes a thread gathers at a time.
    pub(crate) const GATHER_LEN: usize = 1 << 20;

    /// The least that must be decoded to make any of it.
    pub(crate) fn own_backing(&self) -> Backing {
        self.backing(self.stored.clone())
    }

    /// What serves for it and for the views that lie among its bytes.
    pub(crate) fn shared_backing(&self) -> Backing {
        self.backing(self.shared.clone())
    }

    fn backing(&self, stored: Range<u64>) -> Backing {
        let (coding, len) = match self.coding {
            Coding::Raw => (Coding::Raw, stored.end - stored.start),
            Coding::Deflated(deflated, _) => (Coding::Deflated(deflated, 0), deflated.len),
            Coding::Latin1 { len } => (self.coding, len),
            Coding::Varints => (self.coding, self.shape.iter().product::<u64>() * self.width() as u64),
        };
        Backing { stored, coding, len }
    }

    fn width(&self) -> usize {
        self.dtype.bits() as usize / 8
    }

    /// The values of one of its backings, given that backing's stored bytes.
    pub(crate) fn decode(&self, stored: HostBuffer) -> Result<HostBuffer> {
        match self.coding {
            Coding::Raw => Ok(stored),
            Coding::Deflated(deflated, _) => inflate(&stored, deflated),
            Coding::Latin1 { len } => decode_latin1(&stored, len as usize),
            Coding::Varints => expand_varints(&stored, self.width(), self.shape.iter().product()),
        }
    }

    /// Fills `target` with whole values from byte `offset` of the tensor on, given the values of one of its backings.
    pub(crate) fn fill(
        &self,
        backing: &Backing,
        values: &[u8],
        offset: usize,
        target: &mut [u8],
        threads: usize,
        progress: &Progress,
    ) -> Result<()> {
        let width = self.width();
        let first = match self.coding {
            Coding::Deflated(_, first) => first,
            _ => self.stored.start - backing.stored.start,
        };
        let values = &values[first as usize..];
        let Some(strides) = &self.strides else {
            target.copy_from_slice(&values[offset..][..target.len()]);
            return Ok(());
        };
        let gather = match width {
            1 => gather::<1>,
            2 => gather::<2>,
            4 => gather::<4>,
            _ => gather::<8>,
        };
        let parts = (offset..).step_by(Self::GATHER_LEN).zip(target.chunks_mut(Self::GATHER_LEN));
        workers::run(threads, parts, |parts| {
            for (offset, part) in parts {
                gather(values, &self.shape, strides, (offset / width) as u64, part);
                progress.advance(0)?;
            }
            Ok(())
        })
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
    let values = values.as_chunks::<WIDTH>().0;
    let mut target = target.as_chunks_mut::<WIDTH>().0;
    let row_len = shape[shape.len() - 1];
    let step = strides[strides.len() - 1];
    while !target.is_empty() {
        let mut first = 0;
        let mut rest = next;
        for (extent, stride) in shape.iter().zip(strides).rev() {
            first += rest % extent * stride;
            rest /= extent;
        }
        let row;
        (row, target) = target.split_at_mut(target.len().min((row_len - next % row_len) as usize));
        for (value, index) in row.iter_mut().zip(0..) {
            *value = values[(first + index * step) as usize];
        }
        next += row.len() as u64;
    }
}
