//! Turning a folder into another, file by file.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{io, mem};

use super::convert::{Action, would_touch_source};
use super::output::{check_vacant, folder_of};
use super::partial::PartialFolder;
use crate::checkpoint::base;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::{Node, Tree};
use crate::{Error, ErrorKind, Options, Report, Result};

/// A shorter file is made again sooner than it is worth leaving behind.
const WORTH_KEEPING: u64 = 1 << 20;

/// The path with its links resolved, as far as it exists.
fn resolve(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => resolve(&Path::new(".").join(parent)).join(name),
        _ => path.to_owned(),
    })
}

struct Job<'a> {
    source: Location,
    /// The source with its links resolved.
    origin: PathBuf,
    /// The output's path within its folder.
    target: PathBuf,
    action: Action<'a>,
    /// What it counts for in the progress.
    len: u64,
}

/// All that the output will hold, by paths within it.
#[derive(Default)]
struct Plan<'a> {
    folders: Vec<PathBuf>,
    /// Each is a link that cannot be followed, and what it says.
    links: Vec<(PathBuf, PathBuf)>,
    jobs: Vec<Job<'a>>,
}

pub(super) fn convert<'a>(
    source: &Location,
    output: &Path,
    choose: impl Fn(&Location) -> Result<Action<'a>>,
    options: &Options,
) -> Result<Report> {
    if resolve(output).starts_with(resolve(&source.name)) {
        return Err(would_touch_source(output, "is the source or lies inside it"));
    }
    base::refuse_to_overwrite_base(output, options.base.as_deref())?;
    let plan = Plan::new(source, choose, options)?;
    plan.check(&source.name, output, options)?;
    let partial = PartialFolder::open(output, options.force)?;
    let mut report = plan.run(&partial, output, options).map_err(|error| partial.explain(error))?;
    partial.commit()?;
    report.warnings.extend(plan.links.iter().map(|(relative, target)| {
        let cause = format!("its link to {} cannot be followed, and is kept as a link", target.display());
        Error::new(ErrorKind::BadArgument, cause).in_file(source.name.join(relative)).to_string()
    }));
    Ok(report)
}

impl<'a> Plan<'a> {
    fn new(
        folder: &Location,
        choose: impl Fn(&Location) -> Result<Action<'a>>,
        options: &Options,
    ) -> Result<Self> {
        let mut plan = Self::default();
        for (relative, node) in Tree::new(folder.clone())?.nodes()? {
            match node {
                Node::Folder => plan.folders.push(relative),
                Node::BrokenLink(target) => plan.links.push((relative, target)),
                Node::File => {
                    let source = folder.join(&relative);
                    let action = choose(&source)?;
                    let (origin, target, len) =
                        (resolve(&source.name), action.rename(&relative), action.measure(&source)?);
                    options.progress.expect(len);
                    options.progress.advance(0)?;
                    plan.jobs.push(Job { source, origin, target, action, len });
                }
            }
        }
        Ok(plan)
    }

    /// Fails if the output would harm the source, the base or itself.
    fn check(&self, source: &Path, output: &Path, options: &Options) -> Result<()> {
        let origins: HashSet<_> = self.jobs.iter().map(|job| &job.origin).collect();
        let (folder, work) = (resolve(source), resolve(&PartialFolder::root_of(output)));
        if origins.iter().any(|origin| origin.starts_with(&work)) {
            return Err(would_touch_source(output, "has a work folder that holds some of the source"));
        }
        self.jobs.iter().try_for_each(|job| check_vacant(&output.join(&job.target), true))?;
        let links = self.links.iter().map(|(relative, _)| (relative, source.join(relative)));
        let mut targets = HashMap::new();
        for (target, from) in self.jobs.iter().map(|job| (&job.target, job.source.name.clone())).chain(links)
        {
            let name = output.join(target);
            base::refuse_to_overwrite_base(&name, options.base.as_deref())?;
            let found = resolve(&name);
            if origins.contains(&found) || found.starts_with(&folder) {
                return Err(would_touch_source(&name, "is part of the source"));
            }
            if let Some(other) = targets.insert(target, from.clone()) {
                let cause = format!("it and {} would have the same output", other.display());
                return Err(Error::new(ErrorKind::BadArgument, cause).in_file(from));
            }
        }
        Ok(())
    }

    /// Makes the files, and only then puts them in the tree under their names.
    fn run(&self, partial: &PartialFolder, output: &Path, options: &Options) -> Result<Report> {
        // A hub cache links to each blob from several snapshots. Their outputs are linked likewise.
        let (mut made, mut files, mut report) = (HashMap::new(), Vec::new(), Report::default());
        for (number, job) in self.jobs.iter().enumerate() {
            let (key, scratch) = ((&job.origin, mem::discriminant(&job.action)), partial.scratch(number));
            if made.get(&key).is_some_and(|twin| fs::hard_link(twin, &scratch).is_ok()) {
                report.files += 1;
                options.progress.advance(job.len as usize)?;
                files.push(scratch);
                continue;
            }
            let (file, done) = job.run(partial, scratch, &output.join(&job.target), options)?;
            report.add(done);
            made.insert(key, file.clone());
            files.push(file);
        }
        let tree = partial.tree();
        let place = |relative: &Path, make: &dyn Fn(&Path) -> io::Result<()>| {
            let path = tree.join(relative);
            fs::create_dir_all(folder_of(&path)).and_then(|()| make(&path)).in_file(output.join(relative))
        };
        self.folders.iter().try_for_each(|relative| place(relative, &|path| fs::create_dir(path)))?;
        self.links.iter().try_for_each(|(relative, target)| place(relative, &|path| link(target, path)))?;
        for (job, file) in self.jobs.iter().zip(files) {
            // Where case does not count, two names may prove to be one.
            place(&job.target, &|path| {
                File::create_new(path).map(drop).and_then(|()| fs::rename(&file, path))
            })?;
        }
        Ok(report)
    }
}

impl Job<'_> {
    /// Makes the file, unless an earlier run has, and returns where it is.
    fn run(
        &self,
        partial: &PartialFolder,
        scratch: PathBuf,
        name: &Path,
        options: &Options,
    ) -> Result<(PathBuf, Report)> {
        let source = self.action.open(&self.source)?;
        let kept = self.recipe(&source, options).and_then(|recipe| partial.finished(&recipe));
        if let Some(kept) = &kept
            && let Some(report) = self.adopt(&source, kept)
        {
            options.progress.advance(self.len as usize)?;
            return Ok((kept.clone(), report));
        }
        let file = File::create_new(&scratch).in_file(name)?;
        let report = self.action.run(&self.source, &source, &file, name, options)?;
        file.sync_all().in_file(name)?;
        // A file with warnings is made again, so that they are heard.
        match kept.filter(|_| report.warnings.is_empty()) {
            Some(kept) => fs::rename(scratch, &kept).map(|()| (kept, report)).in_file(name),
            None => Ok((scratch, report)),
        }
    }

    /// All that decides the output's content, if that is known and the output is worth keeping.
    fn recipe(&self, source: &Store<'_>, options: &Options) -> Option<String> {
        let identify =
            |store: &Store<'_>| Some(format!("{:?} {}", resolve(&store.name), store.fingerprint.stamp()?));
        let how = match self.action {
            _ if self.len < WORTH_KEEPING => return None,
            Action::Pack => {
                let base = options.base.iter().flat_map(|base| base.stores()).map(identify);
                format!(
                    "{:?}",
                    (options.codec, options.best, options.bits, base.collect::<Option<Vec<_>>>()?)
                )
            }
            Action::Unpack(_) => "unpack".into(),
            Action::Copy => "copy".into(),
            Action::Other(_) => return None,
        };
        Some(format!("{} {:?} {} {how}", env!("CARGO_PKG_VERSION"), self.target, identify(source)?))
    }

    /// The report of a file that an earlier run finished, unless there is none or it has been cut since.
    fn adopt(&self, source: &Store<'_>, kept: &Path) -> Option<Report> {
        let kept = Location::new(kept).ok()?;
        let report = match self.action {
            Action::Pack => {
                let archive = Store::open(&kept).ok().filter(|archive| archive.index.is_some())?;
                let bytes_from_base =
                    base::base_refs(&archive, 0..archive.len()).map(|need| need.len() as u64).sum();
                Report { bytes_from_base, ..Report::of(&archive) }
            }
            _ => Report { bytes: Store::open_plain(&kept).ok()?.len(), ..Report::of(source) },
        };
        (report.bytes == source.len()).then_some(Report { files_resumed: 1, ..report })
    }
}

fn link(target: &Path, path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, path);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, path);
}
