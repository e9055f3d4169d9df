//! A payload of the tensor codec or of a filter, in the kernels against the CPU: whole and in part, at any alignment.
#![no_main]

use std::ops::Range;
use std::sync::{LazyLock, Mutex};

use weightpack_cuda::filter::{self, Filters};
use weightpack_cuda::rans::{Batch, Decoder, Slot};
use weightpack_fuzz::gpu::{GPU, Guarded};
use weightpack_fuzz::payload::Case;
use weightpack_rans::filter::Filtered;
use weightpack_rans::{Chunk, Isa};

static DECODER: LazyLock<Decoder> = LazyLock::new(|| Decoder::new(&GPU).unwrap());
static FILTERS: LazyLock<Filters> = LazyLock::new(|| Filters::new(&GPU).unwrap());
static SLOT: LazyLock<Mutex<Slot>> = LazyLock::new(|| DECODER.slot(1 << 20).unwrap().into());

fn plain(case: &Case<'_>, range: Range<usize>) -> Option<Vec<u8>> {
    let chunk = Chunk::parse(case.payload, case.len).ok()?;
    let (out, mut batch) = (Guarded::blank(range.len(), case.variant), Batch::new(&GPU));
    batch.add_chunk(&chunk, 0, [(range.start, out.slice())].into_iter()).unwrap();
    let is_sound = DECODER.decode_once(case.payload, &batch).unwrap().is_empty();
    Some(out.read()).filter(|_| is_sound)
}

fn filtered(case: &Case<'_>, range: Range<usize>) -> Option<Vec<u8>> {
    let chunk = Filtered::parse(case.payload, case.len).ok()?;
    chunk.expect_base(case.base.is_some()).ok()?;
    let out = case
        .base
        .map_or_else(|| Guarded::blank(range.len(), case.variant), |base| Guarded::new(base, case.variant));
    let (targets, scratch) = ([(range.start, out.slice())], Guarded::blank(case.len, 0));
    let (mut inner, mut batch, mut slot) = (Batch::new(&GPU), filter::Batch::default(), SLOT.lock().unwrap());
    let scratch = filter::Batch::in_place(&chunk, &targets).unwrap_or(scratch.slice());
    batch.add(&mut inner, (&chunk, 0), scratch, &targets).unwrap();
    slot.input(0..case.payload.len()).unwrap().copy_from_slice(case.payload);
    FILTERS.submit(&mut slot, &mut inner, &batch, case.payload.len()).unwrap();
    let is_sound = slot.finish().unwrap().is_empty();
    Some(out.read()).filter(|_| is_sound)
}

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&GPU); }, |input: &[u8]| {
    let Some(case) = Case::new(input) else { return };
    let (on_gpu, expected) = (if case.is_filtered { filtered } else { plain }, case.on_cpu(Isa::best()));
    assert!(on_gpu(&case, 0..case.len) == expected, "the GPU and the CPU differ");
    // A difference is undone whole. Damage outside a part may go unseen.
    if case.base.is_none() && case.variant % 4 == 1 {
        let part = case.len * case.variant / 67..case.len - case.len * (63 - case.variant) / 131;
        let found = on_gpu(&case, part.clone());
        assert!(expected.is_none_or(|all| found.as_deref() == Some(&all[part])), "a part differs");
    }
});
