//! Showing a packed folder as its original files, through FUSE.

mod blocks;
mod file;
mod filesystem;
mod mount_point;

use std::path::Path;
use std::thread::{self, JoinHandle};
use std::{fmt, io};

use filesystem::Mounted;
use fuser::{Config, MountOption, Session, SessionUnmounter};
use mount_point::MountPoint;

use super::folder::originals::Originals;
use super::refuse_folder_options;
use super::swap::POLL;
use crate::error::InFile;
use crate::io::location::Location;
use crate::{Address, Error, ErrorKind, Options, Result};

/// With more threads than this, their buffers would pass the documented memory limit.
const MAX_THREADS: usize = 16;

/// A packed folder that any program of this user can read and map as its original files. Dropping it unmounts it.
///
/// A read that meets a damaged chunk fails with `EIO`, and the cause is logged as a warning.
pub struct Mount {
    unmounter: SessionUnmounter,
    session: Option<JoinHandle<io::Result<()>>>,
    warnings: Vec<String>,
    mount_point: MountPoint,
}

impl Mount {
    /// Mounts a local packed folder, or one archive, on a folder that is empty or does not exist yet. It first makes
    /// the checks of [`decompress`](crate::decompress), short of decoding the archives.
    pub fn new(packed: impl AsRef<Path>, folder: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let (packed, folder) = (packed.as_ref(), folder.as_ref());
        options.refuse_gpu("a mount")?;
        Address::new(packed).local()?;
        Address::new(folder).local()?;
        // Files are opened later, when the process may be in another folder.
        let packed = Location::new(&std::path::absolute(packed).in_file(packed)?)?;
        let mount_point = MountPoint::prepare(folder, &packed.name)?;
        let Originals { entries, warnings } = if packed.is_folder()? {
            Originals::of_folder(packed.clone(), options)?
        } else {
            refuse_folder_options(&packed.name, options)?;
            Originals::of_archive(packed.clone(), options)?
        };

        let threads = options.parallelism(false, 1, u64::MAX).threads.min(MAX_THREADS);
        let mut config = Config::default();
        config.n_threads = Some(threads.max(2));
        config.mount_options = vec![
            MountOption::RO,
            MountOption::FSName(packed.name.to_string_lossy().into_owned()),
            MountOption::Subtype("weightpack".into()),
        ];
        let mut session = Session::new(Mounted::new(entries, threads)?, mount_point.path(), &config)
            .map_err(|error| cannot_mount(&error).in_file(folder))?;
        let unmounter = session.unmount_callable();
        let session = thread::Builder::new().name("weightpack".into()).spawn(|| session.run())?;
        Ok(Self { unmounter, session: Some(session), warnings, mount_point })
    }

    /// What the user should hear of the packed folder, a line each.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Serves until another program unmounts the folder, or `is_to_stop` says so, which is asked every 50 ms.
    pub fn serve_until(mut self, is_to_stop: impl Fn() -> bool) -> Result<()> {
        while !is_to_stop() {
            if let Some(session) = self.session.take_if(|session| session.is_finished()) {
                let outcome = session.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                return outcome.in_file(self.mount_point.path());
            }
            thread::sleep(POLL);
        }
        self.unmounter.unmount().in_file(self.mount_point.path())
    }
}

fn cannot_mount(error: &io::Error) -> Error {
    let advice = if Path::new("/dev/fuse").exists() {
        "mounting needs the right to open /dev/fuse, and fusermount3 from the package fuse3 \
         (`apt install fuse3`, `dnf install fuse3`); a container also needs `--cap-add SYS_ADMIN`"
    } else {
        "there is no /dev/fuse: install the package fuse3 (`apt install fuse3`, `dnf install fuse3`) and run \
         `modprobe fuse`, or start the container with `--device /dev/fuse --cap-add SYS_ADMIN`"
    };
    Error::new(
        ErrorKind::Io(error.kind()),
        format_args!("FUSE cannot mount it: {}", error.to_string().trim()),
    )
    .and(advice)
}

impl Drop for Mount {
    /// The folder is detached at once. The threads end when the last file that is open in it is closed.
    fn drop(&mut self) {
        let _ = self.unmounter.unmount();
    }
}

impl fmt::Debug for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mount({:?})", self.mount_point.path())
    }
}
