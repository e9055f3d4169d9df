//! Spreads a batch over the threads.
//!
//! As many tensors are in hand as there are threads, and each one that is queued starts the next. A tensor that needs
//! the scratch while another has it is set aside, not waited for: a thread that waits in rayon may be the one
//! that holds it.

use std::collections::VecDeque;
use std::sync::Mutex;

use rayon::{Scope, ThreadPool};
use weightpack_dct::hct::{self, Content, Dtype, Tensor};

use super::engine::{Engine, Target, lock};
use super::{Decoded, Input, Stats};
use crate::dct::Error;
use crate::dct::error::Result;

/// Queues a tensor's decoding into a target.
pub(super) type Fill<'a> = &'a dyn Fn(Target<'_>) -> Result<()>;

/// Finds room for the tensor of this number and of so many bytes, and has it filled.
type Place<'a, Data> = &'a (dyn Fn(usize, usize, Fill<'_>) -> Result<Data> + Sync);

/// What a batch's tensors become.
#[derive(Clone, Copy)]
pub(super) struct Output {
    pub(super) dtype: Dtype,
    pub(super) on_host: bool,
}

struct Batch<'a, Data> {
    engine: &'a Engine,
    inputs: &'a [Input<'a>],
    output: Output,
    place: Place<'a, Data>,
    state: Mutex<State<'a, Data>>,
}

struct State<'a, Data> {
    /// One for each tensor that has been started.
    results: Vec<Option<Result<Decoded<Data>>>>,
    failed: bool,
    stats: Stats,
    scratch_taken: bool,
    set_aside: VecDeque<(usize, Tensor<'a>)>,
}

/// Queues the whole batch, or fails with the first tensor that does.
pub(super) fn run<Data: Send>(
    pool: &ThreadPool,
    engine: &Engine,
    inputs: &[Input<'_>],
    output: Output,
    place: Place<'_, Data>,
) -> Result<(Vec<Decoded<Data>>, Stats)> {
    let (stats, set_aside) = Default::default();
    let state =
        Mutex::new(State { results: Vec::new(), failed: false, stats, scratch_taken: false, set_aside });
    let batch = Batch { engine, inputs, output, place, state };
    pool.scope(|scope| {
        for _ in 0..pool.current_num_threads().min(inputs.len()) {
            scope.spawn(|scope| batch.start_next(scope));
        }
    });
    let mut state = lock(&batch.state);
    let tensors = state.results.drain(..).map(|result| result.expect("a tensor that was started has ended"));
    Ok((tensors.collect::<Result<_>>()?, state.stats))
}

impl<'a, Data: Send> Batch<'a, Data> {
    fn needs_scratch(&self, tensor: &Tensor<'_>) -> bool {
        matches!(tensor.content(), Content::Spectrum(_))
            && (self.output.on_host || self.output.dtype != Dtype::F32)
    }

    fn start_next<'s>(&'s self, scope: &Scope<'s>) {
        let mut state = lock(&self.state);
        let index = state.results.len();
        let Some(input) = self.inputs.get(index).filter(|_| !state.failed) else { return };
        state.results.push(None);
        drop(state);

        let spare = lock(&self.engine.spare_buffers).pop().unwrap_or_default();
        let tensor = match hct::parse_with_buffer(input.bytes, &input.options, spare) {
            Ok(tensor) => tensor,
            Err(error) => return self.end(index, Err(error.into())),
        };
        if self.needs_scratch(&tensor) {
            let mut state = lock(&self.state);
            if std::mem::replace(&mut state.scratch_taken, true) {
                return state.set_aside.push_back((index, tensor));
            }
        }
        self.decode(scope, index, tensor);
    }

    fn decode<'s>(&'s self, scope: &Scope<'s>, index: usize, tensor: Tensor<'a>) {
        let (dtype, shape) = (self.output.dtype, tensor.shape().to_vec());
        let len = shape.iter().product::<usize>() * dtype.bytes();
        let fill = |target: Target<'_>| match (tensor.content(), target) {
            (Content::Spectrum(spectrum), target) => self.engine.decode(spectrum, dtype, target),
            (Content::Plain(_), Target::Device(output)) => Ok(output.write(&tensor.decode_as(dtype)?)?),
            (Content::Plain(_), Target::Host(output)) => {
                tensor.decode_as(dtype).map(|bytes| output.copy_from_slice(&bytes)).map_err(Into::into)
            }
        };
        self.end(index, (self.place)(index, len, &fill).map(|data| Decoded { shape, data }));

        let mut state = lock(&self.state);
        state.stats.tensors += 1;
        if let Content::Plain(_) = tensor.content() {
            state.stats.bytes_decoded_on_cpu += len as u64;
        }
        state.stats.input_bytes += self.inputs[index].bytes.len() as u64;
        state.stats.output_bytes += len as u64;
        let next = self.needs_scratch(&tensor).then(|| {
            state.scratch_taken = !state.set_aside.is_empty();
            state.set_aside.pop_front()
        });
        drop(state);
        lock(&self.engine.spare_buffers).extend(tensor.into_buffer());
        scope.spawn(|scope| self.start_next(scope));
        // A thread takes its newest job first, so the scratch is not left idle.
        if let Some((index, tensor)) = next.flatten() {
            scope.spawn(move |scope| self.decode(scope, index, tensor));
        }
    }

    fn end(&self, index: usize, result: Result<Decoded<Data>>) {
        let mut state = lock(&self.state);
        state.failed |= result.is_err();
        state.results[index] = Some(result.map_err(|cause| Error::InBatch { index, cause: cause.into() }));
    }
}
