//! Decodes streams in Zstandard frames with no help from the CPU, which would spend most of its time unwrapping.
//!
//! The pool's threads copy each frame to the start of its own tensor's output. Two other threads take them in
//! groups. Each unwraps a group into its scratch, where one launch checks it and another expands it, and queues the
//! inverse DCTs. Only the usual form of stream goes this way. A stream that fails any check is left to the CPU's parser,
//! which reads it or says what is wrong.
#![allow(unsafe_code)]

use std::iter::Peekable;
use std::panic::resume_unwind;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, mpsc};

use bytemuck::{Pod, Zeroable};
use rayon::ThreadPool;
use weightpack_dct::hct::{self, Outline};

use super::batch::Place;
use super::engine::{Engine, THREADS, Target, lock};
use super::piece::{BLOCK, SLOT};
use super::{Decoded, Input};
use crate::dct::Error;
use crate::dct::error::Result;
use crate::dct::kernels::shipped;
use crate::module::{Grid, Kernel};
use crate::standard::{Codec, Format, Item, receive_vec, send};
use crate::{DeviceBuffer, DeviceSlice, Gpu, Stream};

static PTX: &str = include_str!("../../kernels/ptx/hct_stream.ptx");

/// The CPU is done sooner with a shorter frame, and with a batch in which no thread would have this much to unwrap.
const SHORTEST_FRAME: usize = 16 << 10;
const SHORTEST_SHARE: usize = 1 << 20;
/// XXH3 has other forms for payloads of up to this length.
const SHORT_PAYLOAD: usize = 240;
const MAX_FRAGMENTS: usize = 64;
/// The scratch that a group's decompressed streams may fill: this, or 3/8 of the size of the group's first output if
/// that is more. The Zstandard decoder gets a third as much again for scratch of its own.
const MIN_GROUP_SCRATCH: usize = 16 << 20;
/// A group's launches are short and wait for each other, so a second group fills the gaps.
const WORKERS: usize = 2;
const CHECKERS: u32 = 512;
/// Kernels read whole words on both sides of a stream.
const MARGIN: usize = 16;

/// A stream in the scratch, as the kernels see it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Job {
    /// Its values are aligned to two bytes.
    stream: u64,
    /// Room for the number of marks before each block of positions.
    ranks: u64,
    output: u64,
    positions: u32,
    /// As in the outline.
    kept: u32,
    first: u32,
    later: u32,
    fragments: u32,
    /// The number of its first block among all those of the group.
    first_block: u32,
    /// The kernels' verdicts.
    is_misshapen: u32,
    is_infinite: u32,
}

/// A tensor whose frame is on the GPU.
struct UploadedFrame<Data> {
    index: usize,
    outline: Outline,
    frame_len: usize,
    /// The output's address. It is valid as long as `data` lives.
    output: u64,
    data: Data,
}

impl<Data> UploadedFrame<Data> {
    fn positions(&self) -> usize {
        self.outline.rows * self.outline.cols
    }

    fn output<'a>(&self, gpu: &'a Gpu) -> Result<DeviceSlice<'a>> {
        // SAFETY: `data` owns the memory or the call has borrowed it, and the slice is used only while `data` lives.
        Ok(unsafe { gpu.borrow_memory(self.output, 4 * self.positions()) }?)
    }

    fn ranks_len(&self) -> usize {
        (4 * self.positions().div_ceil(BLOCK)).next_multiple_of(MARGIN)
    }

    /// What it takes in the scratch, apart from its job.
    fn scratch_len(&self) -> usize {
        self.ranks_len() + self.outline.len.next_multiple_of(MARGIN) + 2 * MARGIN
    }
}

/// Decompresses one group of frames at a time. A decoder makes its workers for the first batch that needs them.
pub(super) struct UnzstdWorker {
    codec: Codec,
    check: Kernel,
    expand: Kernel,
    stream: Stream,
    scratch: Option<DeviceBuffer>,
}

type UploadQueue<Data> = Mutex<Peekable<mpsc::IntoIter<UploadedFrame<Data>>>>;

fn may_suit(input: &Input<'_>) -> bool {
    input.bytes.len() >= SHORTEST_FRAME && input.bytes.starts_with(&weightpack_zstd::format::MAGIC)
}

/// Queues the decoding, to f32 on the device, of those inputs that suit. The result has a place for each input.
pub(super) fn run<Data: Send>(
    workers: &mut Vec<UnzstdWorker>,
    pool: &ThreadPool,
    engine: &Engine,
    inputs: &[Input<'_>],
    place: Place<'_, Data>,
) -> Result<Vec<Option<Decoded<Data>>>> {
    let done = Vec::from_iter(inputs.iter().map(|_| None));
    let lens = || inputs.iter().filter(|input| may_suit(input)).map(|input| input.bytes.len());
    let (total, threads) = (lens().sum::<usize>(), pool.current_num_threads());
    if lens().fold(total / threads, usize::max) < SHORTEST_SHARE {
        return Ok(done);
    }
    while workers.len() < WORKERS {
        workers.push(UnzstdWorker::new(&engine.gpu)?);
    }
    // Long frames arrive one after another, and not all at the end, if half of the threads only help with pieces.
    let are_long = total / lens().count() > 4 * SLOT;
    let uploaders = if are_long { threads / 2 } else { threads.saturating_sub(WORKERS) }.max(1);
    let (next, (sender, queue)) = (&AtomicUsize::new(0), mpsc::channel());
    let (queue, done) = (Mutex::new(queue.into_iter().peekable()), Mutex::new(done));
    pool.in_place_scope(|scope| {
        scope.spawn_broadcast(move |_, thread| {
            while thread.index() < uploaders
                && let index = next.fetch_add(1, Relaxed)
                && let Some(input) = inputs.get(index)
            {
                upload(engine, index, input, place).into_iter().for_each(|frame| _ = sender.send(frame));
            }
        });
        std::thread::scope(|scope| {
            let [first, second] = &mut workers[..] else { unreachable!("there are two") };
            // If the system has no more threads, this one does the work.
            let other =
                std::thread::Builder::new().spawn_scoped(scope, || second.serve(engine, &queue, &done));
            let own = first.serve(engine, &queue, &done);
            own.and(other.map_or(Ok(()), |other| other.join().unwrap_or_else(|panic| resume_unwind(panic))))
        })
    })?;
    Ok(std::mem::take(&mut lock(&done)))
}

/// Copies a frame that suits into its tensor's output. Errors are dropped, since the CPU's parser then
/// takes the tensor, meets the same fault and reports it.
fn upload<Data>(
    engine: &Engine,
    index: usize,
    input: &Input<'_>,
    place: Place<'_, Data>,
) -> Option<UploadedFrame<Data>> {
    let (frame, outline) =
        (input.bytes, may_suit(input).then(|| hct::outline(input.bytes, &input.options))??);
    let len = 4 * outline.rows * outline.cols;
    // Memory is taken only for a frame that is long enough to bear out its header.
    let is_borne_out = (outline.len / 4..=len).contains(&frame.len());
    if !is_borne_out || outline.shortest <= SHORT_PAYLOAD || outline.fragments > MAX_FRAGMENTS {
        return None;
    }
    u32::try_from(outline.len.max(len / 4)).ok()?;
    let output = std::cell::Cell::new(0);
    let data = place(index, len, &|target| {
        let Target::Device(target) = target else { unreachable!("the batch is for the device") };
        output.set(target.address());
        engine.upload(frame, target)
    });
    Some(UploadedFrame { data: data.ok()?, index, outline, frame_len: frame.len(), output: output.get() })
}

/// Queues the inverse DCTs. Tensors of one shape that lie end to end share their launches.
fn invert<Data>(engine: &Engine, group: &[UploadedFrame<Data>]) -> Result<()> {
    let sides = |frame: &UploadedFrame<Data>| (frame.outline.rows, frame.outline.cols);
    let runs = group.chunk_by(|a, b| {
        engine.spans_allocations() && sides(a) == sides(b) && a.output + 4 * a.positions() as u64 == b.output
    });
    runs.into_iter().try_for_each(|run| {
        // SAFETY: as for each output.
        let values = unsafe { engine.gpu.borrow_memory(run[0].output, 4 * run[0].positions() * run.len()) }?;
        let queued = engine.invert_in_place(run[0].index, sides(&run[0]), values);
        queued.map_err(|cause| Error::InBatch { index: run[0].index, cause: cause.into() })
    })
}

impl UnzstdWorker {
    fn new(gpu: &Gpu) -> Result<Self> {
        let (check, expand) =
            (shipped(gpu, "hct_check_streams", PTX)?, shipped(gpu, "hct_expand_streams", PTX)?);
        Ok(Self { codec: Codec::new(gpu), check, expand, stream: gpu.new_stream()?, scratch: None })
    }

    pub(super) fn scratch_len(&self) -> usize {
        self.codec.scratch_len() + self.scratch.as_ref().map_or(0, DeviceBuffer::len)
    }

    pub(super) fn release_scratch(&mut self) {
        self.codec.release_scratch();
        self.scratch = None;
    }

    fn serve<Data>(
        &mut self,
        engine: &Engine,
        queue: &UploadQueue<Data>,
        done: &Mutex<Vec<Option<Decoded<Data>>>>,
    ) -> Result<()> {
        loop {
            let mut queue = lock(queue);
            let Some(first) = queue.next() else { return Ok(()) };
            let budget = MIN_GROUP_SCRATCH.max(first.positions() * 3 / 2);
            let (mut used, mut group) = (first.scratch_len(), vec![first]);
            while used < budget
                && let Some(frame) = queue.next_if(|frame| used + frame.scratch_len() <= budget)
            {
                used += frame.scratch_len();
                group.push(frame);
            }
            drop(queue);

            group.sort_by_key(|frame| frame.output);
            let verdicts = self.expand(&group, budget / 3);
            // Even after an error, nothing may write to the outputs once they are dropped.
            self.stream.synchronize()?;
            let mut verdicts = match verdicts {
                Err(Error::Gpu(crate::Error::OutOfMemory { .. })) => continue,
                verdicts => verdicts?.into_iter(),
            };
            group.retain(|_| verdicts.next() == Some(true));
            let queued = invert(engine, &group);
            for UploadedFrame { index, outline, data, .. } in group {
                lock(done)[index] = Some(Decoded { shape: outline.shape, data });
            }
            queued?;
        }
    }

    /// Turns each frame into its tensor's coefficients, and says which were sound.
    fn expand<Data>(&mut self, group: &[UploadedFrame<Data>], limit: usize) -> Result<Vec<bool>> {
        let (gpu, stream) = (self.codec.gpu(), &self.stream);
        let head_len = (group.len() * size_of::<Job>()).next_multiple_of(MARGIN);
        let len = head_len + group.iter().map(UploadedFrame::scratch_len).sum::<usize>();
        // An outgrown buffer is freed before its successor is made.
        let scratch = match self.scratch.take().filter(|scratch| scratch.len() >= len) {
            Some(scratch) => scratch,
            None => gpu.allocate(len + len / 16)?,
        };
        let scratch = self.scratch.insert(scratch).slice(..);

        let (mut jobs, mut items, mut at, mut blocks) = (Vec::new(), Vec::new(), head_len, 0);
        for frame in group {
            let Outline { kept, first, later, fragments, len, .. } = frame.outline;
            let positions = frame.positions();
            let start = at + frame.ranks_len() + MARGIN + positions.div_ceil(8) % 2;
            let [positions, kept, first, later, fragments] =
                [positions, kept, first, later.max(1), fragments].map(|count| count as u32);
            let [stream, ranks] = [start, at].map(|offset| scratch.address() + offset as u64);
            let counts = Job { positions, kept, first, later, fragments, ..Job::zeroed() };
            jobs.push(Job { stream, ranks, output: frame.output, first_block: blocks, ..counts });
            items.push(Item::new(
                frame.output(gpu)?.slice(..frame.frame_len),
                scratch.slice(start..start + len),
            ));
            (at, blocks) = (at + frame.scratch_len(), blocks + positions.div_ceil(BLOCK as u32));
        }
        let lens = self.codec.clone().scratch_limit(limit).decompress(Format::Zstd, &mut items, stream)?;
        for ((job, frame), len) in jobs.iter_mut().zip(group).zip(lens) {
            job.is_misshapen = u32::from(len != Ok(frame.outline.len));
        }

        send(stream, &jobs, scratch)?;
        let (table, count) = (scratch.address(), jobs.len() as u32);
        let shares = 1 + jobs.iter().map(|job| job.fragments).max().unwrap_or(0);
        // SAFETY: each job has its stream, margins and ranks in the scratch, and an output of its positions.
        unsafe {
            let checking = Grid { blocks: count * shares, threads: CHECKERS, shared: 0 };
            self.check.launch(stream, checking, [table, shares.into()])?;
            let expanding = Grid { blocks, threads: THREADS, shared: 0 };
            self.expand.launch(stream, expanding, [table, count.into()])?;
        }
        let jobs: Vec<Job> = receive_vec(stream, scratch, jobs.len())?;
        Ok(jobs.iter().map(|job| job.is_misshapen | job.is_infinite == 0).collect())
    }
}
