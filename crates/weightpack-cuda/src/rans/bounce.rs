//! Bounce buffers: one thread's input goes to the device through two pinned pieces, which stay in its core's cache.
//!
//! To read a file into memory that is not cached takes up to twice as long. A kernel fetches each piece and then sets
//! flags beside it, so the thread knows that it may refill the piece without asking the driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use crate::driver::Driver;
use crate::module::{Grid, Kernel};
use crate::{DeviceSlice, Gpu, PinnedBuffer, Result, Stream};

/// As in the kernel's source.
const BLOCKS: usize = 16;
const THREADS: u32 = 256;
/// The kernel copies whole vectors of this length.
pub(super) const VECTOR_LEN: usize = 16;
/// A piece and its flags. Two fill a huge page, and the second-level cache of a recent Xeon's core.
const STRIDE: usize = 1 << 20;
/// After this long the driver does the waiting, since only it hears of a fault.
const PATIENCE: Duration = Duration::from_millis(2);

/// What the kernel sets when it has finished, and to what.
#[derive(Clone, Copy, Default)]
pub(super) struct Signal {
    flags: u64,
    turn: u32,
}

/// # Safety
///
/// `from` must be pinned memory of `to`'s length, and any flags too, until the kernel ends.
///
/// # Panics
///
/// Unless both ranges are of whole vectors.
pub(super) unsafe fn fetch(
    kernel: &Kernel,
    stream: &Stream,
    from: u64,
    to: DeviceSlice<'_>,
    signal: Signal,
) -> Result<()> {
    assert_eq!((from | to.address() | to.len() as u64) % VECTOR_LEN as u64, 0, "a piece is not aligned");
    let arguments = [from, to.address(), (to.len() / VECTOR_LEN) as u64, signal.flags, signal.turn.into()];
    // SAFETY: the caller's duty, and freeing `to` waits for the kernel.
    unsafe { kernel.launch(stream, Grid { blocks: BLOCKS as u32, threads: THREADS, shared: 0 }, arguments) }
}

/// Two pieces that are filled in turn, and [sent](super::Slot::send_piece) to any slots of one GPU.
#[derive(Debug)]
pub struct Bounce {
    host: PinnedBuffer,
    /// For each piece that is in flight, its stream and what its flags will come to.
    in_flight: [Option<(Arc<Stream>, u32)>; 2],
    /// How many pieces have been sent.
    turn: u32,
}

impl Bounce {
    /// The most that a piece holds.
    pub const PIECE_LEN: usize = STRIDE - 128;

    /// Allocates 2 MiB of pinned memory.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { host: gpu.allocate_pinned(2 * STRIDE)?, in_flight: [None, None], turn: 0 })
    }

    /// Waits until the next piece is free, and borrows it.
    pub fn piece(&mut self) -> Result<&mut [u8]> {
        // A forked child does not have the pages.
        Driver::get()?;
        let next = self.next();
        let start = self.host.as_ptr().wrapping_add(next * STRIDE);
        if let Some((stream, turn)) = &self.in_flight[next] {
            // SAFETY: the flags are aligned and within the buffer, and the host reads them only here.
            let flags = unsafe { &*start.add(Self::PIECE_LEN).cast::<[AtomicU32; BLOCKS]>() };
            if !spin_until(|| flags.iter().all(|flag| flag.load(Ordering::Acquire) == *turn)) {
                stream.synchronize()?;
            }
            self.in_flight[next] = None;
        }
        // SAFETY: the bytes are the buffer's own and initialised, and the GPU has finished with them.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, Self::PIECE_LEN) })
    }

    fn next(&self) -> usize {
        self.turn as usize % 2
    }

    /// Queues the copy of the piece that was borrowed last.
    pub(super) fn send(&mut self, kernel: &Kernel, stream: &Arc<Stream>, to: DeviceSlice<'_>) -> Result<()> {
        self.host.stream().gpu().expect_same(to.gpu)?;
        let next = self.next();
        assert!(self.in_flight[next].is_none(), "the piece was not filled");
        assert!(to.len() <= Self::PIECE_LEN, "a piece is too long");
        let from = self.host.lend_to_kernels()? + (next * STRIDE) as u64;
        let signal = Signal { flags: from + Self::PIECE_LEN as u64, turn: self.turn.wrapping_add(1) };
        // SAFETY: the piece and its flags are pinned. `piece` waits for the kernel, and so does freeing the buffer.
        unsafe { fetch(kernel, stream, from, to, signal) }?;
        self.turn = signal.turn;
        self.in_flight[next] = Some((stream.clone(), signal.turn));
        Ok(())
    }
}

/// Says whether it came to hold in time.
fn spin_until(holds: impl Fn() -> bool) -> bool {
    let started = Instant::now();
    while !holds() {
        if started.elapsed() > PATIENCE {
            return false;
        }
        std::hint::spin_loop();
    }
    true
}
