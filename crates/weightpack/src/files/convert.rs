//! Turning a file or folder into another, file by file, without ever touching the source.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::output::{Output, OutputFolder, check_vacant, write_at};
use crate::error::InFile;
use crate::pack::pack_store;
use crate::place::{Node, Place, packed_name};
use crate::store::Store;
use crate::unpack::Unpacker;
use crate::{Error, ErrorKind, Options, Report, Result, base, workers};

#[derive(Clone, Copy)]
pub(crate) enum Action<'a> {
    Pack,
    Unpack(&'a Unpacker<'a>),
    Copy,
    Other(&'a dyn Conversion),
}

/// An action that another module defines. It tells the progress what to expect as it goes.
pub(crate) trait Conversion {
    fn rename(&self, path: &Path) -> PathBuf;
    fn run(&self, source: &Place, output: &File, name: &Path, options: &Options) -> Result<Report>;
}

impl Action<'_> {
    fn rename(self, path: &Path) -> PathBuf {
        match self {
            Self::Pack => packed_name(path),
            Self::Unpack(_) => path.with_extension(""),
            Self::Copy => path.to_owned(),
            Self::Other(conversion) => conversion.rename(path),
        }
    }

    /// The bytes that the file will count for in the progress. An archive that does not open fails here.
    fn measure(self, source: &Place) -> Result<u64> {
        match self {
            Self::Unpack(unpacker) => unpacker.measure(&Store::open(source)?),
            Self::Other(_) => Ok(0),
            _ => Ok(Store::open_plain(source)?.len()),
        }
    }

    /// `name` is what the output will be called.
    fn run(self, source: &Place, output: &File, name: &Path, options: &Options) -> Result<Report> {
        let stamp = || {
            source
                .local()
                .and_then(|path| fs::metadata(path).ok())
                .map(|found| (found.len(), found.modified().ok()))
        };
        let before = stamp();
        let report = match self {
            Self::Pack => pack_store(&Store::open_plain(source)?, None, output, name, options)?,
            Self::Other(conversion) => conversion.run(source, output, name, options)?,
            Self::Copy => copy_store(&Store::open_plain(source)?, output, name, options)?,
            Self::Unpack(unpacker) => unpacker.unpack(&Store::open(source)?, |offset, bytes| {
                write_at(output, offset, bytes).in_file(name)
            })?,
        };
        if stamp() != before {
            return Err(io::Error::other("it changed while being read")).in_file(&source.name);
        }
        Ok(report)
    }
}

pub(crate) fn copy_store(
    store: &Store<'_>,
    output: impl Write + Send,
    name: &Path,
    options: &Options,
) -> Result<Report> {
    let pace = options.pace(store.is_distant(), 1 << 20, store.len());
    let starts = (0..store.len()).step_by(pace.batch_len);
    workers::run_in_order(
        pace.threads,
        starts,
        output,
        Vec::new,
        |bytes, start| {
            bytes.resize(pace.batch_len.min((store.len() - start) as usize), 0);
            store.read_at(start, bytes)?;
            options.progress.advance(bytes.len())
        },
        |output, bytes| output.write_all(bytes).in_file(name),
    )?;
    Ok(Report { files: 1, bytes: store.len(), stored_bytes: store.len(), ..Report::default() })
}

fn would_touch_source(output: &Path, how: &str) -> Error {
    Error::new(ErrorKind::BadArgument, format_args!("the output {how}")).in_file(output)
}

/// `alone` applies if the source is a file, and `in_folder` chooses for each file of a folder.
pub(crate) fn convert<'a>(
    source: &Path,
    output: &Path,
    alone: Action<'a>,
    in_folder: impl Fn(&Place) -> Result<Action<'a>>,
    options: &Options,
) -> Result<Report> {
    let source = &Place::new(source)?;
    if source.is_folder()? {
        return convert_folder(source, output, in_folder, options);
    }
    options.progress.expect(alone.measure(source)?);
    if output.is_file() && same_file::is_same_file(&source.name, output).unwrap_or(false) {
        return Err(would_touch_source(output, "is the source"));
    }
    let file = Output::create_with(output, options)?;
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
    source: Place,
    /// The source with its links resolved.
    origin: PathBuf,
    /// The output's path within its folder.
    target: PathBuf,
    action: Action<'a>,
}

fn convert_folder<'a>(
    source: &Place,
    output: &Path,
    choose: impl Fn(&Place) -> Result<Action<'a>>,
    options: &Options,
) -> Result<Report> {
    if resolve(output).starts_with(resolve(&source.name)) {
        return Err(would_touch_source(output, "is the source or lies inside it"));
    }
    base::spare(output, options)?;
    let nodes = source.walk()?;
    let folder = OutputFolder::create(output, options.force)?;
    let (mut jobs, mut report) = (Vec::new(), Report::default());
    for (relative, node) in nodes {
        let (path, staged) = (source.join(&relative), folder.staging().join(&relative));
        match node {
            Node::Folder => fs::create_dir(staged).in_file(output.join(relative))?,
            Node::BrokenLink(target) => {
                base::spare(&output.join(&relative), options)?;
                link(&target, &staged).in_file(output.join(relative))?;
                let cause =
                    format!("its link to {} cannot be followed, and is kept as a link", target.display());
                report
                    .warnings
                    .push(Error::new(ErrorKind::BadArgument, cause).in_file(path.name).to_string());
            }
            Node::File => {
                staged.parent().map_or(Ok(()), fs::create_dir_all).in_file(output.join(&relative))?;
                let action = choose(&path)?;
                options.progress.expect(action.measure(&path)?);
                jobs.push(Job {
                    origin: resolve(&path.name),
                    source: path,
                    target: action.rename(&relative),
                    action,
                });
            }
        }
    }
    check_targets(&jobs, &source.name, output, options)?;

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

fn check_targets(jobs: &[Job<'_>], source: &Path, output: &Path, options: &Options) -> Result<()> {
    let (origins, source): (HashSet<_>, _) = (jobs.iter().map(|job| &job.origin).collect(), resolve(source));
    let mut targets = HashMap::new();
    for job in jobs {
        let name = output.join(&job.target);
        check_vacant(&name, true)?;
        base::spare(&name, options)?;
        if origins.contains(&resolve(&name)) || resolve(&name).starts_with(&source) {
            return Err(would_touch_source(&name, "is part of the source"));
        }
        if let Some(other) = targets.insert(&job.target, &job.source.name) {
            let cause = format!("it and {} would have the same output", other.display());
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(&job.source.name));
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
