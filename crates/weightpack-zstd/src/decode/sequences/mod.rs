//! Decoding sequences and carrying them out.
//!
//! A fast loop takes the usual sequences with wide copies. Whatever it declines (the last sequence, one of
//! over 56 bits, one near the end of a buffer, one that is invalid) goes through the checked steps.
#![allow(unsafe_code)]

mod fast;

use std::hint::select_unpredictable as select;
use std::ops::Range;

use super::{Output, Stop};
use crate::bits;
use crate::copy::{self, WIDE};
use crate::cpu::{Cpu, dispatch};
use crate::error::Error;
use crate::tables::{FseTable, State};

/// The literals of a block: the first `count` of `padded`, which has at least [`WIDE`] more.
pub(super) struct Literals<'a> {
    pub padded: &'a [u8],
    pub count: usize,
}

/// The bit stream of a block's sequences, and how to read it.
pub(super) struct Stream<'a> {
    pub input: &'a [u8],
    pub range: Range<usize>,
    /// At least 1.
    pub count: usize,
    pub tables: [&'a FseTable; 3],
}

#[derive(Clone, Copy)]
struct Sequence {
    literals: usize,
    offset: usize,
    length: usize,
}

struct Machine<'a, 'b> {
    input: &'a [u8],
    /// The next bit is the one under this. It is less than `8 * input.len()`.
    position: isize,
    /// Each points into the live part of an [`FseTable`] that outlives `'a`.
    states: [*const State; 3],
    recent: [usize; 3],
    remaining: usize,
    literals: Literals<'a>,
    literals_used: usize,
    out: &'a mut Output<'b>,
}

/// Appends the content of a block to `out`.
pub(super) fn run(
    cpu: Cpu,
    stream: Stream<'_>,
    literals: Literals<'_>,
    recent: &mut [usize; 3],
    out: &mut Output<'_>,
) -> Result<(), Stop> {
    assert!(literals.count + WIDE <= literals.padded.len() && out.len <= out.buffer.len());
    let Stream { input, range, count, tables } = stream;
    let mut position = bits::marker(input, range.clone())?;
    let mut window = bits::below(input, position);
    let states = tables.map(|table| {
        position -= table.log() as isize;
        table.states().as_ptr().wrapping_add(bits::take(&mut window, table.log()))
    });
    let mut machine = Machine {
        input,
        position,
        states,
        recent: *recent,
        remaining: count,
        literals,
        literals_used: 0,
        out,
    };
    while machine.remaining > 0 {
        let declined = fast::run(cpu, &mut machine, tables[1]);
        dispatch!(cpu, |_| machine.run_checked(declined))?;
    }
    if machine.position != range.start as isize * 8 {
        return Err(Error::Corrupt("a sequence stream does not match its number of sequences").into());
    }
    *recent = machine.recent;
    machine.out.append(&machine.literals.padded[machine.literals_used..machine.literals.count])
}

/// Turns an offset field into a distance and updates the recent ones, without a branch. A damaged frame
/// can make the distance zero.
#[inline(always)]
fn resolve(recent: &mut [usize; 3], field: usize, literals: usize) -> usize {
    let [first, second, third] = *recent;
    let choice = field + usize::from(literals == 0);
    let mut offset = select(field > 3, field.wrapping_sub(3), first.wrapping_sub(1));
    offset = select(choice == 3, third, offset);
    recent[2] = select(choice >= 3, second, third);
    offset = select(choice == 2, second, offset);
    offset = select(choice < 2, first, offset);
    recent[1] = select(choice < 2, second, first);
    recent[0] = offset;
    offset
}

impl Machine<'_, '_> {
    /// Carries out `declined` or else the next sequence, and all the rest if the output is nearly full.
    #[inline(always)]
    fn run_checked(&mut self, mut declined: Option<Sequence>) -> Result<(), Stop> {
        loop {
            let sequence = match declined.take() {
                Some(sequence) => sequence,
                None => self.decode()?,
            };
            self.execute(sequence)?;
            if self.remaining == 0 || self.out.len + WIDE < self.out.buffer.len() {
                return Ok(());
            }
        }
    }

    #[inline(always)]
    fn decode(&mut self) -> Result<Sequence, Error> {
        // SAFETY: the states point into their tables.
        let [ll, of, ml] = unsafe { [*self.states[0], *self.states[1], *self.states[2]] };
        let mut window = bits::below(self.input, self.position);
        let field = of.base as usize + bits::take(&mut window, of.extra_bits());
        let length = ml.base as usize + bits::take(&mut window, ml.extra_bits());
        self.position -= (of.extra_bits() + ml.extra_bits()) as isize;

        window = bits::below(self.input, self.position);
        let literals = ll.base as usize + bits::take(&mut window, ll.extra_bits());
        self.position -= ll.extra_bits() as isize;
        self.remaining -= 1;
        if self.remaining > 0 {
            for (i, state) in [(0, ll), (2, ml), (1, of)] {
                let choice = bits::take(&mut window, state.state_bits());
                self.states[i] = self.states[i].wrapping_offset(state.distance.into()).wrapping_add(choice);
                self.position -= state.state_bits() as isize;
            }
        }
        if self.position < 0 {
            return Err(Error::Corrupt("a sequence stream ends early"));
        }
        Ok(Sequence { literals, offset: resolve(&mut self.recent, field, literals), length })
    }

    #[inline(always)]
    fn execute(&mut self, Sequence { literals, offset, mut length }: Sequence) -> Result<(), Stop> {
        let unused = &self.literals.padded[self.literals_used..self.literals.count];
        let literals = unused.get(..literals).ok_or(Error::Corrupt("a sequence has too few literals"))?;
        self.literals_used += literals.len();
        let out = &mut *self.out;
        out.append(literals)?;

        if offset == 0 || offset > out.len + out.older.len() {
            return Err(Error::Corrupt("a match starts before the content, or needs a dictionary").into());
        }
        if offset > out.len {
            let source = &out.older[out.older.len() - (offset - out.len)..];
            let source = &source[..length.min(source.len())];
            out.append(source)?;
            length -= source.len();
        }
        if length > out.buffer.len() - out.len {
            return Err(Stop::Full);
        }
        // Where a match overlaps itself, each pass doubles what the next can copy.
        let from = out.len.saturating_sub(offset);
        while length > 0 {
            let (done, rest) = out.buffer.split_at_mut(out.len);
            let step = length.min(done.len() - from);
            copy::exact(&done[from..from + step], &mut rest[..step]);
            out.len += step;
            length -= step;
        }
        Ok(())
    }
}
