//! Which files are the sources, and what their outputs are called.

use std::fs;
use std::path::{Component, Path, PathBuf};

use walkdir::WalkDir;
use weightpack::{Error, Result};

use super::errors::{about, refuse};
use crate::arguments::Zstd;
use crate::console::{printable, warn};

/// What `--exclude-compressed` leaves out.
const COMPRESSED_EXTENSIONS: [&str; 10] =
    ["zst", "tzst", "gz", "tgz", "lzma", "xz", "txz", "lz4", "tlz4", weightpack::EXTENSION];

/// Whether the path stands for standard input or output.
pub fn is_standard(path: &Path) -> bool {
    path == Path::new("-")
}

/// All the sources. They are listed before any output is made, so that no output is taken for one.
pub fn sources(arguments: &Zstd) -> Result<Vec<PathBuf>> {
    let mut named = arguments.files.clone();
    for list in &arguments.many.filelist {
        let text = fs::read_to_string(list).map_err(about(list))?;
        named.extend(text.lines().filter(|line| !line.is_empty()).map(PathBuf::from));
    }
    if named.is_empty() && arguments.many.filelist.is_empty() {
        return Ok(vec!["-".into()]);
    }
    let mut files = Vec::new();
    for path in named {
        if arguments.many.recursive && path.is_dir() {
            add_folder(&path, arguments, &mut files)?;
        } else {
            files.push(path);
        }
    }
    if arguments.many.exclude_compressed && !(arguments.decompress || arguments.test || arguments.list) {
        files.retain(|file| {
            !COMPRESSED_EXTENSIONS.iter().any(|known| file.extension() == Some(known.as_ref()))
        });
    }
    Ok(files)
}

/// Adds the regular files under a folder. As in zstd(1), links there are followed only with `-f`.
fn add_folder(folder: &Path, arguments: &Zstd, files: &mut Vec<PathBuf>) -> Result<()> {
    for entry in WalkDir::new(folder).min_depth(1).follow_links(arguments.force).sort_by_file_name() {
        let entry = entry.map_err(|error| {
            let path = error.path().unwrap_or(folder).to_owned();
            match error.into_io_error() {
                Some(error) => Error::from(error).in_file(path),
                None => refuse(&path, "it is a link to a folder that holds it"),
            }
        })?;
        let kind = entry.file_type();
        if kind.is_file() {
            files.push(entry.into_path());
        } else if !kind.is_dir() && arguments.quiet == 0 {
            let what = if kind.is_symlink() { "a link" } else { "not a regular file" };
            warn(format_args!("{}: it is {what}, and is left out", printable(entry.path().display())));
        }
    }
    Ok(())
}

/// The output of a source that has one to itself.
pub fn output_for(source: &Path, arguments: &Zstd) -> Result<PathBuf> {
    if arguments.stdout || is_standard(source) {
        return Ok("-".into());
    }
    let beside = match source.extension().and_then(|extension| extension.to_str()) {
        _ if !arguments.decompress => {
            let mut name = source.as_os_str().to_owned();
            name.push(".zst");
            PathBuf::from(name)
        }
        Some("zst" | "zstd") => source.with_extension(""),
        Some("tzst") => source.with_extension("tar"),
        _ => return Err(refuse(source, "its name does not end with .zst; give the output's with -o")),
    };
    if let Some(folder) = &arguments.many.output_dir_flat {
        return Ok(folder.join(beside.file_name().unwrap_or_default()));
    }
    let Some(folder) = &arguments.many.output_dir_mirror else { return Ok(beside) };
    let mut mirrored = folder.clone();
    for component in beside.components() {
        match component {
            Component::Normal(name) => mirrored.push(name),
            Component::ParentDir => return Err(refuse(source, "a path with .. in it cannot be mirrored")),
            _ => {}
        }
    }
    Ok(mirrored)
}

/// Makes the folders of a mirrored output. Each gets its source folder's mode, so that a private one stays so.
pub fn mirror_folders(source: &Path, output: &Path) -> Result<()> {
    let pairs = source.ancestors().zip(output.ancestors()).skip(1);
    let missing = Vec::from_iter(pairs.take_while(|(from, to)| from.file_name().is_some() && !to.exists()));
    let highest = missing.last().map_or(output, |&(_, to)| to);
    if let Some(root) = highest.parent() {
        fs::create_dir_all(root).map_err(about(root))?;
    }
    for (from, to) in missing.into_iter().rev() {
        builder_like(from)?.recursive(true).create(to).map_err(about(to))?;
    }
    Ok(())
}

#[cfg(unix)]
fn builder_like(folder: &Path) -> Result<fs::DirBuilder> {
    use std::os::unix::fs::{DirBuilderExt, MetadataExt};
    let mut builder = fs::DirBuilder::new();
    builder.mode(fs::metadata(folder).map_err(about(folder))?.mode() | 0o700);
    Ok(builder)
}

/// Without modes, a new folder takes its access from the folder that holds it.
#[cfg(not(unix))]
fn builder_like(_folder: &Path) -> Result<fs::DirBuilder> {
    Ok(fs::DirBuilder::new())
}
