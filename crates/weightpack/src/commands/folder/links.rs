//! Which links in a source folder are followed, and which may be kept as links.

use std::io;
use std::path::Path;

use super::{Job, can_be_accepted, is_accepted};
use crate::checkpoint::folder::names::{is_index, is_weights_name};
use crate::checkpoint::folder::split;
use crate::commands::warning;
use crate::formats;
use crate::formats::store::Store;
use crate::io::tree::{Children, Tree};
use crate::{Error, ErrorKind, Hint, Options, Result};

/// The files in which diffusers and sentence-transformers name the subfolders that hold a model's parts.
const LISTS_OF_PARTS: [&str; 2] = ["model_index.json", "modules.json"];

/// Fails for a link that would bring a file other than weights in from outside the folder, whose resolved path is
/// `root`. A model from a stranger may have a link to the user's keys, and the output may then be published.
pub(super) fn check_may_follow(job: &Job, root: &Path, options: &Options) -> Result<()> {
    let Job { source, origin, .. } = job;
    if options.follow_links || !source.is_local() || origin.starts_with(root) || is_in_hub_cache(origin) {
        return Ok(());
    }
    // The link's own name proves nothing, since whoever made the link chose it.
    let has_weights_names = is_weights_name(origin) && is_weights_name(&source.name);
    // A tar file may hold anything beside its weights, as a backup does.
    let is_checkpoint =
        |file: &Store<'_>| formats::list(file).is_ok_and(|listing| listing.format != Some(formats::TAR));
    let holds_weights = || Store::open(source).is_ok_and(|file| file.index.is_some() || is_checkpoint(&file));
    if has_weights_names || holds_weights() {
        return Ok(());
    }
    let cause = format!(
        "a link leads from it to {}, which is outside the folder and is not weights",
        origin.display()
    );
    Err(Error::new(ErrorKind::BadArgument, cause).with_hint(Hint::FollowLinks).in_file(&source.name))
}

/// A hub cache keeps each repository's files in `blobs`, and links to them from `snapshots`. Newer ones link on to a
/// marked `blobs` folder that all repositories share, which has a level of subfolders.
fn is_in_hub_cache(file: &Path) -> bool {
    let mut blobs = file.ancestors().skip(1).take(2).filter(|folder| folder.ends_with("blobs"));
    blobs.any(|blobs| {
        blobs.with_file_name("snapshots").is_dir() || blobs.join(".huggingface-shared-blobs").is_file()
    })
}

/// The warning for a link that cannot be followed, which says `target`. It fails if weights should be behind the link.
pub(super) fn keep_broken(
    tree: &Tree,
    relative: &Path,
    target: &Path,
    siblings: &Children,
    options: &Options,
) -> Result<String> {
    let path = tree.location(relative).name;
    let is_loop = path.exists();
    let stands_for_weights = || {
        is_weights_name(relative)
            || is_weights_name(target)
            || is_index(relative)
            || is_named_as_part(&path, siblings)
    };
    if !is_loop && !is_accepted(relative, options) && stands_for_weights() {
        let cause =
            format!("its weights are missing: it is a link to {}, which leads nowhere", target.display());
        let error = Error::new(ErrorKind::Io(io::ErrorKind::NotFound), cause).in_file(&path);
        return Err(can_be_accepted(error, relative));
    }
    Ok(warning(
        &path,
        format_args!("its link to {} cannot be followed, and is kept as a link", target.display()),
    ))
}

/// Whether a shard index or a list of parts beside the link names it as a folder.
fn is_named_as_part(link: &Path, siblings: &Children) -> bool {
    let name = split(link).1.to_string_lossy();
    let mut lists =
        siblings.keys().filter(|list| is_index(list) || LISTS_OF_PARTS.iter().any(|known| list == known));
    lists.any(|list| {
        let list = link.with_file_name(list);
        let json =
            if list.is_file() { std::fs::read_to_string(list).unwrap_or_default() } else { String::new() };
        json.contains(&format!("\"{name}\"")) || json.contains(&format!("\"{name}/"))
    })
}
