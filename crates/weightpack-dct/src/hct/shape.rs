//! Shapes, and how they flatten to a matrix.

use super::ReadOptions;
use crate::error::{Result, ensure, error};
use crate::transform::check_sides;

/// The matrix that V3 makes of a tensor: the last dimension gives the columns, and the others the rows.
///
/// # Errors
/// If the tensor is empty, has more values than V3's 32-bit counts can hold, or makes too long a side.
pub fn matrix_shape(shape: &[usize]) -> Result<(usize, usize)> {
    let len = count(shape, u32::MAX as usize)?;
    ensure!(len > 0, WrongShape, "shape {shape:?} is empty, and V3 cannot hold an empty tensor");
    let cols = shape.last().copied().unwrap_or(1);
    check_sides(len / cols, cols)?;
    Ok((len / cols, cols))
}

/// The number of values, if it is at most `limit` and an f64 array of them can be addressed.
pub(super) fn count(shape: &[usize], limit: usize) -> Result<usize> {
    let limit = limit.min(isize::MAX as usize / 8);
    let len = shape.iter().try_fold(1usize, |len, &side| len.checked_mul(side));
    len.filter(|&len| len <= limit)
        .ok_or_else(|| error!(TooLarge, "shape {shape:?} is too large: the limit is {limit} values"))
}

/// The shape to report for a stored matrix: the caller's, if splitting it somewhere gives that matrix.
pub(super) fn of_matrix(rows: usize, cols: usize, options: &ReadOptions) -> Result<Vec<usize>> {
    let Some(given) = &options.shape else {
        return Ok(if rows == 1 { vec![cols] } else { vec![rows, cols] });
    };
    let is = |sides: &[usize], len| count(sides, usize::MAX) == Ok(len);
    let fits = (0..=given.len()).any(|split| is(&given[..split], rows) && is(&given[split..], cols));
    ensure!(fits, WrongShape, "shape {given:?} does not fit the stored {rows} x {cols} matrix");
    Ok(given.clone())
}

/// The shape of a header that has room for only some of its `rank` dimensions.
pub(super) fn of_header(stored: Vec<usize>, rank: usize, options: &ReadOptions) -> Result<Vec<usize>> {
    let Some(given) = &options.shape else {
        ensure!(
            stored.len() == rank,
            MissingShape,
            "the header holds only {} of the tensor's {rank} dimensions: give the shape",
            stored.len()
        );
        return Ok(stored);
    };
    let fits = given.len() == rank && given.starts_with(&stored);
    ensure!(fits, WrongShape, "shape {given:?} does not fit the stored shape {stored:?} of rank {rank}");
    Ok(given.clone())
}
