//! Sources that change, writers that meet, and folders that are stopped and resumed.
#![cfg(unix)]

use std::fs::{self, File};
use std::io::{self, Cursor, Write};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use weightpack::{Checkpoint, ErrorKind, GpuLoader, Options, Output, Report, Result, compress, decompress};
use weightpack_testkit::gpu::{on_gpu, on_mock};

use crate::support::*;

/// Writes a file that is dated long ago, so that a later write shows even on a coarse clock.
fn write_old(path: &Path, bytes: &[u8]) -> File {
    let mut file = File::create(path).unwrap();
    file.write_all(bytes).and_then(|()| file.set_modified(SystemTime::UNIX_EPOCH)).unwrap();
    file
}

fn a_file_that_changes_after_opening_never_loads(gpu: Option<&GpuLoader>) {
    let (folder, source) = (tempfile::tempdir().unwrap(), one_tensor(50_000, 1));
    let path = folder.path().join("m");
    for (bytes, cause) in [(source.clone(), "changed while being read"), (pack(&source), "checksum")] {
        let (file, checkpoint) = (write_old(&path, &bytes), Checkpoint::open(&path).unwrap());
        file.write_all_at(&[!bytes[30_000]], 30_000).unwrap();
        assert_says(load_all(gpu, &checkpoint), &["/m: ", cause]);
        file.set_len(30_000).unwrap();
        assert_says(load_all(gpu, &checkpoint), &["/m: ", "shrank"]);

        // A file that takes over the name leaves the open one as it was.
        write_old(&path, &bytes);
        let checkpoint = Checkpoint::open(&path).unwrap();
        Output::create(&path, &Options::new().force(true)).unwrap().commit().unwrap();
        assert!(load_all(gpu, &checkpoint).unwrap() == oracle(&source));
    }
}

#[test]
fn a_file_that_changes_never_loads_on_the_cpu() {
    a_file_that_changes_after_opening_never_loads(None);
}

#[test]
fn a_file_that_changes_never_loads_on_the_gpu() {
    on_gpu(|| a_file_that_changes_after_opening_never_loads(Some(&GpuLoader::new(0).unwrap())));
}

#[test]
fn a_base_that_changes_makes_no_archive() {
    let (folder, source) = (tempfile::tempdir().unwrap(), one_tensor(50_000, 1));
    let file = write_old(&folder.path().join("base"), &source);
    let options = Options::new().base(Checkpoint::open(folder.path().join("base")).unwrap());
    file.write_all_at(&[0; 8], 30_000).unwrap();
    let packed = weightpack::pack("tuned", &source, Cursor::new(Vec::new()), &options);
    assert_says(packed, &["/base: ", "changed while being read"]);
}

#[test]
fn a_full_gpu_leaves_the_earlier_output_and_the_loader_usable() {
    on_mock(&[("MOCK_CUDA_MEMORY", "6000000")], || {
        let folder = tempfile::tempdir().unwrap();
        let (archive, out) = (folder.path().join("m.wpk"), folder.path().join("m"));
        fs::write(&archive, pack(&one_tensor(4_000_000, 1))).and(fs::write(&out, "earlier")).unwrap();
        let (before, options) =
            (tree(folder.path()), Options::new().force(true).device("cuda".parse().unwrap()));
        assert_says(decompress(&archive, &out, &options), &["m.wpk: ", "out of GPU memory"]);
        assert!(tree(folder.path()) == before);
        let (gpu, small) = (GpuLoader::new(0).unwrap(), one_tensor(5000, 1));
        let error = load_all(Some(&gpu), &Checkpoint::open(&archive).unwrap()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(load_all(Some(&gpu), &open(pack(&small))).unwrap() == oracle(&small));
    });
}

#[test]
fn of_two_writers_of_a_file_one_wins_whole() {
    let folder = tempfile::tempdir().unwrap();
    for (name, force, winner) in [("a", false, "first"), ("b", true, "second")] {
        let path = folder.path().join(name);
        let [first, second] = ["first", "second"].map(|text| {
            let output = Output::create(&path, &Options::new().force(force)).unwrap();
            output.file().write_all(text.as_bytes()).map(|()| output).unwrap()
        });
        first.commit().unwrap();
        let expected = (!force).then_some(ErrorKind::Io(io::ErrorKind::AlreadyExists));
        assert_eq!(second.commit().err().map(|error| error.kind()), expected);
        assert_eq!(fs::read_to_string(path).unwrap(), winner);
    }
    assert_eq!(tree(folder.path()).len(), 2);
}

/// A folder of three shards, its packed form, and a copy of that whose last shard is damaged.
struct Shards(tempfile::TempDir);

impl Shards {
    fn new() -> Self {
        let shards = Self(tempfile::tempdir().unwrap());
        fs::create_dir(shards.at("in")).and(fs::write(shards.at("in/config.json"), "{}")).unwrap();
        for seed in 1..=3 {
            fs::write(shards.at(&format!("in/{seed}.safetensors")), one_tensor(600_000, seed)).unwrap();
        }
        compress(shards.at("in"), shards.at("packed"), &Options::new()).unwrap();
        shards
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Damages or mends the last archive.
    fn flip(&self) {
        let mut bytes = fs::read(self.at("packed/3.safetensors.wpk")).unwrap();
        bytes[500_000] ^= 1;
        fs::write(self.at("packed/3.safetensors.wpk"), bytes).unwrap();
    }

    fn restore(&self, force: bool) -> Result<Report> {
        decompress(self.at("packed"), self.at("out"), &Options::new().force(force))
    }

    /// Leaves two finished files in the work folder, and mends the third.
    fn stop_midway(&self, force: bool) {
        self.flip();
        assert_says(
            self.restore(force),
            &["3.safetensors.wpk", "checksum", ".weightpack-partial", "resumes"],
        );
        self.flip();
    }
}

#[test]
fn a_folder_resumes_from_its_finished_files() {
    let shards = Shards::new();
    shards.stop_midway(false);
    assert!(!shards.at("out").exists());
    let work = shards.at("out.weightpack-partial");
    assert_says(Checkpoint::open(&work), &["holds no safetensors"]);
    let kept =
        fs::read_dir(work.join("finished")).unwrap().map(|entry| entry.unwrap().metadata().unwrap().ino());
    let kept = Vec::from_iter(kept);
    let report = shards.restore(false).unwrap();
    assert!(tree(&shards.at("out")) == tree(&shards.at("in")) && !work.exists());
    assert!(kept.len() == 2 && kept.contains(&shards.at("out/1.safetensors").metadata().unwrap().ino()));
    let whole = shards.restore(true).unwrap();
    assert_eq!((report.files_resumed, whole.files_resumed), (2, 0));
    assert_eq!((report.files, report.bytes, report.stored_bytes), (4, whole.bytes, whole.stored_bytes));
}

#[test]
fn a_finished_file_is_made_again_if_it_or_its_source_has_changed() {
    let shards = Shards::new();
    shards.stop_midway(false);
    // The new source has the old one's name and date.
    let (first, second) = (shards.at("packed/1.safetensors.wpk"), shards.at("packed/2.safetensors.wpk"));
    let date = first.metadata().unwrap().modified().unwrap();
    fs::copy(second, shards.at("copy")).and(fs::rename(shards.at("copy"), &first)).unwrap();
    File::options().write(true).open(first).unwrap().set_modified(date).unwrap();
    let options = Options::new().accept(["1.safetensors"]);
    assert_eq!(decompress(shards.at("packed"), shards.at("out"), &options).unwrap().files_resumed, 1);
    fs::remove_file(shards.at("packed/.weightpack-manifest")).unwrap();
    assert!(fs::read(shards.at("out/1.safetensors")).unwrap() == one_tensor(600_000, 2));

    let before = tree(&shards.at("out"));
    shards.stop_midway(true);
    for entry in fs::read_dir(shards.at("out/.weightpack-partial/finished")).unwrap() {
        File::options().write(true).open(entry.unwrap().path()).unwrap().set_len(1000).unwrap();
    }
    assert_eq!(shards.restore(true).unwrap().files_resumed, 0);
    assert!(tree(&shards.at("out")) == before);
}

#[test]
fn a_folder_has_one_writer_and_trusts_no_planted_work() {
    let shards = Shards::new();
    shards.stop_midway(false);
    let (work, other) = (shards.at("out.weightpack-partial"), shards.at("other"));
    let lock = File::create(work.join("lock")).unwrap();
    lock.lock().unwrap();
    assert_says(shards.restore(false), &["/out: ", "another process is writing it"]);
    drop(lock);
    assert_says(compress(&work, shards.at("out"), &Options::new()), &["work folder", "source"]);
    fs::rename(&work, &other).and(symlink(&other, &work)).unwrap();
    let before = tree(&other);
    assert_says(shards.restore(false), &["out.weightpack-partial is a link"]);
    assert!(tree(&other) == before);
}

#[test]
fn a_folder_that_cannot_be_merged_keeps_all_its_earlier_files() {
    let shards = Shards::new();
    fs::create_dir_all(shards.at("packed/z/inner")).and(fs::create_dir(shards.at("out"))).unwrap();
    for name in ["1.safetensors", "config.json", "z"] {
        fs::write(shards.at("out").join(name), "earlier").unwrap();
    }
    let before = tree(&shards.at("out"));
    assert_says(shards.restore(true), &["out/z: ", "a file and a folder"]);
    assert!(tree(&shards.at("out")) == before);
}
