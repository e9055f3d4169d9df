//! Queues one spectrum's way through the GPU: pieces in, the inverse DCT, and values out.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rayon::prelude::*;
use weightpack_dct::hct::{Checks, Dtype, Spectrum};

use super::piece::{BITMAP_START, BLOCK, Piece, SLOT};
use crate::dct::Options;
use crate::dct::error::Result;
use crate::dct::kernels::{Float, shipped};
use crate::dct::plan::{Direction, Plan};
use crate::dct::scratch::Scratch;
use crate::module::{Grid, Kernel};
use crate::{DeviceSlice, Event, Gpu, PinnedBuffer, Stream};

static PTX: &str = include_str!("../../kernels/ptx/hct_decode.ptx");

pub(super) const THREADS: u32 = 256;
/// A thread sends so many pieces, and then waits for them. Ordering the streams with events instead takes a
/// quarter of the threads' time, or more, once sixteen of them contend in the driver.
const RUN: usize = 4;
/// Between batches, more plans than this are dropped.
const MAX_PLANS: usize = 64;

/// Where a tensor's values go. It has exactly their size, and their alignment if it is on the device.
pub(super) enum Target<'a> {
    Device(DeviceSlice<'a>),
    Host(&'a mut [u8]),
}

/// What one thread of the pool queues its work through.
struct Lane {
    /// For the inverse DCT of several pieces, which would otherwise hold up a slot.
    stream: Stream,
    /// One is filled while the GPU reads the other. Each is pinned when it is first needed.
    slots: Mutex<[Option<PinnedBuffer>; 2]>,
}

type PlanEntry = Arc<Mutex<Option<Arc<Plan>>>>;

pub(super) struct Engine {
    pub(super) gpu: Gpu,
    /// Memory that zstd frames were decoded into, which costs no page faults the next time.
    pub(super) spare_buffers: Mutex<Vec<Vec<u8>>>,
    expand: Kernel,
    narrow: Kernel,
    lanes: Vec<Lane>,
    options: Options,
    plans: Mutex<HashMap<(usize, usize), PlanEntry>>,
    /// Holds a tensor as f32, where its target cannot.
    tensor_scratch: Scratch,
    dct_scratch: Scratch,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Engine {
    pub(super) fn new(gpu: &Gpu, threads: usize, options: Options) -> Result<Self> {
        let lane = |_| Ok(Lane { stream: gpu.new_stream()?, slots: Mutex::default() });
        Ok(Self {
            gpu: gpu.clone(),
            spare_buffers: Mutex::default(),
            expand: shipped(gpu, "hct_expand", PTX)?,
            narrow: shipped(gpu, "hct_narrow", PTX)?,
            lanes: (0..threads).map(lane).collect::<Result<_>>()?,
            options,
            plans: Mutex::default(),
            tensor_scratch: Scratch::default(),
            dct_scratch: Scratch::default(),
        })
    }

    pub(super) fn scratch_len(&self) -> usize {
        self.tensor_scratch.len() + self.dct_scratch.len()
    }

    /// Queues the decoding, from a thread of the pool. Unless the target is f32 on the device, this takes the
    /// scratch, and only one such call may run at a time.
    pub(super) fn decode(&self, spectrum: &Spectrum<'_>, dtype: Dtype, target: Target<'_>) -> Result<()> {
        let (stream, len) = (&self.lane().stream, spectrum.rows() * spectrum.cols());
        if let (Dtype::F32, Target::Device(output)) = (dtype, &target) {
            return self.invert(spectrum, stream, *output, None);
        }
        self.tensor_scratch.with(stream, 4 * len, |values| {
            self.invert(spectrum, stream, values, Some(&stream.record()?))?;
            match target {
                // SAFETY: the target has two aligned bytes for each value.
                Target::Device(output) => unsafe { self.narrow(stream, values, output.address(), dtype) },
                Target::Host(output) => self.download(values, &stream.record()?, dtype, output),
            }
        })
    }

    /// As [`Engine::decode`] to f32 on the device, on this thread alone, making the checks on the way.
    pub(super) fn decode_checking(
        &self,
        spectrum: &Spectrum<'_>,
        mut checks: Checks<'_>,
        output: DeviceSlice<'_>,
    ) -> Result<()> {
        let (plan, pieces) = (self.plan(spectrum.rows(), spectrum.cols())?, Piece::cut(spectrum));
        for piece in &pieces {
            self.with_slot(|slot| self.expand(spectrum, piece, Some(&mut checks), slot, output))?;
        }
        checks.finish(spectrum)?;
        let mut slots = lock(&self.lane().slots);
        let [Some(last), before] = &mut *slots else { unreachable!("a spectrum has a piece") };
        if let Some(before) = before.as_mut().filter(|_| pieces.len() > 1) {
            before.bytes()?;
        }
        plan.run(last.stream(), output, output, Direction::Inverse, &self.dct_scratch)
    }

    /// Copies bytes to the start of `to`, from a thread of the pool, and waits for that.
    pub(super) fn upload(&self, bytes: &[u8], to: DeviceSlice<'_>) -> Result<()> {
        bytes.par_chunks(SLOT).enumerate().try_for_each(|(index, part)| {
            self.with_slot(|slot| {
                slot.bytes()?[..part.len()].copy_from_slice(part);
                slot.send(0, to.slice(index * SLOT..).slice(..part.len()))?;
                Ok(slot.bytes().map(drop)?)
            })
        })
    }

    /// Queues the inverse DCT of coefficients that are in place, from any thread. Small ones gain from several streams.
    pub(super) fn invert_in_place(
        &self,
        turn: usize,
        (rows, cols): (usize, usize),
        values: DeviceSlice<'_>,
    ) -> Result<()> {
        let stream = &self.lanes[turn % self.lanes.len().min(4)].stream;
        self.plan(rows, cols)?.run(stream, values, values, Direction::Inverse, &self.dct_scratch)
    }

    /// Whether one transform may span several allocations. A forced direct method may copy, which cannot.
    pub(super) fn spans_allocations(&self) -> bool {
        !self.options.direct && self.options.fft_threshold.is_none()
    }

    /// Waits for all that is queued.
    pub(super) fn finish(&self) -> Result<()> {
        let mut outcome = Ok(());
        for lane in &self.lanes {
            for slot in lock(&lane.slots).iter_mut().flatten() {
                outcome = outcome.and(slot.bytes().map(drop));
            }
            outcome = outcome.and(lane.stream.synchronize());
        }
        let mut plans = lock(&self.plans);
        if plans.len() > MAX_PLANS {
            plans.clear();
        }
        Ok(outcome?)
    }

    fn lane(&self) -> &Lane {
        &self.lanes[rayon::current_thread_index().unwrap_or(0)]
    }

    /// Lends the slot that this thread has left alone for longer. The work must not call rayon.
    fn with_slot<T>(&self, work: impl FnOnce(&mut PinnedBuffer) -> Result<T>) -> Result<T> {
        let mut slots = lock(&self.lane().slots);
        slots.swap(0, 1);
        let slot = match &mut slots[0] {
            Some(slot) => slot,
            empty => empty.insert(self.gpu.allocate_pinned(SLOT)?),
        };
        self.gpu.enter(|| work(slot))?
    }

    fn plan(&self, rows: usize, cols: usize) -> Result<Arc<Plan>> {
        let entry = lock(&self.plans).entry((rows, cols)).or_default().clone();
        Ok(match &mut *lock(&entry) {
            Some(plan) => plan.clone(),
            empty => {
                empty.insert(Plan::new(&self.gpu, Float::F32, rows, cols, &self.options)?.into()).clone()
            }
        })
    }

    /// Queues the work that leaves the tensor in `values` as f32. Given `free`, it writes nothing before that has
    /// passed, and ends on `stream`.
    fn invert(
        &self,
        spectrum: &Spectrum<'_>,
        stream: &Stream,
        values: DeviceSlice<'_>,
        free: Option<&Event>,
    ) -> Result<()> {
        let (plan, pieces) = (self.plan(spectrum.rows(), spectrum.cols())?, Piece::cut(spectrum));
        let transform =
            |stream: &Stream| plan.run(stream, values, values, Direction::Inverse, &self.dct_scratch);
        if let ([piece], None) = (&pieces[..], free) {
            return self.with_slot(|slot| {
                self.expand(spectrum, piece, None, slot, values)?;
                transform(slot.stream())
            });
        }
        pieces.par_chunks(RUN).try_for_each(|run| -> Result<()> {
            for piece in run {
                self.with_slot(|slot| {
                    free.map_or(Ok(()), |free| slot.stream().wait(free))?;
                    self.expand(spectrum, piece, None, slot, values)
                })?;
            }
            let mut slots = lock(&self.lane().slots);
            Ok(slots.iter_mut().flatten().take(run.len()).try_for_each(|slot| slot.bytes().map(drop))?)
        })?;
        transform(stream)
    }

    /// Queues, on the slot's stream, the filling of a piece's positions in `values`.
    fn expand(
        &self,
        spectrum: &Spectrum<'_>,
        piece: &Piece,
        checks: Option<&mut Checks<'_>>,
        slot: &mut PinnedBuffer,
        values: DeviceSlice<'_>,
    ) -> Result<()> {
        piece.write(spectrum, checks, slot.bytes()?);
        let (input, size) = (slot.lend_to_kernels()?, spectrum.precision().bytes());
        let output = values.slice(4 * piece.positions.start..4 * piece.positions.end);
        let (bitmap, list) = (input + BITMAP_START as u64, input + piece.values_start() as u64);
        let arguments = [input, bitmap, list, size as u64, output.address(), piece.positions.len() as u64];
        // A block's values start and end part of the way through 16-byte units.
        let grid =
            Grid { blocks: piece.blocks() as u32, threads: THREADS, shared: (BLOCK * size + 16) as u32 };
        // SAFETY: the slot holds the piece until its stream is idle, the ranks were counted from the bitmap, and
        // the output has the piece's positions.
        Ok(unsafe { self.expand.launch(slot.stream(), grid, arguments) }?)
    }

    /// # Safety
    ///
    /// `output` must have two aligned bytes for each value, until the kernel ends.
    unsafe fn narrow(
        &self,
        stream: &Stream,
        values: DeviceSlice<'_>,
        output: u64,
        dtype: Dtype,
    ) -> Result<()> {
        let len = values.len() / 4;
        let arguments = [values.address(), output, len as u64, u64::from(dtype == Dtype::Bf16)];
        let grid = Grid { blocks: len.div_ceil(BLOCK) as u32, threads: THREADS, shared: 0 };
        // SAFETY: the caller's duty.
        Ok(unsafe { self.narrow.launch(stream, grid, arguments) }?)
    }

    fn download(
        &self,
        values: DeviceSlice<'_>,
        ready: &Event,
        dtype: Dtype,
        output: &mut [u8],
    ) -> Result<()> {
        let widening = 4 / dtype.bytes();
        output.par_chunks_mut(SLOT).enumerate().try_for_each(|(index, output)| {
            let values = values.slice(index * SLOT * widening..).slice(..output.len() * widening);
            self.with_slot(|slot| {
                slot.stream().wait(ready)?;
                if dtype == Dtype::F32 {
                    slot.receive(0, values)?;
                } else {
                    let pinned = slot.lend_to_kernels()?;
                    // SAFETY: the slot is at least as long as this part of the output.
                    unsafe { self.narrow(slot.stream(), values, pinned, dtype) }?;
                }
                output.copy_from_slice(&slot.bytes()?[..output.len()]);
                Ok(())
            })
        })
    }
}
