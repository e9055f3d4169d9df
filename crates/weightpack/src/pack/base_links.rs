//! Gathering what an archive records of its base: the links of its chunks, and the base's name and files.

use std::ops::Range;
use std::path::Path;
use std::ptr;
use std::sync::Arc;

use crate::archive::{Link, Links};
use crate::checkpoint::base::{self, BaseFiles, Chain, MAX_LINKS};
use crate::formats::store::Store;
use crate::{Checkpoint, Error, ErrorKind, Result, Tensor};

#[derive(Default)]
pub(super) struct BaseLinks {
    links: Links,
    /// The base's files that the links refer to, without repeats in a row.
    files: Vec<Arc<Store<'static>>>,
}

impl BaseLinks {
    /// Links the chunk of this number, which has this range of the source, to bytes of a tensor.
    pub(super) fn add(&mut self, chunk: usize, range: Range<u64>, base: &Tensor, offset: u64, digest: u64) {
        let Links { tensors, links, .. } = &mut self.links;
        if tensors.last().is_none_or(|last| last != base.name()) {
            tensors.push(base.name().to_owned());
        }
        links.push(Link { chunk: chunk as u32, range, tensor: tensors.len() as u32 - 1, offset, digest });
        if self.files.last().is_none_or(|last| !Arc::ptr_eq(last, &base.store)) {
            self.files.push(base.store.clone());
        }
    }

    /// `place` is where the archive will lie, if that is on this machine.
    pub(super) fn finish(mut self, base: Option<&Checkpoint>, place: Option<&Path>) -> Result<Links> {
        let (Some(base), Some(first)) = (base, self.files.first()) else { return Ok(self.links) };
        let is_of_model =
            base.find(&self.links.tensors[0]).is_some_and(|tensor| Arc::ptr_eq(&tensor.store, first));
        self.links.name = base::display_name(if is_of_model { base.name() } else { &first.name });
        for file in &self.files {
            // Deltas from a base that was written to meanwhile would fit neither its old content nor its new.
            file.check_unchanged()?;
            let paths = &mut self.links.paths;
            if let (Some(place), Some(file)) = (place, &file.place)
                && let Some(path) = base::relative_path(place, file)
                && !paths.contains(&path)
            {
                paths.push(path);
                // With no home to write to, the archive is as sound, and only its base is not guarded.
                let _ = base::note_difference(place, file);
            }
        }
        Ok(self.links)
    }
}

/// Fails if an archive at `output` would replace a file that its own base needs, or make the chain too long to read.
pub(super) fn check_chain<'a>(
    tensors: impl Iterator<Item = &'a Tensor>,
    output: Option<&Path>,
) -> Result<()> {
    let mut files: Vec<&Store<'_>> = tensors.map(|tensor| &*tensor.store).collect();
    files.sort_by_key(|&file| ptr::from_ref(file));
    files.dedup_by_key(|file| ptr::from_ref(*file));
    if let Some(file) = files.iter().find(|file| Chain::of(file).links >= MAX_LINKS) {
        let cause = format_args!(
            "it ends a chain of {MAX_LINKS} differences, which is the limit; start anew from a whole model"
        );
        return Err(Error::new(ErrorKind::OverLimit, cause).in_file(&file.name));
    }
    let Some(output) = output.filter(|output| !files.is_empty() && BaseFiles::may_have(output)) else {
        return Ok(());
    };
    let mut needed = BaseFiles::default();
    files.iter().for_each(|file| needed.add(file));
    needed.refuse_to_overwrite(output)
}
