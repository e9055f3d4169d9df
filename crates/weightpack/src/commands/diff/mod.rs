//! Comparing two checkpoints, tensor by tensor.

mod numbers;
mod sums;

use std::path::Path;
use std::sync::Arc;

use self::sums::{Block, Sums};
use super::{pieces, pipes};
use crate::checkpoint::base::Chain;
use crate::{Checkpoint, Dtype, Error, ErrorKind, Options, Result, Tensor, workers};

/// A thread compares this many values at a time.
const BLOCK_VALUES: usize = 64 << 10;

/// How two checkpoints, A and B, differ.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diff {
    /// How many tensors have the same name, type, shape and bits in both.
    pub equal: usize,
    /// All the others: A's in their order, and then those that only B has.
    pub tensors: Vec<TensorDiff>,
}

/// A tensor that is not known to be the same in both checkpoints.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorDiff {
    /// Its name.
    pub name: String,
    /// What differs.
    pub kind: DiffKind,
    /// The tensor in A.
    pub a: Option<Tensor>,
    /// The tensor in B.
    pub b: Option<Tensor>,
    /// By how much, if the two have values that can be paired.
    pub change: Option<ValueChange>,
}

/// What differs about a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiffKind {
    /// B has none of that name.
    OnlyInA,
    /// A has none of that name.
    OnlyInB,
    /// The shape, and perhaps the type.
    Shape,
    /// The type, and perhaps the values.
    Dtype,
    /// Only the values.
    Values,
    /// One of the two cannot be loaded, so they may or may not differ.
    NotCompared,
}

/// By how much a tensor's values differ.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ValueChange {
    /// How many values it has. For quantised blocks and 6-bit floats, this and `changed` count bytes.
    pub values: u64,
    /// How many differ: in their bits if the types are the same, and otherwise as numbers.
    pub changed: u64,
    /// How many of those are an infinity or a NaN on either side. The figures below leave them out.
    pub non_finite: u64,
    /// The largest absolute difference, unless bytes were counted.
    pub max_difference: Option<f64>,
    /// The RMS of the differences over the RMS of A's values, unless bytes were counted or those are all zero.
    pub relative_error: Option<f64>,
}

/// Compares the tensors of two checkpoints, each of which may be anything that [`Checkpoint::open`] reads. Metadata is
/// not compared. If one is a difference whose base is neither given nor found, the other serves as that.
pub fn diff(a: impl AsRef<Path>, b: impl AsRef<Path>, options: &Options) -> Result<Diff> {
    options.progress.scope(|| {
        if pipes::is_stream(a.as_ref(), options) && pipes::is_stream(b.as_ref(), options) {
            return Err(Error::new(ErrorKind::BadArgument, "only one of the two can be standard input"));
        }
        let a = Arc::new(pipes::open_checkpoint(a.as_ref(), options)?);
        let b = Arc::new(pipes::open_checkpoint(b.as_ref(), options)?);
        let mut tensors: Vec<_> =
            a.tensors().iter().map(|tensor| pair(Some(tensor), b.tensor(tensor.name()).ok())).collect();
        let only_in_b = b.tensors().iter().filter(|tensor| a.tensor(tensor.name()).is_err());
        tensors.extend(only_in_b.map(|tensor| pair(None, Some(tensor))));

        measure(&mut tensors, &for_loading(&a, &b, options), &for_loading(&b, &a, options), options)?;
        let count = tensors.len();
        tensors.retain(|tensor| {
            tensor.kind != DiffKind::Values || tensor.change.is_some_and(|change| change.changed > 0)
        });
        Ok(Diff { equal: count - tensors.len(), tensors })
    })
}

/// The options for loading one side. The loads are steps of a longer job, which keeps the count.
fn for_loading(side: &Checkpoint, other: &Arc<Checkpoint>, options: &Options) -> Options {
    let loading = options.clone().progress(&options.progress.uncounted());
    if options.base.is_none() && side.stores().any(|file| Chain::of(file).error.is_some()) {
        return loading.base(other.clone());
    }
    loading
}

/// What the headers tell of a tensor. If only its values could differ, they are yet to be compared.
fn pair(a: Option<&Tensor>, b: Option<&Tensor>) -> TensorDiff {
    let kind = match (a, b) {
        (Some(a), Some(b)) => kind_by_headers(a, b),
        (Some(_), None) => DiffKind::OnlyInA,
        (None, _) => DiffKind::OnlyInB,
    };
    let name = a.or(b).map(Tensor::name).unwrap_or_default().to_owned();
    TensorDiff { name, kind, a: a.cloned(), b: b.cloned(), change: None }
}

fn kind_by_headers(a: &Tensor, b: &Tensor) -> DiffKind {
    fn shape_in_values(tensor: &Tensor) -> &[u64] {
        tensor.blocks().map_or(tensor.shape(), |(_, shape)| shape)
    }
    // Safetensors has a quantised tensor as the bytes of its blocks, with no type.
    let are_other_blocks = a.blocks().zip(b.blocks()).is_some_and(|(a, b)| a != b);
    if a.unloadable().is_some() || b.unloadable().is_some() {
        DiffKind::NotCompared
    } else if a.dtype() == b.dtype() && a.shape() == b.shape() && !are_other_blocks {
        DiffKind::Values
    } else if shape_in_values(a) == shape_in_values(b) {
        DiffKind::Dtype
    } else {
        DiffKind::Shape
    }
}

/// Two tensors whose values can be paired.
struct Comparable<'a> {
    /// Its position among the differences.
    position: usize,
    a: &'a Tensor,
    b: &'a Tensor,
    /// Whether both hold numbers that are read as such. Otherwise their bytes are compared.
    has_numbers: bool,
}

impl<'a> Comparable<'a> {
    fn of(position: usize, tensor: &'a TensorDiff) -> Option<Self> {
        let a = tensor.a.as_ref()?;
        let b = tensor.b.as_ref()?;
        let has_numbers =
            [a, b].iter().all(|tensor| tensor.blocks().is_none() && numbers::can_read(tensor.dtype()));
        let can_be_paired = match tensor.kind {
            DiffKind::Values => true,
            DiffKind::Dtype => has_numbers && a.dtype() != Dtype::C64 && b.dtype() != Dtype::C64,
            _ => false,
        };
        can_be_paired.then_some(Self { position, a, b, has_numbers })
    }
}

/// The same values of two tensors.
struct Piece<'a> {
    /// The position of the two among those that are compared.
    number: usize,
    of: &'a Comparable<'a>,
    a: Tensor,
    b: Tensor,
}

/// Compares the values of the tensors that have any to compare. `for_a` and `for_b` are the options of the loads.
fn measure(tensors: &mut [TensorDiff], for_a: &Options, for_b: &Options, options: &Options) -> Result<()> {
    let pairs: Vec<_> =
        tensors.iter().enumerate().filter_map(|(at, tensor)| Comparable::of(at, tensor)).collect();
    options.progress.expect(pairs.iter().map(|pair| pair.a.byte_len() as u64).sum());
    let all = pairs.iter().enumerate().flat_map(|(number, of)| {
        pieces::cut(&[of.a, of.b]).map(move |range| Piece {
            number,
            of,
            a: of.a.values(range.clone()),
            b: of.b.values(range),
        })
    });
    let mut sums = vec![Sums::default(); pairs.len()];
    for group in pieces::groups(all, |piece| piece.a.byte_len().max(piece.b.byte_len())) {
        let (a, stats) = crate::load(group.iter().map(|piece| &piece.a), for_a)?;
        let (b, _) = crate::load(group.iter().map(|piece| &piece.b), for_b)?;
        let mut blocks = Vec::new();
        for (piece, (a, b)) in group.iter().zip(a.iter().zip(&b)) {
            let &Comparable { has_numbers, .. } = piece.of;
            let (a_type, b_type) = (piece.of.a.dtype(), piece.of.b.dtype());
            // An equal piece of a longer tensor still counts in that tensor's RMS.
            if a_type == b_type && a.len() == piece.of.a.byte_len() && **a == **b {
                continue;
            }
            let block_len = |dtype: Dtype| BLOCK_VALUES / 8 * dtype.bits() as usize;
            for (a, b) in a.chunks(block_len(a_type)).zip(b.chunks(block_len(b_type))) {
                blocks.push((piece.number, Block { a, b, a_type, b_type, has_numbers }));
            }
        }
        workers::run_in_order(
            options.parallelism(false, 1, blocks.len() as u64).threads,
            blocks.into_iter(),
            &mut sums,
            <(usize, Sums)>::default,
            |done, (number, block)| {
                *done = (number, block.sums());
                Ok(())
            },
            |sums, (number, of_block)| {
                sums[*number].add(of_block);
                Ok(())
            },
        )?;
        options.progress.advance(stats.bytes_out as usize)?;
    }
    let changes: Vec<_> = pairs
        .iter()
        .zip(sums)
        .map(|(pair, sums)| (pair.position, sums.into_change(pair.a, pair.has_numbers)))
        .collect();
    for (position, change) in changes {
        tensors[position].change = Some(change);
    }
    Ok(())
}
