//! What each kind of kernel is given for one pass over a batch of matrices.

use super::scratch::Scratch;
use crate::{DeviceSlice, Stream};

/// The lines of one pass: `n` values each, `step` apart. Rows have a step of 1.
#[derive(Clone, Copy, Debug)]
pub(super) struct Side {
    pub(super) n: usize,
    pub(super) step: usize,
}

/// A pass over whole matrices of one GPU. The slices are aligned, of one length, and the same or disjoint.
#[derive(Clone, Copy)]
pub(super) struct PassInput<'a> {
    pub(super) stream: &'a Stream,
    pub(super) from: DeviceSlice<'a>,
    pub(super) to: DeviceSlice<'a>,
    pub(super) values: usize,
    pub(super) inverse: bool,
    pub(super) scratch: &'a Scratch,
}
