//! Finding a program that has a file open for writing, whose later bytes would be lost with the file.

use std::path::PathBuf;

use crate::Result;

/// Fails if a process that this user can see has the file open for writing, under one of these names.
#[cfg(target_os = "linux")]
pub(super) fn refuse_open_for_writing(names: &[PathBuf]) -> Result<()> {
    use std::fs;
    use std::io::ErrorKind::ResourceBusy;

    use crate::io::tree::resolve;
    use crate::{Error, ErrorKind};

    let resolved: Vec<_> = names.iter().map(|name| resolve(name)).collect();
    // Processes and their files come and go, and those of other users are hidden.
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    for process in entries("/proc".into()) {
        let Some(id) = process.file_name().to_str().and_then(|name| name.parse::<u32>().ok()) else {
            continue;
        };
        for open in entries(process.path().join("fd")) {
            // The link's own mode is that with which the file was opened.
            if let Ok(target) = fs::read_link(open.path())
                && let Some(position) = resolved.iter().position(|name| *name == target)
                && open.metadata().is_ok_and(|link| !link.permissions().readonly())
            {
                let cause = format_args!("process {id} has it open for writing, so it may not be complete");
                return Err(Error::new(ErrorKind::Io(ResourceBusy), cause).in_file(&names[position]));
            }
        }
    }
    Ok(())
}

/// Other systems do not tell.
#[cfg(not(target_os = "linux"))]
pub(super) fn refuse_open_for_writing(_names: &[PathBuf]) -> Result<()> {
    Ok(())
}
