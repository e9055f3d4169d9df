//! Stopping a job that works in place at each of its steps, by having `strace` tamper with one system call.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use weightpack_testkit::skip;

use crate::support::Folder;

/// What is under a name: enough to tell that a job has been undone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    Folder,
    Link(PathBuf),
    File { hash: u64, mode: u32, hard_links: u64 },
}

pub type State = BTreeMap<PathBuf, Node>;

/// All that is in a folder, but for the Hub's lock files, which are empty and which its client leaves too.
pub fn state(root: &Path) -> State {
    let mut state = State::new();
    for entry in walkdir::WalkDir::new(root).into_iter().filter_entry(|entry| entry.file_name() != ".locks") {
        let path = entry.unwrap().into_path();
        let metadata = path.symlink_metadata().unwrap();
        let node = if metadata.is_dir() {
            Node::Folder
        } else if metadata.is_symlink() {
            Node::Link(path.read_link().unwrap())
        } else {
            let mut content = fs::read(&path).unwrap();
            if path.extension().is_some_and(|extension| extension == "refs") {
                // The order of a payload's references means nothing.
                content.sort();
            }
            let hash = twox_hash::XxHash3_64::oneshot(&content);
            Node::File { hash, mode: metadata.mode(), hard_links: metadata.nlink() }
        };
        if path.extension().is_none_or(|extension| extension != "lock") {
            state.insert(path.strip_prefix(root).unwrap().to_owned(), node);
        }
    }
    state
}

#[track_caller]
pub fn assert_same_state(found: &State, wanted: &State, when: &str) {
    let differences: Vec<_> =
        found.keys().chain(wanted.keys()).filter(|&name| found.get(name) != wanted.get(name)).collect();
    assert!(differences.is_empty(), "{when}: {differences:?} differ");
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Kill,
    FullDisk,
}

/// A job on the folder `work`, and the one that undoes it.
pub struct Trial<'a> {
    pub folder: &'a Folder,
    pub job: &'a str,
    pub reverse: &'a str,
    /// Names in `work` that must stay whole in one form, and what they hold.
    pub weights: &'a [(String, Vec<u8>)],
    /// Makes further checks of a folder in which the job was stopped.
    pub check: &'a dyn Fn(&Path),
}

impl Trial<'_> {
    /// Meets the fault at each step in turn. The job must then finish, and after a kill its reverse must too.
    pub fn run(&self, fault: Fault) {
        let Self { folder, job, reverse, .. } = self;
        if !folder.shell("strace -o /dev/null true").output().unwrap().status.success() {
            return skip("strace is missing, or may not trace");
        }
        let (calls, tampering) = match fault {
            Fault::Kill => ("/^(rename|link|symlink|unlink|write|pwrite)", "signal=KILL"),
            Fault::FullDisk => ("/^(rename|link|symlink|mkdir|fsync|write|pwrite)", "error=ENOSPC"),
        };
        let work = folder.path("work");
        let before = state(&work);
        folder.ok(&format!(
            "cp -a work start; strace -qq -o calls -e 'trace={calls}' weightpack {job} -q --threads 1"
        ));
        let after = state(&work);
        assert_ne!(before, after);

        let mut counts = BTreeMap::<String, usize>::new();
        let calls = String::from_utf8_lossy(&folder.read("calls")).into_owned();
        assert!(calls.lines().count() > 10, "{calls}");
        for line in calls.lines() {
            let call = line.split_once('(').unwrap().0;
            let count = counts.entry(call.to_owned()).or_default();
            *count += 1;
            // Making and clearing a work folder takes many calls, and most of those leave the same state.
            let is_routine =
                line.contains("weightpack-partial") && !line.contains("scratch/0") && !line.contains("/lock");
            if is_routine || call == "unlinkat" && !line.contains("AT_FDCWD") {
                continue;
            }
            let tamper =
                format!("strace -o /dev/null -e trace={call} -e inject={call}:{tampering}:when={count}");
            let stop =
                format!("rm -rf work; cp -a start work; exec {tamper} weightpack {job} -q --threads 1");
            let stopped = folder.shell(&stop).output().unwrap();
            let message = String::from_utf8_lossy(&stopped.stderr);
            match fault {
                Fault::Kill => assert_eq!(stopped.status.signal(), Some(9), "{line}: {message}"),
                Fault::FullDisk => {
                    let names_cause =
                        message.contains("No space left") || message.contains("no storage space");
                    assert!(
                        stopped.status.success() || stopped.status.code() == Some(1) && names_cause,
                        "{line}: {message}"
                    );
                }
            }
            self.check_all_whole(&work, line);
            if fault == Fault::Kill && !call.contains("write") {
                folder.ok(&format!("cp -a work stopped; weightpack {reverse} -q"));
                assert_same_state(&state(&work), &before, &format!("undoing from {line}"));
                folder.ok("rm -rf work; mv stopped work");
            }
            folder.ok(&format!("weightpack {job} -q"));
            assert_same_state(&state(&work), &after, &format!("going on from {line}"));
        }
        folder.ok("rm -rf start");
    }

    fn check_all_whole(&self, work: &Path, step: &str) {
        for (name, content) in self.weights {
            let forms = [work.join(name), work.join(format!("{name}.wpk"))];
            assert!(forms.iter().any(|form| form.exists()), "{name} is lost at {step}");
            for form in forms.iter().filter(|form| form.symlink_metadata().is_ok()) {
                let file = weightpack::Tensor::whole_file(form).unwrap();
                let (found, _) = weightpack::load([&file], &weightpack::Options::new()).unwrap();
                assert!(*found[0] == **content, "{form:?} is not whole at {step}");
            }
        }
        (self.check)(work);
    }
}
