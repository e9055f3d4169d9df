//! What a packed folder would hold if it were restored, for a reader that decodes each file when it is asked for.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::{Job, Plan, digest};
use crate::checkpoint::base;
use crate::checkpoint::folder::changed_while_read;
use crate::checkpoint::folder::manifest::Digest;
use crate::checkpoint::folder::names::original_name;
use crate::checkpoint::lossy::MarkedHeader;
use crate::commands::convert::Conversion;
use crate::formats::store::Store;
use crate::io::access::Access;
use crate::io::location::Location;
use crate::io::tree::resolve;
use crate::{Error, ErrorKind, Options, Result};

pub(in crate::commands) struct Originals {
    /// By relative path, so each folder comes before what is in it. The top folder's path is empty.
    pub(in crate::commands) entries: BTreeMap<PathBuf, Original>,
    pub(in crate::commands) warnings: Vec<String>,
}

pub(in crate::commands) struct Original {
    /// What it is made from.
    pub(in crate::commands) stored: PathBuf,
    pub(in crate::commands) access: Option<Access>,
    pub(in crate::commands) kind: OriginalKind,
}

pub(in crate::commands) enum OriginalKind {
    Folder,
    /// A link that could not be followed, and what it says.
    Link(PathBuf),
    File(Box<OriginalFile>),
}

pub(in crate::commands) struct OriginalFile {
    pub(in crate::commands) len: u64,
    /// They have the base that it needs.
    pub(in crate::commands) options: Options,
    source: Location,
    identity: Identity,
}

/// What shows that a file is still the one that was listed.
#[derive(PartialEq)]
enum Identity {
    Archive(Option<Digest>),
    Copy(Option<String>),
}

impl Originals {
    /// It makes the checks of restoring, short of decoding the archives.
    pub(in crate::commands) fn of_folder(folder: Location, options: &Options) -> Result<Self> {
        let plan = Plan::for_restoring(folder, options)?;
        let mut originals = Self { entries: BTreeMap::new(), warnings: plan.warnings.clone() };
        for (relative, folder) in &plan.folders {
            let stored = plan.root().join(relative);
            originals.add(
                relative.clone(),
                Original { stored, access: folder.access, kind: OriginalKind::Folder },
            )?;
        }
        for (relative, target) in &plan.links {
            let stored = plan.root().join(relative);
            originals.add(
                relative.clone(),
                Original { stored, access: None, kind: OriginalKind::Link(target.clone()) },
            )?;
        }
        for job in &plan.jobs {
            let file = list_file(job, &plan.settings[job.settings])?;
            let original = Original {
                stored: job.source.name.clone(),
                access: job.access,
                kind: OriginalKind::File(file.into()),
            };
            originals.add(job.target(), original)?;
        }
        Ok(originals)
    }

    /// A folder that holds one archive's source.
    pub(in crate::commands) fn of_archive(archive: Location, options: &Options) -> Result<Self> {
        let file = OriginalFile::of_archive(&archive, &Store::open(&archive)?, options)?;
        let stored = archive.name;
        let name = PathBuf::from(original_name(stored.file_name().unwrap_or_default()));
        let folder = Original {
            stored: resolve(&stored).with_file_name(""),
            access: None,
            kind: OriginalKind::Folder,
        };
        let file = Original { access: Access::of(&stored), stored, kind: OriginalKind::File(file.into()) };
        Ok(Self { entries: BTreeMap::from([(PathBuf::new(), folder), (name, file)]), warnings: Vec::new() })
    }

    fn add(&mut self, relative: PathBuf, original: Original) -> Result<()> {
        let stored = original.stored.clone();
        match self.entries.insert(relative, original) {
            None => Ok(()),
            Some(other) => {
                let cause = format!("it and {} stand for the same name", other.stored.display());
                Err(Error::new(ErrorKind::BadArgument, cause).in_file(stored))
            }
        }
    }
}

fn list_file(job: &Job, options: &Options) -> Result<OriginalFile> {
    let file = job.conversion.open(&job.source)?;
    if job.conversion != Conversion::Copy {
        job.check_archive(&file)?;
        return OriginalFile::of_archive(&job.source, &file, options);
    }
    if job.expected.is_some() {
        options.progress.expect(file.len());
        job.check_digest(digest::of_source(&file, options)?)?;
    }
    let identity = Identity::Copy(file.fingerprint.stamp());
    Ok(OriginalFile { len: file.len(), options: options.clone(), source: job.source.clone(), identity })
}

impl OriginalFile {
    fn of_archive(source: &Location, archive: &Store<'_>, options: &Options) -> Result<Self> {
        if archive.index.is_none() {
            let cause = "it is not a weightpack archive, and so cannot be decoded in parts";
            return Err(Error::new(ErrorKind::WrongFormat, cause).in_file(&archive.name));
        }
        base::check(archive, options.base.as_deref(), options.isa)?;
        let len = match MarkedHeader::of(archive)? {
            Some(header) => archive.len() - header.replaced_len + header.bytes.len() as u64,
            None => archive.len(),
        };
        let identity = Identity::Archive(Digest::of_archive(archive));
        Ok(Self { len, options: options.clone(), source: source.clone(), identity })
    }

    /// Opens the stored file, which must hold what it held when it was listed.
    pub(in crate::commands) fn open(&self) -> Result<Store<'static>> {
        let (file, identity);
        if let Identity::Archive(_) = self.identity {
            file = Store::open(&self.source)?;
            identity = Identity::Archive(Digest::of_archive(&file));
        } else {
            file = Store::open_plain(&self.source)?;
            identity = Identity::Copy(file.fingerprint.stamp());
        }
        if identity == self.identity { Ok(file) } else { Err(changed_while_read(&file.name)) }
    }
}
