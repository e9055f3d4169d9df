//! The decoded blocks that a mount keeps, and the threads that decode ahead of its readers.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::{mem, thread};

use super::file::{BUFFER_LEN, OpenFile};
use crate::workers::lock;
use crate::{HostBuffer, Result};

/// How many blocks are kept, in buffers of 128 MiB together.
const CAPACITY: usize = 64;
/// How many blocks are decoded ahead of a reader, for each thread. They last the reader for a few milliseconds, in which
/// a thread may be waiting for a core, and are few enough to stay in the processor's cache.
const AHEAD_PER_THREAD: usize = 4;

/// A block, which whoever first needs it decodes, while any others wait.
pub(super) type Block = Arc<OnceLock<Result<HostBuffer>>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    inode: u64,
    block: usize,
}

struct Kept {
    block: Block,
    last_use: u64,
    /// How many blocks in a row have been read, up to this one. It is 0 until this one is.
    streak: usize,
    /// Whether a thread has taken it to decode.
    is_taken: bool,
}

#[derive(Default)]
struct State {
    kept: HashMap<Key, Kept>,
    /// The blocks to decode ahead, in order.
    wanted: VecDeque<(Weak<OpenFile>, Key)>,
    /// The buffers of blocks that have gone. A new one would have to be faulted in.
    spare: Vec<HostBuffer>,
    clock: u64,
    is_stopped: bool,
}

pub(super) struct Blocks {
    state: Mutex<State>,
    has_work: Condvar,
    max_ahead: usize,
}

impl Blocks {
    /// Starts the threads, which run until [`stop`](Self::stop). The one that serves a read counts among them, since
    /// with no core of its own it would wait behind those that decode for it.
    pub(super) fn start(threads: usize) -> Result<Arc<Self>> {
        let blocks = Arc::new(Self {
            state: Mutex::default(),
            has_work: Condvar::new(),
            max_ahead: (threads * AHEAD_PER_THREAD).min(CAPACITY / 2),
        });
        for _ in 1..threads.max(2) {
            let own = blocks.clone();
            thread::Builder::new()
                .name("weightpack".into())
                .spawn(move || own.decode_ahead())
                .inspect_err(|_| blocks.stop())?;
        }
        Ok(blocks)
    }

    pub(super) fn stop(&self) {
        lock(&self.state).is_stopped = true;
        self.has_work.notify_all();
    }

    /// Gives a block, decoded. The longer the run of blocks that has led up to it, the more are decoded ahead.
    pub(super) fn read(&self, file: &Arc<OpenFile>, number: usize) -> Block {
        let key = Key { inode: file.inode, block: number };
        let mut state = lock(&self.state);
        let earlier = |steps| Some(Key { block: number.checked_sub(steps)?, ..key });
        let streak = 1 + earlier(1).and_then(|key| state.kept.get(&key)).map_or(0, |kept| kept.streak);
        let kept = state.keep(key);
        let (block, is_first_read) = (kept.block.clone(), kept.streak == 0);
        let was_taken = mem::replace(&mut kept.is_taken, true);
        let mut added = 0;
        if is_first_read {
            kept.streak = streak;
            let ahead = (2 * (streak - 1)).min(self.max_ahead);
            for later in (number + 1..file.block_count()).take(ahead).map(|block| Key { block, ..key }) {
                if !state.kept.contains_key(&later) && state.wanted.len() < CAPACITY {
                    state.keep(later);
                    state.wanted.push_back((Arc::downgrade(file), later));
                    added += 1;
                }
            }
            // A reader that goes in order will not be back, and the buffer is still in the processor's cache.
            if let Some(passed) = earlier(2).filter(|_| streak > 4) {
                state.forget(passed);
            }
        }
        drop(state);
        (0..added).for_each(|_| self.has_work.notify_one());
        // While another thread finishes this block, there is time to decode a later one.
        while was_taken && block.get().is_none() && self.decode_wanted(lock(&self.state)) {}
        if block.get_or_init(|| self.decode(file, number)).is_err() {
            // The cause may pass, as a fault of the network does.
            lock(&self.state).forget(key);
        }
        block
    }

    fn decode_ahead(&self) {
        loop {
            let is_idle = |state: &mut State| state.wanted.is_empty() && !state.is_stopped;
            let state =
                self.has_work.wait_while(lock(&self.state), is_idle).unwrap_or_else(PoisonError::into_inner);
            if state.is_stopped {
                return;
            }
            self.decode_wanted(state);
        }
    }

    /// Decodes the next block that is wanted ahead, and tells whether there was one.
    fn decode_wanted(&self, mut state: MutexGuard<'_, State>) -> bool {
        while let Some((file, key)) = state.wanted.pop_front() {
            if let Some(file) = file.upgrade()
                && let Some(kept) = state.kept.get_mut(&key).filter(|kept| !kept.is_taken)
            {
                kept.is_taken = true;
                let block = kept.block.clone();
                drop(state);
                block.get_or_init(|| self.decode(&file, key.block));
                return true;
            }
        }
        false
    }

    fn decode(&self, file: &OpenFile, number: usize) -> Result<HostBuffer> {
        thread_local!(static STAGING: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        let spare = lock(&self.state).spare.pop();
        let mut buffer = spare.map_or_else(|| HostBuffer::new(BUFFER_LEN), Ok)?;
        STAGING.with_borrow_mut(|staging| file.decode(number, &mut buffer, staging))?;
        Ok(buffer)
    }
}

impl State {
    /// Finds a block, or makes room for it by forgetting the one that was used longest ago.
    fn keep(&mut self, key: Key) -> &mut Kept {
        if self.kept.len() >= CAPACITY
            && !self.kept.contains_key(&key)
            && let Some((&oldest, _)) = self.kept.iter().min_by_key(|(_, kept)| kept.last_use)
        {
            self.forget(oldest);
        }
        self.clock += 1;
        let kept = self.kept.entry(key).or_insert_with(|| Kept {
            block: Block::default(),
            last_use: 0,
            streak: 0,
            is_taken: false,
        });
        kept.last_use = self.clock;
        kept
    }

    fn forget(&mut self, key: Key) {
        if let Some(kept) = self.kept.remove(&key)
            && let Some(Ok(buffer)) = Arc::into_inner(kept.block).and_then(OnceLock::into_inner)
        {
            self.spare.push(buffer);
        }
    }
}
