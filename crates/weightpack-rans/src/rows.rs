//! Taking a group of values apart into symbols and raw rows, and putting it together again.
//!
//! A group is 1,024 values, seen as rows of 32 words of 32 bits. Each column of values packs its raw bits
//! into the same column of the raw rows, so a row needs only shifts and masks that all its words share.
//! The loops are plain Rust, and [`Isa::vectorise`](crate::Isa) compiles them for each instruction set.

use crate::chunk::{GROUP, LANES, ROW, Split};

/// The most raw rows in a group: a 32-bit value less the smallest symbol.
pub(crate) const MAX_RAW_ROWS: usize = 27;

pub(crate) type Row = [u8; ROW];
/// A group's symbols by step, then by lane.
pub(crate) type Symbols = [[u8; LANES]; GROUP / LANES];
type Words = [u32; LANES];

/// Where one row of values keeps its raw bits. They start in raw row `first` and may spill into the next.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) first: usize,
    pub(crate) offset: u32,
    pub(crate) mask: u32,
    pub(crate) spill_mask: u32,
}

/// The shifts and masks of one [`Split`].
pub(crate) struct Packing {
    pub(crate) split: Split,
    pub(crate) places: [Place; 32],
}

/// The split of most bf16 chunks, apart from its base.
pub(crate) const USUAL: Packing =
    Packing::new(Split { width: 2, shift: 6, low: 0, sign: true, base: 0, flip: 0 });

/// Unlike `array::from_fn`, this is sure to be inlined, and so compiled for the caller's instruction set.
#[inline(always)]
fn each_lane<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, place) in values.iter_mut().enumerate() {
        *place = value(lane);
    }
    values
}

#[inline(always)]
fn load(row: &Row) -> Words {
    each_lane(|lane| u32::from_le_bytes(row.as_chunks().0[lane]))
}

#[inline(always)]
fn store(row: &mut Row, words: Words) {
    for (bytes, word) in row.as_chunks_mut().0.iter_mut().zip(words) {
        *bytes = word.to_le_bytes();
    }
}

#[inline(always)]
fn or_into(row: &mut Row, bits: impl Fn(usize) -> u32) {
    let old = load(row);
    store(row, each_lane(|lane| old[lane] | bits(lane)));
}

const fn ones(count: u32) -> u32 {
    ((1u64 << count) - 1) as u32
}

impl Packing {
    pub(crate) const fn new(split: Split) -> Self {
        let (bits, field) = (split.bits(), split.field_bits());
        let mut places = [Place { first: 0, offset: 0, mask: 0, spill_mask: 0 }; 32];
        let mut row = 0;
        while row < bits {
            let offset = row * field % bits;
            let mask = split.spread(ones(if field < bits - offset { field } else { bits - offset }));
            let spill_mask = split.spread(ones(field)) & !mask;
            places[row as usize] = Place { first: (row * field / bits) as usize, offset, mask, spill_mask };
            row += 1;
        }
        Self { split, places }
    }

    /// Whether it has the shifts and masks of [`USUAL`].
    pub(crate) const fn is_usual(&self) -> bool {
        matches!(self.split, Split { width: 2, shift: 6, low: 0, sign: true, base: _, flip: 0 })
    }

    /// Builds a group's values in `out`.
    #[inline(always)]
    pub(crate) fn merge(&self, symbols: &Symbols, raw: &[Row], out: &mut [Row]) {
        let base = self.split.base;
        if self.is_usual() {
            // Spelled out, with the split known, every shift and mask is a constant.
            let (raw, out) = (&raw[..7], &mut out[..16]);
            macro_rules! rows {
                ($($row:literal)*) => { $(USUAL.merge_row::<2>($row, base, symbols, raw, &mut out[$row]);)* };
            }
            rows!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
            return;
        }
        match self.split.width {
            1 => self.merge_rows::<4>(symbols, raw, out),
            2 => self.merge_rows::<2>(symbols, raw, out),
            _ => self.merge_rows::<1>(symbols, raw, out),
        }
    }

    #[inline(always)]
    fn merge_rows<const PER_WORD: usize>(&self, symbols: &Symbols, raw: &[Row], out: &mut [Row]) {
        for (row, out) in out[..32 / PER_WORD].iter_mut().enumerate() {
            self.merge_row::<PER_WORD>(row, self.split.base, symbols, raw, out);
        }
    }

    #[inline(always)]
    fn merge_row<const PER_WORD: usize>(
        &self,
        row: usize,
        base: u16,
        symbols: &Symbols,
        raw: &[Row],
        out: &mut Row,
    ) {
        let (split, place, bits) = (self.split, self.places[row], 32 / PER_WORD as u32);
        let (field, low) = (split.field_bits(), u32::from(split.low));
        let spread = |value: u32| value * (u32::MAX / ones(bits));
        let (base, flip, sign_mask) =
            (spread(base.into()), spread(split.flip), spread(u32::from(split.sign) << (bits - 1)));
        // A row that is missing is one whose mask is empty.
        let raw_row = |index: usize| raw.get(index).unwrap_or(&[0; ROW]);
        let (first, signs) = (load(raw_row(place.first)), load(raw_row(field as usize)));
        let steps = &symbols.as_chunks::<PER_WORD>().0[row];
        let mut words: Words = each_lane(|lane| {
            let keys = (0..PER_WORD).fold(0, |keys, i| keys | u32::from(steps[i][lane]) << (i as u32 * bits));
            keys.wrapping_add(base) << field | first[lane] >> place.offset & place.mask
        });
        if place.spill_mask != 0 {
            let next = load(raw_row(place.first + 1));
            words = each_lane(|l| words[l] | next[l] << (bits - place.offset) & place.spill_mask);
        }
        let lift = bits - 1 - row as u32;
        store(out, each_lane(|l| (words[l] << low | signs[l] << lift & sign_mask) ^ flip));
    }

    /// Fills a group's symbols and ORs its raw bits into `raw`. Returns a bit for each row of values that
    /// may hold a misfit: a value that the split cannot express with `symbol_count` symbols.
    #[inline(always)]
    pub(crate) fn separate(
        &self,
        values: &[Row],
        symbol_count: usize,
        symbols: &mut Symbols,
        raw: &mut [Row],
    ) -> u32 {
        let beyond = !(symbol_count as u32 - 1);
        match self.split.width {
            1 => self.separate_words::<4>(values, beyond, symbols, raw),
            2 => self.separate_words::<2>(values, beyond, symbols, raw),
            _ => self.separate_words::<1>(values, beyond, symbols, raw),
        }
    }

    #[inline(always)]
    fn separate_words<const PER_WORD: usize>(
        &self,
        values: &[Row],
        beyond: u32,
        symbols: &mut Symbols,
        raw: &mut [Row],
    ) -> u32 {
        let split = self.split;
        let bits = 32 / PER_WORD as u32;
        let (shift, low) = (u32::from(split.shift), u32::from(split.low));
        let (flip, low_mask) = (split.spread(split.flip), split.spread(ones(low)));
        let key_mask = ones(bits - u32::from(split.sign) - shift);
        let sign_mask = split.spread(1 << (bits - 1));
        let steps = symbols.as_chunks_mut::<PER_WORD>().0;
        let mut misfit_rows = 0;
        for (row, ((values, steps), place)) in values.iter().zip(steps).zip(&self.places).enumerate() {
            let words = load(values);
            let words: Words = each_lane(|lane| words[lane] ^ flip);
            let mut misfits: Words = each_lane(|lane| words[lane] & low_mask);
            for (i, step) in steps.iter_mut().enumerate() {
                let down = shift + i as u32 * bits;
                let symbols: Words =
                    each_lane(|lane| (words[lane] >> down & key_mask).wrapping_sub(split.base.into()));
                misfits = each_lane(|lane| misfits[lane] | symbols[lane] & beyond);
                *step = each_lane(|lane| symbols[lane] as u8);
            }
            misfit_rows |= u32::from(misfits.iter().fold(0, |all, word| all | word) != 0) << row;
            if place.mask != 0 {
                or_into(&mut raw[place.first], |l| (words[l] >> low & place.mask) << place.offset);
            }
            if place.spill_mask != 0 {
                let down = bits - place.offset;
                or_into(&mut raw[place.first + 1], |l| (words[l] >> low & place.spill_mask) >> down);
            }
            if split.sign {
                let down = bits - 1 - row as u32;
                or_into(&mut raw[split.field_bits() as usize], |l| (words[l] & sign_mask) >> down);
            }
        }
        misfit_rows
    }
}

/// Tells which values a split expresses with an alphabet of some size.
#[derive(Clone, Copy)]
pub(crate) struct Fit {
    flip: u32,
    /// Symbol 0 with no raw bit set.
    pub(crate) least: u32,
    /// Once `least` is taken off, a value that fits has no bit set above its symbol or under its raw bits.
    pub(crate) must_be_zero: u32,
}

impl Fit {
    pub(crate) fn new(split: Split, symbol_count: usize) -> Self {
        let above_symbol = !ones(u32::from(split.shift) + symbol_count.ilog2());
        let under_sign = ones(split.bits() - u32::from(split.sign));
        Self {
            flip: split.flip,
            least: u32::from(split.base) << split.shift,
            must_be_zero: above_symbol & under_sign | ones(split.low.into()),
        }
    }

    pub(crate) fn holds(self, value: u32) -> bool {
        (value ^ self.flip).wrapping_sub(self.least) & self.must_be_zero == 0
    }
}
