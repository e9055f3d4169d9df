//! A folder to run the command in.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use weightpack_testkit::samples::{BF16, safetensors, safetensors_header};

pub struct Folder(tempfile::TempDir);

pub fn model() -> Vec<u8> {
    safetensors(&[("w", "BF16", &[300, 1000], &BF16.values(300_000, 1)), (r"odd\u001b[2J", "U8", &[], &[7])])
}

impl Folder {
    /// A new folder that holds `m.safetensors`.
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("m.safetensors", &model());
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: &[u8]) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Writes a file that starts so, and goes on with zeros that take no room on the disk.
    pub fn write_sparse(&self, name: &str, start: &[u8], zeros: u64) {
        self.write(name, start);
        let file = fs::File::options().write(true).open(self.path(name)).unwrap();
        file.set_len(start.len() as u64 + zeros).unwrap();
    }

    pub fn write_zero_model(&self, name: &str, len: u64) {
        self.write_sparse(name, &safetensors_header(&[("w", "U8", &[len], len)]), len);
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> =
            fs::read_dir(&self.0).unwrap().map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// A line of shell in which `weightpack` is the command under test.
    pub fn shell(&self, line: &str) -> Command {
        let program = Path::new(env!("CARGO_BIN_EXE_weightpack")).parent().unwrap();
        let mut command = Command::new("bash");
        command.args(["-eo", "pipefail", "-c", line]).current_dir(&self.0);
        command.env("PATH", format!("{}:{}", program.display(), std::env::var("PATH").unwrap()));
        command
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        succeeds(&mut self.shell(line))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(line)).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, line: &str, status: i32, words: &[&str]) {
        fails(&mut self.shell(line), status, words);
    }
}

#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{command:?}: {status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
pub fn fails(command: &mut Command, expected: i32, words: &[&str]) -> String {
    let Output { status, stderr, .. } = command.output().unwrap();
    let message = String::from_utf8(stderr).unwrap();
    assert_eq!(status.code(), Some(expected), "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
    message
}
