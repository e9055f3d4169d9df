//! Who may read and write a file, so that an output is as private as its source.

use std::fs::File;
use std::path::Path;

const OWNER: u32 = 0o700;
const GROUP: u32 = 0o070;
const OTHERS: u32 = 0o007;
const READ: u32 = 0o444;
const WRITE: u32 = 0o222;

/// Unix permissions. Other systems have none here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    /// The nine permission bits.
    pub(crate) mode: u32,
    /// The group that the middle three are for, if it is known.
    group: Option<u32>,
}

impl Access {
    /// That of a restored file. `recorded` is the mode in its manifest, and `stored` the access of the file that it is
    /// made from. A download loses modes, so the record counts, except that it opens the file to nobody whom the stored
    /// file shuts out, and lets everyone write only if the stored file does.
    pub(crate) fn restored(recorded: Option<u32>, stored: Option<Self>) -> Option<Self> {
        let Some(recorded) = recorded else { return stored };
        let stored_mode = stored.map_or(OWNER | READ, |stored| stored.mode);
        let mut mode = recorded & (OWNER | GROUP | OTHERS);
        for class in [GROUP, OTHERS] {
            if stored_mode & class & READ == 0 {
                mode &= !(class & !stored_mode);
            }
        }
        mode &= !(OTHERS & WRITE & !stored_mode);
        Some(Self { mode, group: stored.and_then(|stored| stored.group) })
    }

    /// That of a file which tells of these files' contents: only who may read them all may read it.
    pub(crate) fn to_read_all(files: impl Iterator<Item = Self>) -> Option<Self> {
        let common = files.reduce(|first, other| {
            let shared =
                if first.group == other.group { GROUP } else { (other.mode & first.mode & OTHERS) << 3 };
            Self { mode: first.mode & other.mode & (OWNER | shared | OTHERS), ..first }
        })?;
        Some(Self { mode: common.mode & READ | 0o600, ..common })
    }
}

#[cfg(unix)]
impl Access {
    /// That of a local file or folder, with links followed.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        use std::os::unix::fs::MetadataExt;
        let metadata = path.metadata().ok()?;
        Some(Self { mode: metadata.mode() & (OWNER | GROUP | OTHERS), group: Some(metadata.gid()) })
    }

    /// Gives it to an open file or folder. The owner can always read the file, or change the folder. Some file systems
    /// have no permissions, so a failure is passed over, and the file stays as private as it was made.
    pub(crate) fn apply(self, file: &File) {
        use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
        let Ok(now) = file.metadata() else { return };
        let mut mode = self.mode | if now.is_dir() { OWNER | now.mode() & 0o7000 } else { OWNER & READ };
        // What the source gives only to its group must not go to another group.
        let for_group_only = mode & GROUP & !((mode & OTHERS) << 3);
        let is_other_group = self.group.is_some_and(|group| group != now.gid());
        if for_group_only != 0 && is_other_group && fchown(file, None, self.group).is_err() {
            mode &= !for_group_only;
        }
        let _ = file.set_permissions(PermissionsExt::from_mode(mode));
    }
}

#[cfg(not(unix))]
impl Access {
    pub(crate) fn of(_: &Path) -> Option<Self> {
        None
    }

    pub(crate) fn apply(self, _: &File) {}
}

impl Access {
    pub(crate) fn apply_to_folder(self, folder: &Path) {
        if let Ok(folder) = File::open(folder) {
            self.apply(&folder);
        }
    }

    /// Takes from a folder that existed before whatever this access does not give.
    pub(crate) fn restrict_folder(self, folder: &Path) {
        if let Some(now) = Self::of(folder).filter(|now| now.mode & !self.mode & !OWNER != 0) {
            Self { mode: now.mode & self.mode, ..self }.apply_to_folder(folder);
        }
    }
}
