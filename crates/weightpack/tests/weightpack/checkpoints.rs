//! A generated set of awkward checkpoints, folders and bad downloads.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use twox_hash::XxHash3_64;
use weightpack::{Checkpoint, GpuLoader, Options};
use weightpack_testkit::gpu::{is_real, on_gpu};

use crate::support::*;

const GENERATOR: &str = include_str!("../../../weightpack-testkit/make_checkpoints.py");

/// The set's folder. It is made once for each build folder and version of the generator.
fn set() -> &'static Path {
    static SET: OnceLock<PathBuf> = OnceLock::new();
    SET.get_or_init(|| {
        let parent = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let folder = parent.join(format!("checkpoints-{:x}", XxHash3_64::oneshot(GENERATOR.as_bytes())));
        if !folder.exists() {
            // The tests may run on another machine than built them.
            fs::create_dir_all(parent).unwrap();
            let made = tempfile::tempdir_in(parent).unwrap();
            let status = Command::new("python3").args(["-c", GENERATOR]).arg(made.path()).status();
            assert!(status.expect("the generator needs python3").success());
            // Another test's process may have got there first.
            let _ = fs::rename(made.path(), &folder);
        }
        folder
    })
}

fn valid_files_load(gpu: Option<&GpuLoader>, set: &Path) {
    let files = tree(&set.join("valid"));
    assert!(files.len() > 60);
    for (name, source) in files.iter().map(|(name, bytes)| (name, bytes.as_ref().unwrap())) {
        let expected = oracle(source);
        // The mock would take minutes over them all.
        let is_slow = gpu.is_some() && !is_real();
        if is_slow && expected.len() > 1000 {
            continue;
        }
        let codecs = &CODECS[..if is_slow { 1 } else { CODECS.len() }];
        for bytes in codecs
            .iter()
            .map(|&codec| pack_with(source, &Options::new().codec(codec)))
            .chain([source.clone()])
        {
            assert!(load_all(gpu, &open(bytes)).unwrap() == expected, "{}", name.display());
        }
    }
}

#[test]
fn valid_files_load_on_the_cpu() {
    valid_files_load(None, set());
}

#[test]
fn valid_files_load_on_the_gpu() {
    let set = set();
    on_gpu(|| valid_files_load(Some(&GpuLoader::new(0).unwrap()), set));
}

#[test]
fn the_whole_set_comes_back_as_a_folder() {
    let (set, folder, options) = (set(), tempfile::tempdir().unwrap(), Options::new());
    let (packed, restored) = (folder.path().join("packed"), folder.path().join("restored"));
    let report = weightpack::compress(set, &packed, &options).unwrap();
    assert!(
        report.warnings.iter().all(|warning| warning.contains("/invalid/") || warning.contains("/other/")),
        "{report:?}"
    );
    assert!(
        packed.join("other/weights_without_extension.wpk").is_file()
            && packed.join("folders/sharded/config.json").is_file()
    );
    weightpack::decompress(&packed, &restored, &options).unwrap();
    assert!(tree(&restored) == tree(set));
}

#[test]
fn files_that_do_not_parse_come_back_with_a_warning() {
    let (set, folder) = (set(), tempfile::tempdir().unwrap());
    let (packed, restored, options) =
        (folder.path().join("packed"), folder.path().join("restored"), Options::new().force(true));
    for group in ["invalid", "other"] {
        for path in fs::read_dir(set.join(group))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.is_file())
        {
            let warnings = weightpack::compress(&path, &packed, &options).unwrap().warnings;
            assert_eq!(
                warnings.len(),
                usize::from(
                    !["weights_without_extension", "pytorch_model.bin"]
                        .iter()
                        .any(|name| path.ends_with(name))
                ),
                "{}",
                path.display()
            );
            weightpack::decompress(&packed, &restored, &options).unwrap();
            assert!(fs::read(&restored).unwrap() == fs::read(&path).unwrap(), "{}", path.display());
        }
    }
}

#[test]
fn a_bad_download_is_told_for_what_it_is() {
    let set = set();
    for (name, cause) in [
        ("truncated_in_length", "at least 3 bytes are missing"),
        ("truncated_in_header", "bytes are missing"),
        ("truncated_after_header", "65536 bytes are missing"),
        ("truncated_in_data", "bytes are missing"),
        ("truncated_last_byte", "1 byte is missing"),
        ("git_lfs_pointer", "Git LFS pointer"),
        ("html_error_page", "web page"),
        ("json_error_body", "error message"),
        ("empty", "it is empty"),
        ("pytorch_zip_renamed", "zip file"),
        ("gguf_renamed", "GGUF"),
        ("preallocated_zeros", "zeros"),
        ("trailing_bytes", "1000 bytes are left over"),
        ("metadata_number", "expected a string"),
        ("shared_offsets", "shares bytes"),
        ("unknown_dtype", "F8_E3M4"),
    ] {
        let path = set.join(format!("invalid/{name}.safetensors"));
        assert_says(Checkpoint::open(&path), &[name, cause]);
        assert_says(Checkpoint::from_source(&path, pack(&fs::read(&path).unwrap())), &[name, cause]);
    }
}

#[test]
fn the_index_picks_each_tensors_shard() {
    let (set, folder) = (set(), tempfile::tempdir().unwrap());
    let expected =
        oracle(&fs::read(set.join("folders/sharded_plus_consolidated/consolidated.safetensors")).unwrap());
    let snapshots = set.join("folders/hf_cache/models--example--tiny/snapshots");
    let snapshot = fs::read_dir(snapshots).unwrap().next().unwrap().unwrap().path();
    let folders = ["sharded", "sharded_stale_tensor", "sharded_plus_consolidated"]
        .map(|name| set.join("folders").join(name));
    for plain in folders.into_iter().chain([snapshot]) {
        let packed = folder.path().join(plain.file_name().unwrap());
        weightpack::compress(&plain, &packed, &Options::new()).unwrap();
        weightpack::verify(&packed, &Options::new()).unwrap();
        for path in [plain, packed.join("model.safetensors.index.json"), packed] {
            assert!(
                load_all(None, &Checkpoint::open(&path).unwrap()).unwrap() == expected,
                "{}",
                path.display()
            );
        }
    }
}

#[test]
fn a_missing_shard_is_named_on_opening() {
    let shard = "model-00002-of-00003.safetensors";
    let missing = set().join("invalid/sharded_missing_shard");
    assert_says(Checkpoint::open(&missing), &[shard, "No such file"]);
    assert_says(Checkpoint::open(set().join("invalid/sharded_lfs_pointer")), &[shard, "Git LFS"]);

    // A hub cache whose download stopped has a link to a blob that is not there.
    #[cfg(unix)]
    {
        let snapshot = tempfile::tempdir().unwrap();
        for entry in fs::read_dir(missing).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), snapshot.path().join(entry.file_name())).unwrap();
        }
        std::os::unix::fs::symlink("../../blobs/5a5a", snapshot.path().join(shard)).unwrap();
        assert_says(Checkpoint::open(snapshot.path()), &[shard, "a link to"]);
    }
}
