//! A GGUF model that is split into several files.

use super::join;
use crate::checkpoint::folder::Folder;
use crate::checkpoint::folder::names::ShardName;
use crate::formats::{Format, sniff};
use crate::{Checkpoint, Error, ErrorKind, Result};

/// What each part of a split GGUF file says of the whole.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct GgufSplit {
    /// From zero, while the names count from one.
    number: u64,
    count: u64,
    tensors: Option<u64>,
}

impl GgufSplit {
    pub(super) fn of(file: &Checkpoint) -> Option<Self> {
        let field = |key: &str| file.metadata()?.get(key)?.parse::<u64>().ok();
        let count = field("split.count").filter(|&count| count > 1)?;
        // A safetensors file that was converted from GGUF may have kept these keys.
        let is_gguf = file.stores().all(|store| matches!(sniff(store), Ok(Format::Container(_))));
        is_gguf.then_some(Self { number: field("split.no")?, count, tensors: field("split.tensors.count") })
    }

    fn refuse(self, file: &Checkpoint, why: &str) -> Error {
        let cause = format_args!(
            "it is part {} of {} of a split GGUF model, {why}",
            self.number.saturating_add(1),
            self.count
        );
        Error::new(ErrorKind::BadArgument, cause).in_file(file.name())
    }
}

/// Fails for a file that holds only part of its model, where there is no folder to find the rest in.
pub(crate) fn check_is_whole(file: &Checkpoint) -> Result<()> {
    match GgufSplit::of(file) {
        Some(split) => Err(split.refuse(file, "and only a path leads to the other parts")),
        None => Ok(()),
    }
}

/// Opens all the parts of the model that `known`, of this original name, is one part of.
pub(super) fn open_gguf_parts(folder: &Folder, name: &str, known: &Checkpoint) -> Result<Checkpoint> {
    let split = GgufSplit::of(known).expect("the caller has found it to be split");
    let Some(shard) = ShardName::parse(name).filter(|shard| shard.count == split.count) else {
        return Err(split
            .refuse(known, "and its name does not lead to the other parts, as m-00001-of-00002.gguf would"));
    };
    let mut parts = Vec::new();
    for number in 0..split.count {
        let because = |error: Error| error.and(format_args!("it is part of {}", known.name().display()));
        let part = folder.checkpoint(shard.sibling(number + 1)).map_err(because)?;
        if GgufSplit::of(&part) != Some(GgufSplit { number, ..split }) {
            let cause =
                format_args!("its header does not make it part {} of {}", number + 1, known.name().display());
            return Err(Error::new(ErrorKind::WrongFormat, cause).in_file(part.name()));
        }
        parts.push(part);
    }
    let whole = join(known.name(), parts)?;
    if split.tensors.is_some_and(|stated| stated != whole.tensors().len() as u64) {
        return Err(split.refuse(known, "and the parts do not have the number of tensors that it states"));
    }
    Ok(whole)
}
