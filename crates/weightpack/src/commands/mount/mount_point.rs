//! The folder that is mounted on, which must be left as it was found however the process ends.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{fs, io};

use crate::error::InFile;
use crate::io::tree::resolve;
use crate::{Error, ErrorKind, Result};

/// Waits for its input to close, which it does when this process ends, even by a kill. A folder that cannot be listed
/// then is a mount with no server. FUSE's own `auto_unmount` would need a recent `fusermount3`, which root does not.
const WATCHER: &str = r#"
trap '' HUP INT TERM
read -r _
ls -- "$1" || fusermount3 -uz -- "$1" || fusermount -uz -- "$1" || umount -l -- "$1"
[ "$2" = keep ] || rmdir -- "$1"
"#;

pub(super) struct MountPoint {
    path: PathBuf,
    watcher: Child,
}

impl MountPoint {
    pub(super) fn prepare(folder: &Path, packed: &Path) -> Result<Self> {
        let refuse = |cause| Err(Error::new(ErrorKind::BadArgument, cause).in_file(folder));
        let path = resolve(folder);
        if path.starts_with(resolve(packed)) {
            return refuse("it is what is to be mounted, or lies inside that");
        }
        if fs::read_dir(&path).is_err_and(|error| error.kind() == io::ErrorKind::NotConnected) {
            // An earlier mount was killed together with its watcher.
            drop(Self::watch(path.clone(), false)?);
        }
        match fs::read_dir(&path).map(|mut entries| entries.next()) {
            Ok(None) => Self::watch(path, false),
            Ok(Some(_)) => refuse("it is not empty, and a mount would hide its files"),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                fs::create_dir(&path).in_file(folder)?;
                Self::watch(path, true)
            }
            Err(error) => Err(error).in_file(folder),
        }
    }

    fn watch(path: PathBuf, is_new: bool) -> Result<Self> {
        let watcher = Command::new("/bin/sh")
            .args(["-c", WATCHER, "weightpack"])
            .arg(&path)
            .arg(if is_new { "remove" } else { "keep" })
            .current_dir("/")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .in_file("/bin/sh")?;
        Ok(Self { path, watcher })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for MountPoint {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.watcher.wait();
    }
}
