//! What weightpack's tests share: a reference decoder, sample data and a mock CUDA driver.

pub mod gpu;
pub mod matrices;
pub mod modules;
pub mod reference;
pub mod samples;
pub mod web;

use std::io::Write;
use std::path::{Path, PathBuf};

/// Says that the running test was skipped, past the harness's capture of output.
pub fn skip(reason: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {reason}");
}

/// A file of the test material kept beside the repository. Without it the test is skipped, or fails in CI.
pub fn shared(path: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared").join(path);
    if !path.exists() {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "{} is missing", path.display());
        skip(&format!("{} is missing", path.display()));
    }
    path.canonicalize().ok()
}
