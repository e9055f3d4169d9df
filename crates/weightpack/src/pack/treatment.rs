//! Deciding which filters to try on each tensor.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use weightpack_rans::filter::{Grid, Number, Records};

use crate::checkpoint::base::{self, Matcher};
use crate::formats::store::Store;
use crate::formats::{Region, Storage};
use crate::{Codec, Dtype, Options, Result, Tensor, workers};

/// A tensor with fewer weights than this is never rounded.
const FEWEST_ROUNDED: u64 = 1 << 16;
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
pub(super) struct Treatment {
    pub(super) records: Option<Records>,
    pub(super) offsets: bool,
    pub(super) base: Option<Tensor>,
    /// The bits for each weight, if it may be rounded.
    pub(super) bits: Option<f64>,
}

impl Treatment {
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

/// A treatment for each region. `bits` is the options', unless the file must stay exact.
pub(super) fn treatments(
    store: &Store<'_>,
    regions: &[Region],
    bits: Option<f64>,
    options: &Options,
) -> Result<Vec<Treatment>> {
    let matcher = options.base.as_deref().map(Matcher::new);
    let rounded = |region: &Region| {
        let name = region.name.to_lowercase();
        bits.is_some()
            && matches!(region.dtype, Dtype::Bf16 | Dtype::F16 | Dtype::F32)
            && region.shape.iter().filter(|&&extent| extent > 1).count() > 1
            && region.shape.iter().product::<u64>() >= FEWEST_ROUNDED
            && !SENSITIVE.iter().any(|word| name.contains(word))
            && name != "output.weight"
    };
    let rounded: Vec<_> = regions.iter().map(|region| AtomicBool::new(rounded(region))).collect();
    keep_finite(store, regions, &rounded, options)?;
    let treat = |(region, rounded): (&Region, AtomicBool)| match &region.record {
        Some(record) => Treatment {
            records: Some(Records { len: record.len, scales: record.scales.clone() })
                .filter(|_| options.codec == Codec::Auto),
            ..Treatment::default()
        },
        None => Treatment {
            records: None,
            offsets: options.best && region.dtype.value_width() <= 4,
            base: matcher.as_ref().and_then(|matcher| matcher.find(region)),
            bits: bits.filter(|_| rounded.into_inner()),
        },
    };
    Ok(regions.iter().zip(rounded).map(treat).collect())
}

/// Drops the bases that are views, and returns a warning for the first. Any other that cannot serve is an error, since
/// the rest of its file is no better.
pub(super) fn drop_unfit_bases(treatments: &mut [Treatment]) -> Result<Option<String>> {
    let mut first = None;
    for Treatment { base, .. } in treatments {
        if let Some(Err(error)) = base.as_ref().map(base::check_usable) {
            if base.take().is_some_and(|tensor| {
                !matches!(tensor.entry.storage, Storage::View(_) | Storage::Unloadable(_))
            }) {
                return Err(error);
            }
            first.get_or_insert(error);
        }
    }
    Ok(first.map(|error| error.and("such tensors are coded alone").to_string()))
}

/// Clears the flag of each region of floats that holds an infinity or a NaN.
fn keep_finite(store: &Store<'_>, regions: &[Region], flags: &[AtomicBool], options: &Options) -> Result<()> {
    let flagged: Vec<_> = regions.iter().zip(flags).filter(|(_, flag)| flag.load(Relaxed)).collect();
    let total = flagged.iter().map(|(region, _)| region.range.end - region.range.start).sum();
    let pace = options.pace(store.is_remote(), 1 << 20, total);
    options.progress.expect(total);
    let pieces = flagged.into_iter().flat_map(|(region, flag)| {
        region.range.clone().step_by(pace.batch_len).map(move |start| (region, flag, start))
    });
    workers::run(pace.threads, pieces, |pieces| {
        for (region, flag, start) in pieces {
            let bytes = store.read_file(start..region.range.end.min(start + pace.batch_len as u64))?;
            // An exponent lies in a value's top two bytes.
            let exponent = if region.dtype == Dtype::F16 { 0x7c00 } else { 0x7f80 };
            let halves = bytes.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half) & exponent);
            let largest =
                if region.dtype == Dtype::F32 { halves.skip(1).step_by(2).max() } else { halves.max() };
            flag.fetch_and(largest != Some(exponent), Relaxed);
            options.progress.advance(bytes.len())?;
        }
        Ok(())
    })
}
