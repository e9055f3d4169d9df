//! Differences from differences, the paths by which they find their bases, and folders as bases.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use weightpack::{Checkpoint, ErrorKind, GpuLoader, Options, Report, Result};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::samples::{BF16, safetensors, stepped};

use crate::support::*;

/// A file of a run after some steps. `seed` tells the run's files apart, and their first tensor never changes.
fn version(seed: u64, steps: u64) -> Vec<u8> {
    let trained = (0..steps).fold(BF16.values(20_000, seed), |old, step| stepped(&old, 2, 100, step));
    safetensors(&[
        ("frozen", "BF16", &[500], &BF16.values(500, seed + 99)),
        ("w", "BF16", &[20_000], &trained),
    ])
}

struct Run(TempDir);

impl Run {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// `0.wpk` is a whole model, and each later one a difference from the one before.
    fn with_chain(links: u64) -> Self {
        let run = Self::new();
        run.pack(0, "run/0.wpk", None).unwrap();
        for step in 1..=links {
            run.pack(step, &format!("run/{step}.wpk"), Some(&format!("run/{}.wpk", step - 1))).unwrap();
        }
        run
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn over(&self, base: Option<&str>) -> Options {
        let options = Options::new().force(true);
        match base {
            Some(base) => options.base(Checkpoint::open_base(self.path(base)).unwrap()),
            None => options,
        }
    }

    fn compress(&self, source: &str, output: &str, base: Option<&str>) -> Result<Report> {
        fs::create_dir_all(self.path(output).parent().unwrap()).unwrap();
        weightpack::compress(self.path(source), self.path(output), &self.over(base))
    }

    fn pack(&self, steps: u64, output: &str, base: Option<&str>) -> Result<Report> {
        self.write("source", &version(1, steps));
        self.compress("source", output, base)
    }

    fn restore(&self, archive: &str, base: Option<&str>) -> Result<Vec<u8>> {
        weightpack::decompress(self.path(archive), self.path("restored"), &self.over(base))?;
        Ok(fs::read(self.path("restored")).unwrap())
    }
}

fn a_chain_loads(gpu: Option<&GpuLoader>) {
    let run = Run::with_chain(3);
    let last = Checkpoint::open(run.path("run/3.wpk")).unwrap();
    assert!(load_all(gpu, &last).unwrap() == oracle(&version(1, 3)));
    let rows = last.tensor("w").unwrap().rows(5..900).unwrap();
    assert!(load_bytes(gpu, &[rows]).unwrap()[0] == oracle(&version(1, 3))["w"].2[10..1800]);
}

#[test]
fn a_chain_loads_on_the_cpu() {
    a_chain_loads(None);
}

#[test]
fn a_chain_loads_on_the_gpu() {
    on_gpu(|| a_chain_loads(Some(&GpuLoader::new(0).unwrap())));
}

#[test]
fn a_chain_is_small_is_listed_and_moves_with_its_folder() {
    let run = Run::with_chain(3);
    assert!(fs::metadata(run.path("run/3.wpk")).unwrap().len() < 1500);
    run.rename("run", "moved");
    assert!(run.restore("moved/3.wpk", None).unwrap() == version(1, 3));
    let chain = weightpack::inspect(run.path("moved/3.wpk")).unwrap().remove(0).chain;
    let expected =
        ["moved/2.wpk", "moved/1.wpk", "moved/0.wpk"].map(|name| run.path(name).canonicalize().unwrap());
    assert!(chain.files == expected && chain.error.is_none(), "{chain:?}");
}

#[cfg(unix)]
#[test]
fn a_link_to_an_archive_finds_its_chain() {
    let run = Run::with_chain(2);
    std::os::unix::fs::symlink("run/2.wpk", run.path("latest.wpk")).unwrap();
    assert!(run.restore("latest.wpk", None).unwrap() == version(1, 2));
}

#[test]
fn a_base_is_found_after_it_is_packed_or_restored() {
    let run = Run::new();
    run.write("a/model.safetensors", &version(1, 0));
    run.pack(1, "b/1.wpk", Some("a/model.safetensors")).unwrap();
    run.compress("a/model.safetensors", "a/model.safetensors.wpk", None).unwrap();
    fs::remove_file(run.path("a/model.safetensors")).unwrap();
    assert!(run.restore("b/1.wpk", None).unwrap() == version(1, 1));

    run.pack(2, "b/2.wpk", Some("b/1.wpk")).unwrap();
    run.write("b/1", &version(1, 1));
    fs::remove_file(run.path("b/1.wpk")).unwrap();
    assert!(run.restore("b/2.wpk", None).unwrap() == version(1, 2));
}

#[test]
fn a_missing_link_is_named_and_a_base_may_stand_in_for_it() {
    let run = Run::with_chain(3);
    run.rename("run/1.wpk", "run/elsewhere.wpk");
    assert_says(run.restore("run/3.wpk", None), &["2.wpk: ", "1.wpk is missing"]);
    let chain = weightpack::inspect(run.path("run/3.wpk")).unwrap().remove(0).chain;
    assert!(chain.files.len() == 1 && chain.error.unwrap().to_string().contains("1.wpk is missing"));
    assert!(run.restore("run/3.wpk", Some("run/elsewhere.wpk")).unwrap() == version(1, 3));
}

#[test]
fn a_wrong_link_is_named_and_a_wrong_base_is_never_passed_over() {
    let run = Run::with_chain(2);
    run.write("other", &version(2, 0));
    for archive in ["run/1.wpk", "run/2.wpk"] {
        assert_says(run.restore(archive, Some("other")), &["the one given is another"]);
    }
    run.rename("other", "run/0.wpk");
    assert_says(run.restore("run/2.wpk", None), &["1.wpk: ", "0.wpk is another"]);
}

#[test]
fn a_loop_is_named() {
    let run = Run::with_chain(2);
    fs::copy(run.path("run/2.wpk"), run.path("run/0.wpk")).unwrap();
    assert_says(run.restore("run/2.wpk", None), &["is a loop", "1.wpk needs", "0.wpk needs"]);
    fs::copy(run.path("run/2.wpk"), run.path("run/1.wpk")).unwrap();
    assert_says(run.restore("run/1.wpk", None), &["is a loop", "1.wpk needs"]);
}

#[test]
fn bytes_have_no_place_and_are_given_their_chain() {
    let run = Run::with_chain(2);
    let bytes = |name| open(fs::read(run.path(name)).unwrap());
    let last = bytes("run/2.wpk");
    assert_says(load_all(None, &last), &["no base was given"]);
    let options = Options::new().base(bytes("run/1.wpk").with_base(bytes("run/0.wpk")));
    assert!(load_with(None, last.tensors(), &options).unwrap()[1] == oracle(&version(1, 2))["w"].2);
}

#[test]
fn a_chain_ends_at_its_limit() {
    let run = Run::new();
    run.pack(0, "0.wpk", None).unwrap();
    // Each copy records `../0.wpk`, so they nest.
    run.pack(0, "a/0.wpk", Some("0.wpk")).unwrap();
    let link = fs::read(run.path("a/0.wpk")).unwrap();
    let name = |depth: usize| format!("{}0.wpk", "a/".repeat(depth));
    (2..=257).for_each(|depth| run.write(&name(depth), &link));
    assert!(run.restore(&name(256), None).unwrap() == version(1, 0));
    assert_eq!(run.restore(&name(257), None).unwrap_err().kind(), ErrorKind::OverLimit);
    assert_eq!(run.pack(0, "2.wpk", Some(&name(256))).unwrap_err().kind(), ErrorKind::OverLimit);
    run.pack(0, "2.wpk", Some(&name(255))).unwrap();
}

#[test]
fn a_link_is_replaced_only_by_a_file_that_serves_as_well() {
    let run = Run::with_chain(2);
    run.pack(3, "later/3.wpk", Some("run/2.wpk")).unwrap();
    assert_says(run.pack(9, "run/0.wpk", Some("run/2.wpk")), &["0.wpk: ", "a link that the base"]);
    assert_says(run.pack(9, "run/0.wpk", None), &["0.wpk: ", "1.wpk is a difference from it"]);
    assert_says(run.pack(9, "run/2.wpk", None), &["2.wpk: ", "3.wpk is a difference from it"]);
    run.pack(1, "run/1.wpk", None).unwrap();
    run.pack(9, "run/0.wpk", None).unwrap();
    assert!(run.restore("later/3.wpk", None).unwrap() == version(1, 3));
    run.pack(9, "later/3.wpk", None).unwrap();
}

#[test]
fn a_difference_is_seen_that_another_program_puts_over_a_known_archive() {
    let (run, elsewhere) = (Run::with_chain(0), Run::with_chain(1));
    run.pack(5, "run/1.wpk", None).unwrap();
    // These look at the neighbour, and find that it needs nothing.
    run.pack(9, "run/0.wpk", None).unwrap();
    run.pack(0, "run/0.wpk", None).unwrap();
    fs::copy(elsewhere.path("run/1.wpk"), run.path("run/1.wpk")).unwrap();
    assert_says(run.pack(9, "run/0.wpk", None), &["0.wpk: ", "1.wpk is a difference from it"]);
    fs::remove_file(run.path("run/1.wpk")).unwrap();
    run.pack(9, "run/0.wpk", None).unwrap();
}

#[cfg(unix)]
#[test]
fn a_difference_is_seen_through_links() {
    let run = Run::with_chain(0);
    run.pack(1, "far/from/the/rest/1.wpk", Some("run/0.wpk")).unwrap();
    std::os::unix::fs::symlink(run.path("far/from/the/rest/1.wpk"), run.path("run/latest.wpk")).unwrap();
    assert_says(run.pack(9, "run/0.wpk", None), &["latest.wpk is a difference from it"]);
    fs::remove_file(run.path("run/latest.wpk")).unwrap();

    run.pack(1, "run/1.wpk", Some("run/0.wpk")).unwrap();
    run.rename("run/0.wpk", "run/moved.wpk");
    std::os::unix::fs::symlink("moved.wpk", run.path("run/0.wpk")).unwrap();
    assert_says(run.pack(9, "run/moved.wpk", None), &["1.wpk is a difference from it"]);
}

/// All have tensors of the same names and shapes.
const FILES: [&str; 4] = [
    "model.safetensors",
    "optimizer.safetensors",
    "unet/model.safetensors",
    "text_encoder/model.safetensors",
];

fn write_checkpoint(run: &Run, folder: &str, files: &[&str], steps: u64) {
    for (seed, name) in files.iter().enumerate() {
        run.write(&format!("{folder}/{name}"), &version(seed as u64, steps));
    }
}

fn assert_restores(run: &Run, packed: &str, source: &str, base: Option<&str>) {
    let out = tempfile::tempdir().unwrap();
    weightpack::decompress(run.path(packed), out.path().join("out"), &run.over(base)).unwrap();
    assert!(tree(&out.path().join("out")) == tree(&run.path(source)));
}

fn assert_all_small(folder: &Path, files: &[&str]) {
    for name in files {
        assert!(fs::metadata(folder.join(format!("{name}.wpk"))).unwrap().len() < 1500, "{name}");
    }
}

#[test]
fn each_file_of_a_folder_uses_its_counterpart() {
    // A pipeline has no model at its top.
    for files in [&FILES[..], &FILES[2..]] {
        let run = Run::new();
        for steps in 0..3 {
            write_checkpoint(&run, &format!("plain-{steps}"), files, steps);
        }
        run.compress("plain-1", "packed-1", Some("plain-0")).unwrap();
        run.compress("plain-2", "packed-2", Some("packed-1")).unwrap();
        assert_all_small(&run.path("packed-2"), files);
        assert_restores(&run, "packed-2", "plain-2", None);
        run.rename("plain-0", "moved");
        assert_restores(&run, "packed-2", "plain-2", Some("moved"));
        assert_restores(&run, "packed-2", "plain-2", Some("plain-1"));

        run.rename(&format!("packed-1/{}.wpk", files[1]), "renamed.wpk");
        assert!(run.restore("renamed.wpk", Some("moved")).unwrap() == version(1, 1));
    }
}

#[test]
fn a_base_inside_the_folder_has_counterparts_too() {
    let run = Run::new();
    write_checkpoint(&run, "run/first", &FILES, 0);
    write_checkpoint(&run, "run/second", &FILES, 1);
    run.compress("run", "packed", Some("run/first")).unwrap();
    assert_all_small(&run.path("packed/second"), &FILES);
    run.rename("run", "moved");
    assert_restores(&run, "packed", "moved", None);
    assert!(run.restore("packed/second/unet/model.safetensors.wpk", None).unwrap() == version(2, 1));
}

#[test]
fn a_file_in_the_base_is_not_its_own_counterpart() {
    let run = Run::new();
    write_checkpoint(&run, "pipeline", &FILES[2..], 0);
    run.compress("pipeline", "packed", Some("pipeline")).unwrap();
    run.rename("pipeline", "moved");
    assert_restores(&run, "packed", "moved", None);
}

#[test]
fn a_folder_that_another_needs_is_not_replaced() {
    let run = Run::new();
    for steps in 0..3 {
        write_checkpoint(&run, &format!("plain-{steps}"), &FILES[2..], steps);
    }
    run.compress("plain-0", "packed-0", None).unwrap();
    run.compress("plain-1", "packed-1", Some("packed-0")).unwrap();
    assert_says(run.compress("plain-2", "packed-0", None), &["packed-1", "is a difference from it"]);
    run.compress("plain-2", "packed-0", Some("packed-1")).unwrap_err();
    run.compress("plain-0", "packed-0", None).unwrap();
    assert_restores(&run, "packed-1", "plain-1", None);
}

#[test]
fn a_folder_does_not_remove_what_its_own_archives_need() {
    let run = Run::new();
    write_checkpoint(&run, "pipeline", &FILES[2..], 0);
    write_checkpoint(&run, "tuned", &FILES[2..], 1);
    let before = tree(&run.path("pipeline"));
    assert_says(run.compress("tuned/unet", "pipeline/unet", Some("pipeline")), &["the output is the base"]);
    assert!(tree(&run.path("pipeline")) == before);

    for (folder, steps) in [("first", 0), ("copy", 0), ("second", 1)] {
        write_checkpoint(&run, folder, &FILES[..1], steps);
    }
    run.compress("second", "packed", Some("first")).unwrap();
    assert_says(
        run.compress("copy", "first", Some("packed")),
        &["model.safetensors: ", "a link that the base"],
    );
    assert_restores(&run, "packed", "second", None);
}

#[test]
fn a_packed_base_is_kept_when_another_model_takes_its_old_name() {
    let run = Run::new();
    run.write("last.safetensors", &version(1, 0));
    run.pack(1, "tuned.wpk", Some("last.safetensors")).unwrap();
    weightpack::compress_in_place(run.path("last.safetensors"), &Options::new()).unwrap();
    run.write("last.safetensors", &version(2, 0));
    let words = ["last.safetensors.wpk: ", "tuned.wpk is a difference from it"];
    assert_says(weightpack::compress_in_place(run.path("last.safetensors"), &run.over(None)), &words);
    assert_says(run.compress("last.safetensors", "last.safetensors.wpk", None), &words);
    assert!(run.restore("tuned.wpk", Some("last.safetensors.wpk")).unwrap() == version(1, 1));

    // While the plain file is the base, its packed twin is free.
    run.write("last.safetensors", &version(1, 0));
    run.pack(9, "last.safetensors.wpk", None).unwrap();
    assert!(run.restore("tuned.wpk", None).unwrap() == version(1, 1));
}

#[test]
fn an_output_that_its_caller_fills_keeps_a_base() {
    let run = Run::with_chain(1);
    let output = weightpack::Output::create(run.path("run/0.wpk"), &run.over(None)).unwrap();
    assert_says(output.commit(), &["1.wpk is a difference from it"]);
    assert!(run.restore("run/1.wpk", None).unwrap() == version(1, 1));
}

#[cfg(unix)]
#[test]
fn links_to_one_file_find_its_base_from_each_depth() {
    let run = Run::new();
    run.write("base/model.safetensors", &version(1, 0));
    run.write("run/a/b/model.safetensors", &version(1, 1));
    std::os::unix::fs::symlink("a/b/model.safetensors", run.path("run/model.safetensors")).unwrap();
    run.compress("run", "packed", Some("base")).unwrap();
    for name in ["packed/model.safetensors.wpk", "packed/a/b/model.safetensors.wpk"] {
        assert!(run.restore(name, None).unwrap() == version(1, 1));
    }
}
