//! Spreads a batch over the threads.
//!
//! Each thread takes one tensor after another, and helps the others when none is left. A tensor that needs the
//! scratch while another has it is set aside, and its thread helps until the tensor's turn has come.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Mutex;

use rayon::{Scope, ThreadPool};
use weightpack_dct::hct::{self, Checks, Content, Dtype, Tensor};

use super::engine::{Engine, Target, lock};
use super::{Decoded, Input, Stats};
use crate::dct::Error;
use crate::dct::error::Result;

/// Queues a tensor's decoding into a target.
pub(super) type Fill<'a> = &'a dyn Fn(Target<'_>) -> Result<()>;

/// Finds room for the tensor of this number and of so many bytes, and has it filled.
pub(super) type Place<'a, Data> = &'a (dyn Fn(usize, usize, Fill<'_>) -> Result<Data> + Sync);

/// What a batch's tensors become.
#[derive(Clone, Copy)]
pub(super) struct Output {
    pub(super) dtype: Dtype,
    pub(super) on_host: bool,
}

impl Output {
    pub(super) fn is_in_place(self) -> bool {
        !self.on_host && self.dtype == Dtype::F32
    }
}

struct Batch<'a, Data> {
    engine: &'a Engine,
    inputs: &'a [Input<'a>],
    output: Output,
    /// A thread's share of the input bytes. One thread can take a tensor within it and not end last by much.
    share: usize,
    place: Place<'a, Data>,
    state: Mutex<State<'a, Data>>,
}

struct State<'a, Data> {
    /// One for each tensor. Those from `next` on are unstarted, unless they were done before the batch began.
    results: Vec<Option<Result<Decoded<Data>>>>,
    next: usize,
    failed: bool,
    stats: Stats,
    scratch_taken: bool,
    set_aside: VecDeque<(usize, Tensor<'a>)>,
}

/// Queues all of the batch that is not `done`, or fails with the first tensor that does.
pub(super) fn run<Data: Send>(
    pool: &ThreadPool,
    engine: &Engine,
    inputs: &[Input<'_>],
    output: Output,
    place: Place<'_, Data>,
    done: Vec<Option<Decoded<Data>>>,
) -> Result<(Vec<Decoded<Data>>, Stats)> {
    let (mut stats, set_aside): (Stats, _) = Default::default();
    for (tensor, input) in
        done.iter().zip(inputs).filter_map(|(tensor, input)| tensor.as_ref().zip(Some(input)))
    {
        stats.count(input, tensor.shape.iter().product::<usize>() * output.dtype.bytes());
    }
    stats.unwrapped_on_gpu = stats.tensors;
    let results = done.into_iter().map(|tensor| tensor.map(Ok)).collect();
    let state = Mutex::new(State { results, next: 0, failed: false, stats, scratch_taken: false, set_aside });
    let share = inputs.iter().map(|input| input.bytes.len()).sum::<usize>() / pool.current_num_threads();
    let batch = Batch { engine, inputs, output, share, place, state };
    // Unlike a spawned job, a broadcast cannot be stolen by a thread that is in the middle of a tensor.
    pool.in_place_scope(|scope| scope.spawn_broadcast(|scope, _| batch.work(scope)));
    let mut state = lock(&batch.state);
    let tensors =
        state.results.drain(..).map(|result| result.expect("all the tensors before a failure have ended"));
    Ok((tensors.collect::<Result<_>>()?, state.stats))
}

impl<'a, Data: Send> Batch<'a, Data> {
    fn needs_scratch(&self, tensor: &Tensor<'_>) -> bool {
        matches!(tensor.content(), Content::Spectrum(_)) && !self.output.is_in_place()
    }

    fn work<'s>(&'s self, scope: &Scope<'s>) {
        while let Some((index, tensor, checks)) = self.start_next() {
            let mut set_aside = self.decode(index, tensor, checks);
            while let Some((index, tensor)) = set_aside {
                // This stands in for the thread that set it aside.
                scope.spawn(|scope| self.work(scope));
                set_aside = self.decode(index, tensor, None);
            }
        }
    }

    /// Parses the next tensor. Gives none if the batch has ended or failed, or if the tensor was set aside.
    fn start_next(&self) -> Option<(usize, Tensor<'a>, Option<Checks<'a>>)> {
        let mut state = lock(&self.state);
        let index =
            (state.next..self.inputs.len()).find(|&index| !state.failed && state.results[index].is_none())?;
        let input = &self.inputs[index];
        state.next = index + 1;
        drop(state);

        if self.output.is_in_place()
            && input.bytes.len() <= self.share
            && let Some((tensor, checks)) = hct::parse_unchecked(input.bytes, &input.options)
        {
            return Some((index, tensor, Some(checks)));
        }
        let spare = lock(&self.engine.spare_buffers).pop().unwrap_or_default();
        let parsed = hct::parse_with_buffer(input.bytes, &input.options, spare);
        let tensor = parsed.map_err(|error| self.end(index, Err(error.into()))).ok()?;
        if self.needs_scratch(&tensor) {
            let mut state = lock(&self.state);
            if std::mem::replace(&mut state.scratch_taken, true) {
                state.set_aside.push_back((index, tensor));
                return None;
            }
        }
        Some((index, tensor, None))
    }

    /// Queues a tensor, and returns the one that the scratch passes to.
    fn decode(
        &self,
        index: usize,
        tensor: Tensor<'a>,
        checks: Option<Checks<'a>>,
    ) -> Option<(usize, Tensor<'a>)> {
        let (dtype, shape) = (self.output.dtype, tensor.shape().to_vec());
        let len = shape.iter().product::<usize>() * dtype.bytes();
        let checks = Cell::new(checks);
        let fill = |target: Target<'_>| match (tensor.content(), target, checks.take()) {
            (Content::Spectrum(spectrum), Target::Device(output), Some(checks)) => {
                self.engine.decode_checking(spectrum, checks, output)
            }
            (Content::Spectrum(spectrum), target, _) => self.engine.decode(spectrum, dtype, target),
            (Content::Plain(_), Target::Device(output), _) => Ok(output.write(&tensor.decode_as(dtype)?)?),
            (Content::Plain(_), Target::Host(output), _) => {
                tensor.decode_as(dtype).map(|bytes| output.copy_from_slice(&bytes)).map_err(Into::into)
            }
        };
        self.end(index, (self.place)(index, len, &fill).map(|data| Decoded { shape, data }));

        let mut state = lock(&self.state);
        state.stats.count(&self.inputs[index], len);
        if let Content::Plain(_) = tensor.content() {
            state.stats.bytes_decoded_on_cpu += len as u64;
        }
        let next = self.needs_scratch(&tensor).then(|| {
            state.scratch_taken = !state.set_aside.is_empty();
            state.set_aside.pop_front()
        });
        drop(state);
        lock(&self.engine.spare_buffers).extend(tensor.into_buffer());
        next.flatten()
    }

    fn end(&self, index: usize, result: Result<Decoded<Data>>) {
        let mut state = lock(&self.state);
        state.failed |= result.is_err();
        state.results[index] = Some(result.map_err(|cause| Error::InBatch { index, cause: cause.into() }));
    }
}
