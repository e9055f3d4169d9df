//! The threads of a stream: blocks are gathered into jobs, and the jobs' output comes back in order.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use super::job::JobEncoder;
use super::matchers::LongMatch;
use super::params::Params;
use crate::Dictionary;
use crate::cpu::Cpu;

struct Job {
    encoder: JobEncoder,
    /// History up to `start`, then the content.
    text: Vec<u8>,
    start: usize,
    long_matches: Vec<LongMatch>,
    /// Set in a frame's first job, to the dictionary if there is one.
    opens: Option<Option<Dictionary>>,
    last: bool,
    out: Vec<u8>,
}

impl Job {
    fn run(&mut self) {
        match &self.opens {
            Some(dictionary) => self.encoder.start_frame(dictionary.as_ref()),
            None => self.encoder.start_job(&self.text[..self.start]),
        }
        self.out.clear();
        self.encoder.encode(&self.text, self.start, &self.long_matches, self.last, &mut self.out);
    }
}

/// A job is shared with its thread so that it is not lost if the thread cannot be started.
type Shared = Arc<Mutex<Job>>;

fn with<R>(job: &Shared, action: impl FnOnce(&mut Job) -> R) -> R {
    action(&mut job.lock().unwrap_or_else(PoisonError::into_inner))
}

pub(super) struct Workers {
    cpu: Cpu,
    params: Params,
    threads: usize,
    opened: bool,
    filling: Option<Shared>,
    running: VecDeque<(Shared, Option<JoinHandle<()>>)>,
    idle: Vec<Shared>,
}

impl Workers {
    /// With `opened`, the first job follows earlier text as later ones do.
    pub fn new(cpu: Cpu, params: Params, threads: usize, opened: bool) -> Self {
        Self { cpu, params, threads, opened, filling: None, running: VecDeque::new(), idle: Vec::new() }
    }

    /// Adds the block `text[start..]`, and starts its job if that is now full.
    pub fn add(
        &mut self,
        text: &[u8],
        start: usize,
        long: &[LongMatch],
        dictionary: Option<&Dictionary>,
        last: bool,
    ) {
        let job = self.filling.take().unwrap_or_else(|| self.open(&text[..start], dictionary));
        let full = with(&job, |job| {
            let before = job.text.len() - job.start;
            job.long_matches
                .extend(long.iter().map(|&found| LongMatch { start: before + found.start, ..found }));
            job.text.extend_from_slice(&text[start..]);
            job.last = last;
            job.text.len() - job.start >= self.params.job_size()
        });
        if full || last { self.launch(job) } else { self.filling = Some(job) }
    }

    /// Starts the job that is being filled, so that the next block opens another.
    pub fn end_job(&mut self) {
        if let Some(job) = self.filling.take() {
            self.launch(job);
        }
    }

    /// Puts the oldest job's output in the empty `out` if it is ready, if no thread is free, or if told to
    /// `wind_up` all the work. Returns whether it did.
    pub fn collect(&mut self, wind_up: bool, out: &mut Vec<u8>) -> bool {
        if wind_up {
            self.end_job();
        }
        let ready = self
            .running
            .front()
            .is_some_and(|(_, thread)| thread.as_ref().is_none_or(JoinHandle::is_finished));
        if !(ready || wind_up || self.running.len() > self.threads) {
            return false;
        }
        let Some((job, thread)) = self.running.pop_front() else { return false };
        if let Some(Err(panic)) = thread.map(JoinHandle::join) {
            std::panic::resume_unwind(panic);
        }
        with(&job, |job| std::mem::swap(&mut job.out, out));
        self.idle.push(job);
        true
    }

    fn open(&mut self, history: &[u8], dictionary: Option<&Dictionary>) -> Shared {
        let job = self.idle.pop().unwrap_or_else(|| {
            let encoder = JobEncoder::new(self.cpu, self.params);
            let (text, long_matches, out) = Default::default();
            Arc::new(Mutex::new(Job { encoder, text, start: 0, long_matches, opens: None, last: false, out }))
        });
        with(&job, |job| {
            job.start = history.len().min(self.params.reach);
            job.text.clear();
            job.text.reserve_exact(job.start + self.params.job_size());
            job.text.extend_from_slice(&history[history.len() - job.start..]);
            job.long_matches.clear();
            job.opens = (!self.opened).then(|| dictionary.cloned());
        });
        self.opened = true;
        job
    }

    fn launch(&mut self, job: Shared) {
        // The job after the last free thread waits here, so that no more than `threads` ever run.
        if let Some((_, thread)) = self.running.len().checked_sub(self.threads).map(|i| &mut self.running[i])
            && let Some(Err(panic)) = thread.take().map(JoinHandle::join)
        {
            std::panic::resume_unwind(panic);
        }
        let shared = Arc::clone(&job);
        let thread = thread::Builder::new().spawn(move || with(&shared, Job::run)).ok();
        if thread.is_none() {
            with(&job, Job::run);
        }
        self.running.push_back((job, thread));
    }
}
