//! Encoding: inputs are cut into blocks, which the GPU codes a wave at a time and the host lays out in frames.
#![allow(unsafe_code)]

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use weightpack_zstd::format::{BlockHeader, BlockKind, MAGIC};

use super::kernels::{grid, warps};
use super::scratch::{Budget, Scratch};
use super::transfer::{receive_parts, receive_vec, send, send_parts};
use super::{Codec, Input, Item, ItemError, ItemResult, Output};
use crate::{Result, Stream};

/// `BLOCK` and the size of `Slot` in `zstd_matches.cuh`.
const BLOCK: usize = 64 << 10;
const SLOT: usize = 235_968;
const MAX_FRAME_HEADER: usize = 14;
const MAX_HEADERS: usize = MAX_FRAME_HEADER + BlockHeader::LEN;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Job {
    input: u64,
    len: u32,
    matches: u32,
    literals: u32,
    coded: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Delivery {
    from: u64,
    to: u64,
    len: u32,
    header_len: u8,
    header: [u8; 19],
}

impl Delivery {
    fn push(&mut self, bytes: &[u8]) {
        self.header[usize::from(self.header_len)..][..bytes.len()].copy_from_slice(bytes);
        self.header_len += bytes.len() as u8;
    }

    fn push_frame_header(&mut self, content_len: usize) {
        const SINGLE_SEGMENT: u8 = 0x20;
        const WINDOW_OF_ONE_BLOCK: u8 = (BLOCK.ilog2() as u8 - 10) << 3;
        let size = (content_len as u64).to_le_bytes();
        self.push(&MAGIC);
        let (flags, size): (&[u8], &[u8]) = match content_len as u64 {
            ..256 => (&[SINGLE_SEGMENT], &size[..1]),
            len @ 256..=0x10000 => (&[0x40 | SINGLE_SEGMENT], &(len as u16).wrapping_sub(256).to_le_bytes()),
            0x10001..=0xffff_ffff => (&[0x80, WINDOW_OF_ONE_BLOCK], &size[..4]),
            _ => (&[0xc0, WINDOW_OF_ONE_BLOCK], &size),
        };
        self.push(flags);
        self.push(size);
    }
}

/// The most that [`Codec::compress`] makes of `len` bytes.
pub fn compress_bound(len: usize) -> usize {
    len.saturating_add(MAX_FRAME_HEADER + BlockHeader::LEN * len.div_ceil(BLOCK).max(1))
}

/// A block: its item, and its range in the item's input.
type Block = (usize, Range<usize>);

pub(super) fn encode(
    codec: &Codec,
    items: &mut [Item<'_>],
    stream: &Stream,
    scratch: &mut Scratch,
) -> Result<Vec<ItemResult>> {
    let blocks_of = |(index, item): (usize, &Item<'_>)| {
        let len = item.input.len();
        (0..len.max(1)).step_by(BLOCK).map(move |start| (index, start..len.min(start + BLOCK)))
    };
    let blocks: Vec<Block> = items.iter().enumerate().flat_map(blocks_of).collect();
    let mut most = Budget::usable(codec.budget.work) / SLOT;
    if items.iter().any(|item| item.input.staged_len() + item.output.staged_len() > 0) {
        most = most.min(Budget::usable(codec.budget.staging) / (2 * BLOCK + MAX_HEADERS));
    }
    let mut results = vec![Ok(0); items.len()];
    let even = blocks.len().div_ceil(blocks.len().div_ceil(most).max(1));
    for wave in blocks.chunks(even.max(1)) {
        encode_wave(codec, items, wave, &mut results, stream, scratch)?;
    }
    Ok(results)
}

/// Appends a wave of blocks to their frames, whose lengths so far are in `results`.
fn encode_wave(
    codec: &Codec,
    items: &mut [Item<'_>],
    wave: &[Block],
    results: &mut [ItemResult],
    stream: &Stream,
    scratch: &mut Scratch,
) -> Result<()> {
    let (gpu, budget, kernels, count) =
        (codec.gpu(), codec.budget, codec.shared.kernels.encoder()?, wave.len());
    let inputs: Vec<_> = wave.iter().map(|(item, range)| items[*item].input.slice(range.clone())).collect();
    let to_host = wave.iter().filter(|(item, _)| items[*item].output.on_device().is_none());
    let staged = [
        inputs.iter().map(|input| input.staged_len()).sum(),
        to_host.map(|(_, range)| range.len() + MAX_HEADERS).sum(),
    ];
    let [staged_in, staged_out] = scratch.staging.carve(gpu, staged, budget.staging)?;
    let [records] = scratch.records.carve(gpu, [count * size_of::<Delivery>()], budget.records)?;
    let [slots] = scratch.work.carve(gpu, [count * SLOT], budget.work)?;

    let (mut parts, mut next) = (Vec::new(), staged_in.address());
    let job = |input: &Input<'_>, address| Job { input: address, len: input.len() as u32, ..Job::default() };
    let mut jobs = Vec::with_capacity(count);
    for input in &inputs {
        jobs.push(job(input, input.on_device().map_or(next, |slice| slice.address())));
        if let Input::Host(bytes) = *input {
            parts.push(bytes);
            next += bytes.len() as u64;
        }
    }
    send_parts(stream, parts.into_iter(), staged_in)?;
    send(stream, &jobs, records)?;
    // SAFETY: there is a job and a slot for each block, and each job's input is borrowed or staged.
    unsafe {
        kernels.find_matches.launch(stream, grid(count, 32), [records.address(), slots.address()])?;
        kernels.code.launch(stream, warps(count), [records.address(), count as u64, slots.address()])?;
    }
    let jobs: Vec<Job> = receive_vec(stream, records, count)?;

    // For each host output: its item, where its new bytes are staged, and where they belong.
    let mut returns: Vec<(usize, usize, Range<usize>)> = Vec::new();
    let (mut deliveries, mut staged_len) = (Vec::with_capacity(count), 0);
    for (slot, ((index, range), job)) in wave.iter().zip(jobs).enumerate() {
        let (item, Ok(start)) = (&items[*index], results[*index]) else { continue };
        let (kind, from, len) = match job.coded {
            0 => (BlockKind::Raw, job.input, job.len),
            coded => (BlockKind::Compressed, slots.address() + (slot * SLOT) as u64, coded),
        };
        let mut delivery = Delivery { from, len, ..Delivery::default() };
        if range.start == 0 {
            delivery.push_frame_header(item.input.len());
        }
        let header = len << 3 | (kind as u32) << 1 | u32::from(range.end == item.input.len());
        delivery.push(&header.to_le_bytes()[..BlockHeader::LEN]);
        let end = start + usize::from(delivery.header_len) + len as usize;
        if end > item.output.len() {
            results[*index] = Err(ItemError::OutputTooLarge { limit: item.output.len() });
            continue;
        }
        results[*index] = Ok(end);
        if let Some(output) = item.output.on_device() {
            delivery.to = output.address() + start as u64;
        } else {
            delivery.to = staged_out.address() + staged_len as u64;
            match returns.last_mut() {
                Some((last, _, range)) if last == index => range.end = end,
                _ => returns.push((*index, staged_len, start..end)),
            }
            staged_len += end - start;
        }
        deliveries.push(delivery);
    }
    send(stream, &deliveries, records)?;
    // SAFETY: each delivery goes from a slot or an input to a range that was checked against its output.
    unsafe {
        kernels.deliver.launch(stream, warps(deliveries.len()), [records.address(), deliveries.len() as u64])
    }?;

    let (mut parts, mut returns) = (Vec::new(), returns.into_iter().peekable());
    for (index, item) in items.iter_mut().enumerate().skip(wave[0].0).take(count) {
        if let (Some((_, at, range)), Output::Host(bytes)) =
            (returns.next_if(|next| next.0 == index), &mut item.output)
        {
            parts.push((at, &mut bytes[range]));
        }
    }
    receive_parts(stream, staged_out, &mut parts)
}
