//! Deciding which filters to try on each tensor.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;

use weightpack_rans::filter::{Grid, Number, Records};

use super::cut::MIN_DIFFERENCED;
use super::input::Input;
use crate::checkpoint::base::{self, Matcher};
use crate::formats::{Region, Storage};
use crate::io::grow_to;
use crate::workers::{self, lock};
use crate::{Codec, Dtype, Options, Result, Tensor};

/// A tensor with fewer weights than this is never rounded.
const MIN_ROUNDED_WEIGHTS: u64 = 1 << 16;
/// Nor is one with any of these in its name: embeddings, output layers, norms, and the routers of experts.
const SENSITIVE: [&str; 12] = [
    "emb",
    "wte",
    "wpe",
    "shared.weight",
    "lm_head",
    "classifier",
    "proj_out",
    "norm",
    "router",
    ".gate.",
    "bias",
    "mask",
];

/// The filters to try on one tensor. The plain form is always tried too, and the smallest is kept.
#[derive(Default)]
pub(super) struct FilterChoice {
    pub(super) records: Option<Records>,
    pub(super) offsets: bool,
    pub(super) base: Option<Tensor>,
    /// The bits for each weight, if it may be rounded.
    pub(super) bits: Option<f64>,
}

impl FilterChoice {
    /// Whether its filters gain from long chunks, which have less side data.
    pub(super) fn wants_long_chunks(&self) -> bool {
        self.offsets || self.base.is_some() || self.bits.is_some()
    }
}

fn number(dtype: Dtype) -> Number {
    match dtype {
        Dtype::F8E4M3 | Dtype::F8E4M3Fnuz => Number::E4M3,
        Dtype::F8E5M2 | Dtype::F8E5M2Fnuz => Number::E5M2,
        Dtype::Bf16 => Number::BF16,
        Dtype::F16 => Number::F16,
        Dtype::F32 | Dtype::C64 => Number::F32,
        _ => Number::integer(dtype.value_width()),
    }
}

/// Where these bytes of the source lie in their region's matrix.
pub(super) fn grid(region: &Region, range: &Range<u64>) -> Grid {
    let number = number(region.dtype);
    let index = |position: u64| (position - region.range.start) / number.width() as u64;
    // Leading extents of 1, and batches of wide matrices, do not make a row.
    let mut extents = region.shape.iter().copied().skip_while(|&extent| extent == 1);
    let columns = match (extents.next(), extents.clone().last()) {
        (Some(_), Some(last)) if last >= 64 => last,
        (Some(_), Some(_)) => extents.product(),
        _ => 4096,
    };
    Grid::new(number, columns, index(range.start)..index(range.end))
}

/// Whether a region is a large matrix of floats, with no sensitive name.
fn may_be_rounded(region: &Region) -> bool {
    let name = region.name.to_lowercase();
    matches!(region.dtype, Dtype::Bf16 | Dtype::F16 | Dtype::F32)
        && region.shape.iter().filter(|&&extent| extent > 1).count() > 1
        && region.shape.iter().product::<u64>() >= MIN_ROUNDED_WEIGHTS
        && !SENSITIVE.iter().any(|word| name.contains(word))
        && name != "output.weight"
}

/// A choice for each region of a file, by its name, type and shape. `bits` is the options', unless the file must stay exact.
pub(super) fn choose_filters(
    file: &Path,
    regions: &[Region],
    bits: Option<f64>,
    options: &Options,
) -> Result<Vec<FilterChoice>> {
    let matcher = options.base.as_deref().map(|base| Matcher::new(base, file, regions)).transpose()?;
    let choose = |region: &Region| match &region.record {
        Some(record) if options.codec == Codec::Auto => FilterChoice {
            records: Some(Records { len: record.len, scales: record.scales.clone() }),
            ..FilterChoice::default()
        },
        Some(_) => FilterChoice::default(),
        None => FilterChoice {
            records: None,
            offsets: options.best && region.dtype.value_width() <= 4,
            base: match &matcher {
                Some(matcher) if region.range.end - region.range.start >= MIN_DIFFERENCED => {
                    matcher.find(region).cloned()
                }
                _ => None,
            },
            bits: bits.filter(|_| may_be_rounded(region)),
        },
    };
    Ok(regions.iter().map(choose).collect())
}

/// Drops the base tensors that are not stored as plain rows, and returns a warning for the first. Any other that cannot
/// serve is an error, since the rest of its file is no better.
pub(super) fn drop_unusable_bases(choices: &mut [FilterChoice]) -> Result<Option<String>> {
    let mut warning = None;
    for choice in choices {
        let Some(tensor) = &choice.base else { continue };
        let Err(error) = base::check_usable(tensor) else { continue };
        if !matches!(tensor.entry.storage, Storage::View(_) | Storage::Unloadable(_)) {
            return Err(error);
        }
        choice.base = None;
        warning.get_or_insert_with(|| error.and("such tensors are coded alone").to_string());
    }
    Ok(warning)
}

/// The bytes of the regions that are to be rounded, all of which [`keep_non_finite_exact`] reads.
pub(super) fn bytes_to_round(regions: &[Region], choices: &[FilterChoice]) -> u64 {
    let rounded = regions.iter().zip(choices).filter(|(_, choice)| choice.bits.is_some());
    rounded.map(|(region, _)| region.range.end - region.range.start).sum()
}

/// Reads the regions that are to be rounded, and cancels that for each that holds an infinity or a NaN.
pub(super) fn keep_non_finite_exact(
    input: &Input<'_>,
    regions: &[Region],
    choices: &mut [FilterChoice],
    options: &Options,
) -> Result<()> {
    let parallelism = options.parallelism(input.is_remote(), 1 << 20, bytes_to_round(regions, choices));
    let rounded = (0..regions.len()).filter(|&number| choices[number].bits.is_some());
    let pieces = rounded.flat_map(|number| {
        regions[number].range.clone().step_by(parallelism.batch_len).map(move |start| (number, start))
    });
    let non_finite = Mutex::new(BTreeSet::new());
    workers::run(parallelism.threads, pieces, |pieces| {
        let mut buffer = Vec::new();
        for (number, start) in pieces {
            let region = &regions[number];
            let bytes = grow_to(&mut buffer, parallelism.batch_len.min((region.range.end - start) as usize));
            input.read_at(start, bytes)?;
            if has_non_finite(region.dtype, bytes) {
                lock(&non_finite).insert(number);
            }
            options.progress.advance(bytes.len())?;
        }
        Ok(())
    })?;
    for &number in lock(&non_finite).iter() {
        choices[number].bits = None;
    }
    Ok(())
}

fn has_non_finite(dtype: Dtype, bytes: &[u8]) -> bool {
    // Infinities and NaNs have all the bits of the exponent set, which lies in a value's top two bytes.
    let exponent = if dtype == Dtype::F16 { 0x7c00 } else { 0x7f80 };
    let halves = bytes.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half) & exponent);
    let largest = if dtype == Dtype::F32 { halves.skip(1).step_by(2).max() } else { halves.max() };
    largest == Some(exponent)
}
