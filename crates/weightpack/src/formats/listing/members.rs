//! Joining the listings of a tar file's members.

use std::ops::Range;
use std::path::Path;

use super::{Form, Listing, MAX_VISITS};
use crate::Result;
use crate::formats::view::{Coding, Unloadable};
use crate::formats::{LOSSY_KEY, at_most};
use crate::io::without_dots;

fn moved(range: &Range<u64>, by: u64) -> Range<u64> {
    range.start + by..range.end + by
}

fn prefix(member: &Path) -> String {
    format!("{}/", member.to_string_lossy())
}

impl Listing {
    /// Adds what was found in the member of this path, whose bytes start at `start`. Its tensors' names get the path
    /// and a slash before them.
    pub(in crate::formats) fn absorb(&mut self, member: Self, path: &Path, start: u64) -> Result<()> {
        self.visits += member.visits;
        self.pickled_arrays += member.pickled_arrays;
        at_most(self.visits, MAX_VISITS, "ways to pickled values")?;
        if member.is_empty() {
            return Ok(());
        }
        let prefix = prefix(path);
        for mut found in member.found {
            found.name.insert_str(0, &prefix);
            found.prefix_len += prefix.len();
            found.stored = moved(&found.stored, start);
            if let Form::Unloadable(Unloadable { external: Some(external), .. }) = &mut found.form {
                external.file = path.with_file_name(&external.file).to_string_lossy().into_owned();
            }
            self.push(found)?;
        }
        for mut region in member.storages.into_values() {
            region.range = moved(&region.range, start);
            self.storages.insert(region.range.start, region);
        }
        for (key, value) in member.metadata {
            self.add_metadata(key, value)?;
        }
        for mut checksum in member.checksums {
            checksum.range = moved(&checksum.range, start);
            self.checksums.push(checksum);
        }
        self.warnings.extend(member.warnings);
        Ok(())
    }

    /// Gives the tensors their own names back, if all are from the member of this path.
    pub(in crate::formats) fn drop_prefix(&mut self, path: &Path) {
        let len = prefix(path).len();
        for found in &mut self.found {
            found.name.drain(..len);
            found.prefix_len -= len;
        }
    }

    /// One member's metadata does not hold for the others, except that any lossy one makes the whole lossy.
    pub(in crate::formats) fn drop_members_metadata(&mut self) {
        self.metadata.retain(|key, _| key == LOSSY_KEY);
    }

    /// Finds ONNX's external data among the members, whose bytes `locate` gives by path. What is not there is not looked
    /// for anywhere else.
    pub(in crate::formats) fn locate_external_data(
        &mut self,
        mut locate: impl FnMut(&Path) -> Option<Range<u64>>,
    ) {
        for found in &mut self.found {
            let Form::Unloadable(what) = &mut found.form else { continue };
            let Some(external) = what.external.take() else { continue };
            match locate(&without_dots(Path::new(&external.file))) {
                Some(file) if external.range.end <= file.end - file.start => {
                    found.stored = moved(&external.range, file.start);
                    found.form = Form::Values { dtype: external.dtype, coding: Coding::Raw, strides: None };
                }
                _ => what.why = "the tar file lacks the file of its values, or has only part of it",
            }
        }
    }
}
