//! The checksums that a plain `.npz` file has for its stored arrays. NumPy verifies them, and so does a load.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use flate2::Crc;

use super::store::Store;
use crate::workers::{self, lock};
use crate::{Error, ErrorKind, Progress, Result};

const PIECE_LEN: u64 = 4 << 20;
const MAX_THREADS: usize = 8;

/// A member of a zip file that is stored as it is.
pub(crate) struct Checksum {
    pub(super) range: Range<u64>,
    tensor: String,
    crc: u32,
    has_passed: AtomicBool,
}

impl Checksum {
    pub(super) fn new(tensor: &str, range: Range<u64>, crc: u32) -> Self {
        Self { range, tensor: tensor.to_owned(), crc, has_passed: AtomicBool::new(false) }
    }
}

impl Store<'_> {
    /// The checksum that covers this byte, if there is one that has not been verified since the file was opened.
    pub(crate) fn checksum_due_at(&self, position: u64) -> Option<&Checksum> {
        let checksums = self.checksums.get()?;
        let next = checksums.get(checksums.partition_point(|checksum| checksum.range.end <= position))?;
        (next.range.contains(&position) && !next.has_passed.load(Relaxed)).then_some(next)
    }
}

/// Reads the members again, since a load leaves out their headers and may have written their values to a GPU.
pub(crate) fn verify_checksums(due: &[(&Store<'_>, &Checksum)]) -> Result<()> {
    // Several requests may be for parts of one member.
    let mut due = due.to_vec();
    due.sort_by_key(|&(_, checksum)| std::ptr::from_ref(checksum));
    due.dedup_by_key(|&mut (_, checksum)| std::ptr::from_ref(checksum));
    let mut pieces = Vec::new();
    for (number, (_, Checksum { range, .. })) in due.iter().enumerate() {
        let starts = range.clone().step_by(PIECE_LEN as usize);
        pieces.extend(starts.map(|start| (number, start..range.end.min(start + PIECE_LEN))));
    }
    let sums = Mutex::new(BTreeMap::new());
    workers::run(pieces.len().min(MAX_THREADS), pieces.into_iter(), |pieces| {
        for (number, piece) in pieces {
            Progress::current().unwrap_or_default().advance(0)?;
            let mut crc = Crc::new();
            crc.update(&due[number].0.read_file(piece.clone())?);
            lock(&sums).insert((number, piece.start), crc);
        }
        Ok(())
    })?;
    for (number, (store, checksum)) in due.into_iter().enumerate() {
        let mut whole = Crc::new();
        for (_, piece) in lock(&sums).range((number, 0)..(number + 1, 0)) {
            whole.combine(piece);
        }
        if whole.sum() != checksum.crc {
            let error = Error::new(ErrorKind::Corrupt, "it fails the zip file's checksum");
            return Err(error.in_tensor(&checksum.tensor).in_file(&store.name));
        }
        checksum.has_passed.store(true, Relaxed);
    }
    Ok(())
}
