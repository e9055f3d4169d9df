//! Decoding a batch. Items go in waves that fit the scratch, and the frames of a wave in rounds.
#![allow(unsafe_code)]

mod checksum;
mod dictionary;
mod frames;
mod plan;
mod records;
mod slide;
mod streaming;

pub use dictionary::Dictionary;
pub use streaming::StreamDecoder;

use super::kernels::grid;
use super::scratch::{ALIGNMENT, Budget, Scratch};
use super::transfer::{receive_parts, receive_vec, send, send_parts};
use super::{Codec, Format, Input, Item, ItemError, ItemResult, Output};
use crate::{DeviceSlice, Result, Stream};
use frames::{Frames, RECORDS_LEN};
use records::{Outcome, Task};

/// Long host inputs gain nothing from crossing in larger parts than this.
const MAX_WINDOW: usize = 128 << 20;

/// What stays the same throughout a call.
#[derive(Clone, Copy)]
struct Call<'a> {
    codec: &'a Codec,
    format: Format,
    /// Whether to write the outputs, or only to find their lengths.
    writes: bool,
    stream: &'a Stream,
}

pub(super) fn decode(
    codec: &Codec,
    format: Format,
    mut items: &mut [Item<'_>],
    writes: bool,
    stream: &Stream,
    scratch: &mut Scratch,
) -> Result<Vec<ItemResult>> {
    let call = Call { codec, format, writes, stream };
    let most_items = Budget::usable(codec.budget.records) / RECORDS_LEN;
    let mut results = Vec::with_capacity(items.len());
    while !items.is_empty() {
        let mut room = Some(Budget::usable(codec.budget.staging));
        let fits = |item: &&Item<'_>| {
            room = room.and_then(|room| room.checked_sub(item.input.staged_len() + item.output.staged_len()));
            room.is_some()
        };
        let wave;
        (wave, items) = items.split_at_mut(items.iter().take(most_items).take_while(fits).count().max(1));
        results.extend(call.wave(wave, scratch)?);
    }
    Ok(results)
}

impl Call<'_> {
    fn over_limit(self) -> ItemError {
        ItemError::ScratchLimit { limit: self.codec.budget.limit.unwrap_or(self.codec.budget.staging) }
    }

    /// Decodes items whose host memory fits the staging arena, or else a single item.
    fn wave(self, items: &mut [Item<'_>], scratch: &mut Scratch) -> Result<Vec<ItemResult>> {
        let (gpu, budget) = (self.codec.gpu(), self.codec.budget);
        let input_len: usize = items.iter().map(|item| item.input.staged_len()).sum();
        let output_len: usize = items.iter().map(|item| item.output.staged_len()).sum();
        let room = match budget.limit {
            Some(_) => (budget.staging - ALIGNMENT).checked_sub(output_len),
            None => Some(usize::MAX),
        };
        let streams = items.len() == 1 && self.format != Format::Lz4Block;
        let window = match room {
            Some(room) if streams => input_len.min(room).min(MAX_WINDOW),
            Some(room) if input_len <= room => input_len,
            _ => return Ok(vec![Err(self.over_limit())]),
        };
        let Scratch { records, staging, work, pinned } = scratch;
        let [staged_in, staged_out] = staging.carve(gpu, [window, output_len], budget.staging)?;

        let (mut input_at, mut output_at) = (0, 0);
        let mut outputs = Vec::with_capacity(items.len());
        let mut tasks = Vec::with_capacity(items.len());
        for item in &*items {
            let input =
                item.input.on_device().map_or(staged_in.address() + input_at as u64, DeviceSlice::address);
            let output = item
                .output
                .on_device()
                .unwrap_or_else(|| staged_out.slice(output_at..).slice(..item.output.len()));
            let (input_len, output_len) =
                (item.input.len() as u64, if self.writes { output.len() as u64 } else { u64::MAX });
            tasks.push(Task {
                input,
                input_len,
                input_left: input_len,
                output: output.address(),
                output_len,
            });
            outputs.push(output);
            input_at += item.input.staged_len();
            output_at += item.output.staged_len();
        }
        let mut host_inputs = items.iter().filter_map(|item| match item.input {
            Input::Host(bytes) => Some(bytes),
            Input::Device(_) => None,
        });
        let streamed = if window < input_len { host_inputs.next() } else { None };
        send_parts(self.stream, host_inputs, staged_in)?;

        let mut results = if self.format == Format::Lz4Block {
            let lens = [size_of_val(&tasks[..]), tasks.len() * size_of::<Outcome>()];
            self.bare_blocks(&tasks, records.carve(gpu, lens, budget.records)?)?
        } else {
            let mut frames = Frames::new(self, &outputs, records, work, pinned)?;
            match streamed {
                Some(bytes) => vec![frames.decode_long(tasks[0], 0, Some((bytes, staged_in)))?],
                None => frames.decode(&tasks)?,
            }
        };

        let mut parts = Vec::new();
        for ((item, result), output) in items.iter_mut().zip(&mut results).zip(&outputs) {
            if item.input.len() == 0 {
                *result = Err(ItemError::Truncated(self.format));
            }
            if let (Output::Host(bytes), &mut Ok(len), true) = (&mut item.output, result, self.writes) {
                parts.push(((output.address() - staged_out.address()) as usize, &mut bytes[..len]));
            }
        }
        receive_parts(self.stream, staged_out, &mut parts)?;
        Ok(results)
    }

    fn bare_blocks(
        self,
        tasks: &[Task],
        [records, outcomes]: [DeviceSlice<'_>; 2],
    ) -> Result<Vec<ItemResult>> {
        let kernels = self.codec.shared.kernels.lz4()?;
        let kernel = if self.writes { &kernels.bare } else { &kernels.measure_bare };
        send(self.stream, tasks, records)?;
        let arguments = [records.address(), tasks.len() as u64, outcomes.address()];
        // SAFETY: each task has an outcome, and names memory that the call has borrowed or staged.
        unsafe { kernel.launch(self.stream, grid(tasks.len(), 32), arguments) }?;
        let outcomes: Vec<Outcome> = receive_vec(self.stream, outcomes, tasks.len())?;
        Ok(outcomes.iter().zip(tasks).map(|(outcome, task)| outcome.result(self.format, task)).collect())
    }
}
