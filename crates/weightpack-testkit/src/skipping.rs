//! Tests that cannot run here. `scripts/report-skips.sh` reports them as skipped.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

/// Skips the running test for want of something that can be installed or set up. With `CI=true` the test fails.
#[track_caller]
pub fn skip(reason: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "this test may not be skipped in CI: {reason}");
    record(reason);
}

/// Skips the running test because the machine is of the wrong kind: its GPU, processor or disk. CI allows that.
pub fn skip_for_hardware(reason: &str) {
    record(reason);
}

fn record(reason: &str) {
    let line = format!("{}: {reason}\n", std::thread::current().name().expect("tests run on named threads"));
    // Each is one write, so that lines from several tests do not mix.
    let written = match std::env::var_os("WEIGHTPACK_TEST_SKIPS") {
        Some(log) => File::options().append(true).open(log).unwrap().write_all(line.as_bytes()),
        // The harness would capture `eprint!`.
        None => std::io::stderr().write_all(format!("skipped {line}").as_bytes()),
    };
    written.unwrap();
}

/// A file or folder of other projects' test material, which may not be kept in the repository.
///
/// It is in `../shared`, or where `WEIGHTPACK_TEST_SHARED` says. If it is missing the test is skipped, which in CI
/// is a failure unless that variable is empty, to say that the machine has no such material.
#[track_caller]
pub fn shared(path: &str) -> Option<PathBuf> {
    let folder = match std::env::var_os("WEIGHTPACK_TEST_SHARED") {
        Some(folder) if folder.is_empty() => {
            record("WEIGHTPACK_TEST_SHARED says that there is no outside test material");
            return None;
        }
        Some(folder) => PathBuf::from(folder),
        None => Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared"),
    };
    let found = folder.join(path).canonicalize().ok();
    if found.is_none() {
        skip(&format!("{} is missing", folder.join(path).display()));
    }
    found
}
