//! The fast loop for sequences. It is compiled in several forms, and a block gets the one that suits its offsets.

use std::hint::select_unpredictable as select;

use super::{Machine, Sequence, resolve};
use crate::copy::{self, WIDE};
use crate::cpu::{Cpu, Simd, dispatch};
use crate::hint::{opaque, opaque_pointer, unlikely};
use crate::tables::{FseTable, State};

/// The share of recent offsets, out of 256, from which a branch on them is mispredicted too often.
const MANY_RECENT: u32 = 48;

/// Runs until a sequence needs care. Returns it if it has been decoded already.
pub(super) fn run(cpu: Cpu, machine: &mut Machine, offsets: &FseTable) -> Option<Sequence> {
    match (offsets.recent_share >= MANY_RECENT, machine.out.older.is_empty()) {
        (false, true) => dispatch!(cpu, |simd| run_as::<false, false>(simd, machine)),
        (true, true) => dispatch!(cpu, |simd| run_as::<true, false>(simd, machine)),
        (false, false) => dispatch!(cpu, |simd| run_as::<false, true>(simd, machine)),
        (true, false) => dispatch!(cpu, |simd| run_as::<true, true>(simd, machine)),
    }
}

#[inline(always)]
fn run_as<const RECENT: bool, const OLDER: bool>(simd: impl Simd, machine: &mut Machine) -> Option<Sequence> {
    let mut writer = Writer::new(machine)?;
    let mut reader = Reader {
        input: machine.input.as_ptr(),
        position: machine.position,
        states: machine.states,
        recent: machine.recent,
    };
    let mut declined = None;
    // A sequence here takes at most 56 bits, so this many cannot reach the start of the input.
    while let batch @ 1.. = (machine.remaining - 1).min(reader.position.max(0) as usize / 64) {
        let mut left = batch;
        // SAFETY: as the batch is bounded, the position is at least 64 before each sequence.
        while let Some(sequence) = unsafe { reader.next::<RECENT>(simd) } {
            left -= 1;
            if !writer.execute::<OLDER>(simd, sequence) {
                unlikely();
                declined = Some(sequence);
                break;
            }
            if left == 0 {
                break;
            }
        }
        machine.remaining -= batch - left;
        if left > 0 || declined.is_some() {
            break;
        }
    }
    (machine.position, machine.states, machine.recent) = (reader.position, reader.states, reader.recent);
    machine.out.len = writer.out.addr() - writer.start.addr();
    machine.literals_used = writer.literal.addr() - machine.literals.padded.as_ptr().addr();
    declined
}

/// The part of a [`Machine`] that decodes, with the same invariants.
struct Reader {
    input: *const u8,
    position: isize,
    states: [*const State; 3],
    recent: [usize; 3],
}

impl Reader {
    /// Decodes a sequence that is not the last, unless it takes over 56 bits.
    ///
    /// # Safety
    /// `position >= 56`.
    #[inline(always)]
    unsafe fn next<const RECENT: bool>(&mut self, simd: impl Simd) -> Option<Sequence> {
        // SAFETY: the word read ends at byte `position / 8`, which is in the input, and starts in it by the
        // caller's promise. States lead only to states of their table.
        unsafe {
            let [ll, of, ml] = self.states;
            let sums = (*ll).both_bits() + (*of).both_bits() + (*ml).both_bits();
            let total = ((sums + (sums >> 8)) & 0xff) as isize;
            if total > 56 {
                unlikely();
                return None;
            }
            let word = self.input.offset((self.position >> 3) - 7).cast::<u64>().read_unaligned();
            let mut window = u64::from_le(word).wrapping_shr(((self.position | 56) - total) as u32);
            self.position -= total;
            // Reading each count again where it is used takes fewer instructions than keeping it.
            let [ll, of, ml] = [opaque_pointer(ll), opaque_pointer(of), opaque_pointer(ml)];

            let take = |window: &mut u64, count: u32| {
                let value = simd.low_bits(*window, count);
                *window = window.wrapping_shr(count);
                value
            };
            let mut extras = window.wrapping_shr(sums);
            let mut value = |state: *const State| {
                opaque(((*state).base + take(&mut extras, (*state).extra_bits()) as u32) as usize)
            };
            let (literals, length, field) = (value(ll), value(ml), value(of));
            let mut follow = |state: *const State| {
                opaque_pointer(state.offset(
                    isize::from((*state).distance) + take(&mut window, (*state).state_bits()) as isize,
                ))
            };
            let (of, ml, ll) = (follow(of), follow(ml), follow(ll));
            self.states = [ll, of, ml];

            let offset = if RECENT {
                resolve(&mut self.recent, field, literals)
            } else if field > 3 {
                self.recent = [field - 3, self.recent[0], self.recent[1]];
                field - 3
            } else {
                unlikely();
                resolve(&mut self.recent, opaque(field), literals)
            };
            Some(Sequence { literals, offset, length })
        }
    }
}

/// The part of a [`Machine`] that copies. Both limits are [`WIDE`] short of the ends of their buffers.
struct Writer<'a> {
    start: *mut u8,
    out: *mut u8,
    out_limit: usize,
    literal: *const u8,
    literals_limit: usize,
    older: &'a [u8],
}

impl<'a> Writer<'a> {
    #[inline(always)]
    fn new(machine: &mut Machine<'_, 'a>) -> Option<Self> {
        let room = machine.out.buffer.len().checked_sub(WIDE)?;
        let (start, literals) = (machine.out.buffer.as_mut_ptr(), machine.literals.padded.as_ptr());
        Some(Self {
            start,
            out: start.wrapping_add(machine.out.len),
            out_limit: start.addr() + room,
            literal: literals.wrapping_add(machine.literals_used),
            literals_limit: literals.addr() + machine.literals.count,
            older: machine.out.older,
        })
    }

    /// Carries out a sequence with wide copies, or returns false having moved no cursor.
    #[inline(always)]
    fn execute<const OLDER: bool>(
        &mut self,
        simd: impl Simd,
        Sequence { literals, offset, length }: Sequence,
    ) -> bool {
        let (next_literal, target) = (self.literal.wrapping_add(literals), self.out.wrapping_add(literals));
        let end = target.wrapping_add(length);
        if next_literal.addr() > self.literals_limit || end.addr() > self.out_limit {
            return false;
        }
        // SAFETY: both runs of literals end before their limits.
        unsafe { copy::wide(self.literal, self.out, literals) };

        let behind = target.addr() - self.start.addr();
        let mut source = target.wrapping_sub(offset).cast_const();
        if OLDER {
            let back = offset.wrapping_sub(behind);
            if offset > behind + self.older.len() || back.wrapping_sub(1) < length + WIDE {
                return false;
            }
            source = select(offset > behind, self.older.as_ptr_range().end.wrapping_sub(back), source);
        } else if offset > behind {
            return false;
        }
        // SAFETY: the match ends before the limit. Its source starts in the output so far, or lies in the
        // older content and ends `WIDE` short of it, in which case the offset is over `length + WIDE`.
        unsafe {
            if length <= offset {
                copy::wide(source, target, length);
            } else if offset >= WIDE {
                copy::wide(opaque_pointer(source), target, length);
            } else if offset != 0 {
                copy::periodic(simd, target, offset, length);
            } else {
                return false;
            }
        }
        (self.literal, self.out) = (next_literal, end);
        true
    }
}
