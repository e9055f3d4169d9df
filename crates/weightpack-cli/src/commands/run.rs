//! `run`: a program whose Python processes all start with `weightpack.enable()`.
//!
//! Python imports a module named `sitecustomize` as it starts, so the program gets ours on its `PYTHONPATH`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use weightpack::{Error, ErrorKind, Result};

use crate::console::complain;

const STARTUP: &str = include_str!("sitecustomize.py");

/// Returns the program's exit status or, as a shell does, 127 if there is no such program and 126 if it cannot run.
pub fn run(words: &[OsString]) -> Result<u8> {
    let folder = startup_folder()?;
    write_startup(&folder).map_err(|error| Error::from(error).in_file(&folder))?;
    let mut search = vec![folder.clone()];
    // An empty entry would stand for the current folder.
    if let Some(inherited) = env::var_os("PYTHONPATH").filter(|path| !path.is_empty()) {
        search.extend(env::split_paths(&inherited));
    }
    let search = env::join_paths(search)
        .map_err(|error| Error::new(ErrorKind::BadArgument, error).in_file(&folder))?;

    let (program, arguments) = words.split_first().expect("the grammar requires a program");
    hand_over(Command::new(program).args(arguments).env("PYTHONPATH", search)).or_else(|error| {
        let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        complain(&Error::from(error).in_file(Path::new(program)));
        Ok(status)
    })
}

/// It is in the user's cache, and not temporary, since the program's children may start long after it has ended.
fn startup_folder() -> Result<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let variable = if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" };
    let Some(caches) = absolute(variable).or_else(|| Some(absolute("HOME")?.join(".cache"))) else {
        return Err(Error::new(ErrorKind::BadArgument, format!("a cache folder is needed; set {variable}")));
    };
    Ok(caches.join("weightpack").join(concat!("run-", env!("CARGO_PKG_VERSION"))))
}

fn write_startup(folder: &Path) -> io::Result<()> {
    let path = folder.join("sitecustomize.py");
    if fs::read(&path).is_ok_and(|found| found == STARTUP.as_bytes()) {
        return Ok(());
    }
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(STARTUP.as_bytes())?;
    file.persist(path)?;
    Ok(())
}

/// The program takes this process's place, and so gets its signals.
#[cfg(unix)]
fn hand_over(command: &mut Command) -> io::Result<u8> {
    Err(std::os::unix::process::CommandExt::exec(command))
}

#[cfg(not(unix))]
fn hand_over(command: &mut Command) -> io::Result<u8> {
    let code = command.status()?.code();
    Ok(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1))
}
