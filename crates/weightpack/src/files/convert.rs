//! Turning a file or folder into another, file by file, without ever touching the source.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::output::{Output, OutputFolder, check_vacant, write_at};
use super::tree::{Node, packed_name, walk};
use crate::error::InFile;
use crate::pack::pack_store;
use crate::store::{Store, open_file};
use crate::unpack::{Unpacker, index_of};
use crate::{Error, ErrorKind, Options, Report, Result};

#[derive(Clone, Copy)]
pub(super) enum Action<'a> {
    Pack,
    Unpack(&'a Unpacker<'a>),
    Copy,
}

impl Action<'_> {
    fn rename(self, path: &Path) -> PathBuf {
        match self {
            Self::Pack => packed_name(path),
            Self::Unpack(_) => path.with_extension(""),
            Self::Copy => path.to_owned(),
        }
    }

    /// The bytes that the file will count for in the progress. An archive that does not open fails here.
    fn measure(self, source: &Path) -> Result<u64> {
        match self {
            Self::Unpack(_) => Ok(index_of(&Store::open(source)?)?.source_len),
            _ => Ok(open_file(source)?.metadata().in_file(source)?.len()),
        }
    }

    /// `name` is what the output will be called.
    fn run(self, source: &Path, output: &File, name: &Path, options: &Options) -> Result<Report> {
        let file = open_file(source)?;
        let stamp = || file.metadata().map(|found| (found.len(), found.modified().ok())).in_file(source);
        let before = stamp()?;
        let report = match self {
            Self::Pack => pack_store(&Store::plain(source, &file)?, output, name, options)?,
            Self::Copy => copy(&Store::plain(source, &file)?, output, name, options)?,
            Self::Unpack(unpacker) => {
                let store = Store::new(source, &file)?;
                let on_cpu =
                    unpacker.unpack(&store, |offset, bytes| write_at(output, offset, bytes).in_file(name))?;
                Report::unpacked(&store, on_cpu)
            }
        };
        if stamp()? != before {
            return Err(Error::new(ErrorKind::Io(io::ErrorKind::Other), "it changed while being read")
                .in_file(source));
        }
        Ok(report)
    }
}

pub(crate) fn copy(
    store: &Store<'_>,
    mut output: impl Write,
    name: &Path,
    options: &Options,
) -> Result<Report> {
    const PIECE: u64 = 1 << 20;
    for start in (0..store.len()).step_by(PIECE as usize) {
        let bytes = store.read_file(start..store.len().min(start + PIECE))?;
        output.write_all(&bytes).in_file(name)?;
        options.progress.advance(bytes.len())?;
    }
    Ok(Report::unpacked(store, 0))
}

fn would_touch_source(output: &Path, how: &str) -> Error {
    Error::new(ErrorKind::BadArgument, format_args!("the output {how}")).in_file(output)
}

/// `alone` applies if the source is a file, and `in_folder` chooses for each file of a folder.
pub(super) fn convert<'a>(
    source: &Path,
    output: &Path,
    alone: Action<'a>,
    in_folder: impl Fn(&Path) -> Result<Action<'a>>,
    options: &Options,
) -> Result<Report> {
    if source.is_dir() {
        return convert_folder(source, output, in_folder, options);
    }
    options.progress.expect(alone.measure(source)?);
    if output.is_file() && same_file::is_same_file(source, output).unwrap_or(false) {
        return Err(would_touch_source(output, "is the source"));
    }
    let file = Output::create(output, options.force)?;
    let report = alone.run(source, file.file(), output, options)?;
    file.commit()?;
    Ok(report)
}

/// The path with its links resolved, as far as it exists.
fn resolve(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => resolve(&Path::new(".").join(parent)).join(name),
        _ => path.to_owned(),
    })
}

struct Job<'a> {
    source: PathBuf,
    /// The source with its links resolved.
    origin: PathBuf,
    /// The output's path within its folder.
    target: PathBuf,
    action: Action<'a>,
}

fn convert_folder<'a>(
    source: &Path,
    output: &Path,
    choose: impl Fn(&Path) -> Result<Action<'a>>,
    options: &Options,
) -> Result<Report> {
    if resolve(output).starts_with(resolve(source)) {
        return Err(would_touch_source(output, "is the source or lies inside it"));
    }
    let nodes = walk(source)?;
    let folder = OutputFolder::create(output, options.force)?;
    let (mut jobs, mut report) = (Vec::new(), Report::default());
    for (relative, node) in nodes {
        let (path, staged) = (source.join(&relative), folder.staging().join(&relative));
        match node {
            Node::Folder => fs::create_dir(staged).in_file(output.join(relative))?,
            Node::BrokenLink(target) => {
                link(&target, &staged).in_file(output.join(relative))?;
                let cause =
                    format!("its link to {} cannot be followed, and is kept as a link", target.display());
                report.warnings.push(Error::new(ErrorKind::BadArgument, cause).in_file(path).to_string());
            }
            Node::File => {
                let action = choose(&path)?;
                options.progress.expect(action.measure(&path)?);
                jobs.push(Job {
                    origin: resolve(&path),
                    source: path,
                    target: action.rename(&relative),
                    action,
                });
            }
        }
    }
    check_targets(&jobs, source, output)?;

    // A hub cache links to each blob from several snapshots. Their outputs are linked likewise.
    let mut finished = HashMap::new();
    for job in &jobs {
        let (staged, name) = (folder.staging().join(&job.target), output.join(&job.target));
        let key = (&job.origin, std::mem::discriminant(&job.action));
        if let Some((twin, bytes)) = finished.get(&key)
            && fs::hard_link(twin, &staged).is_ok()
        {
            report.files += 1;
            options.progress.advance(*bytes)?;
            continue;
        }
        let file = File::create_new(&staged).in_file(&name)?;
        let done = job.action.run(&job.source, &file, &name, options)?;
        file.sync_all().in_file(&name)?;
        finished.insert(key, (staged, done.bytes as usize));
        report.add(done);
    }
    folder.commit()?;
    Ok(report)
}

fn check_targets(jobs: &[Job<'_>], source: &Path, output: &Path) -> Result<()> {
    let (origins, source): (HashSet<_>, _) = (jobs.iter().map(|job| &job.origin).collect(), resolve(source));
    let mut targets = HashMap::new();
    for job in jobs {
        let name = output.join(&job.target);
        check_vacant(&name, true)?;
        if origins.contains(&resolve(&name)) || resolve(&name).starts_with(&source) {
            return Err(would_touch_source(&name, "is part of the source"));
        }
        if let Some(other) = targets.insert(&job.target, &job.source) {
            let cause = format!("it and {} would have the same output", other.display());
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(&job.source));
        }
    }
    Ok(())
}

fn link(target: &Path, path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, path);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, path);
}
