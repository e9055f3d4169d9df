//! Output that never harms its source, and folders without an index.
#![cfg(unix)]

use std::fs;
use std::os::unix::fs::symlink;

use weightpack::{Checkpoint, Options, Progress, compress, decompress};
use weightpack_testkit::samples::safetensors;

use crate::support::*;

#[test]
fn the_source_is_never_the_output() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    fs::create_dir_all(at("model/sub")).unwrap();
    fs::create_dir(at("linked")).unwrap();
    fs::write(at("model/a"), pack(&one_tensor(100, 1))).unwrap();
    symlink(at("model/a"), at("soft")).unwrap();
    symlink(at("model/a"), at("linked/a")).unwrap();
    fs::hard_link(at("model/a"), at("hard")).unwrap();
    let (before, force) = (tree(folder.path()), Options::new().force(true));
    for (source, output) in [
        ("model/a", "model/a"),
        ("model/a", "soft"),
        ("soft", "model/a"),
        ("model/a", "hard"),
        ("model", "model"),
        ("model", "model/sub/../new"),
        ("linked", "model"),
    ] {
        assert_says(compress(at(source), at(output), &force), &["source"]);
        assert_says(decompress(at(source), at(output), &force), &["source"]);
    }
    assert!(tree(folder.path()) == before);
}

#[test]
fn existing_output_is_replaced_only_by_force_and_only_when_complete() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    for name in ["in", "out"] {
        fs::create_dir(at(name)).unwrap();
    }
    fs::write(at("in/m.safetensors"), one_tensor(100, 1)).unwrap();
    fs::write(at("out/m.safetensors.wpk"), "earlier").unwrap();
    fs::write(at("out/notes"), "unrelated").unwrap();
    let (before, cancelled) = (tree(folder.path()), Progress::default());
    cancelled.cancel();
    for (source, output) in [("in/m.safetensors", "out/m.safetensors.wpk"), ("in", "out")] {
        assert_says(compress(at(source), at(output), &Options::new()), &[output, "exists already"]);
        assert_says(
            compress(at(source), at(output), &Options::new().force(true).progress(&cancelled)),
            &["cancelled"],
        );
    }
    assert_says(
        compress(at("in/m.safetensors"), at("out"), &Options::new().force(true)),
        &["not a regular file"],
    );
    assert_says(compress(at("in"), at("no/such"), &Options::new()), &["no/such", "cannot write in"]);
    assert!(tree(folder.path()) == before);
    compress(at("in"), at("out"), &Options::new().force(true)).unwrap();
    let after: Vec<_> = tree(&at("out")).into_values().flatten().collect();
    assert!(after[1..] == [pack(&one_tensor(100, 1)), b"unrelated".to_vec()]);
}

#[test]
fn archives_and_loops_in_a_source_folder_come_back_as_they_were() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    fs::create_dir(at("in")).unwrap();
    fs::write(at("in/m.safetensors"), one_tensor(100, 1)).unwrap();
    fs::write(at("in/m.safetensors.wpk"), pack(&one_tensor(100, 2))).unwrap();
    symlink(".", at("in/again")).unwrap();
    assert_eq!(compress(at("in"), at("packed"), &Options::new()).unwrap().warnings.len(), 2);
    assert_says(Checkpoint::open(at("packed")), &["m.safetensors.wpk.wpk", "contents differ"]);
    decompress(at("packed"), at("out"), &Options::new()).unwrap();
    assert!(tree(&at("out")) == tree(&at("in")));
}

#[test]
fn a_folder_without_an_index_must_be_whole_and_unambiguous() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, tensor| {
        fs::write(folder.path().join(name), safetensors(&[(tensor, "U8", &[1], &[7])])).unwrap()
    };
    assert_says(Checkpoint::open(folder.path()), &["holds no safetensors"]);
    write("m-001-of-003.safetensors", "a");
    write("m-002-of-003.safetensors", "b");
    assert_says(Checkpoint::open(folder.path()), &["m-003-of-003.safetensors", "missing"]);
    write("m-003-of-003.safetensors", "c");
    assert_eq!(Checkpoint::open(folder.path()).unwrap().tensors().len(), 3);
    write("other.safetensors", "b");
    assert_says(Checkpoint::open(folder.path()), &["m-002-of-003", "tensor \"b\"", "other.safetensors"]);
}

#[test]
fn an_index_must_be_right_and_stay_in_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.safetensors"), one_tensor(10, 1)).unwrap();
    for (index, cause) in [
        (r#"{"weight_map": {"w": "../a.safetensors"}}"#, "outside its folder"),
        (r#"{"weight_map": {"w": "/a.safetensors"}}"#, "outside its folder"),
        (r#"{"weight_map": {"v": "a.safetensors"}}"#, "no such tensor"),
        (r#"{"weight_map": {"w": 3}}"#, "not a valid shard index"),
        ("", "not a valid shard index"),
    ] {
        fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
        assert_says(Checkpoint::open(folder.path()), &["model.safetensors.index.json", cause]);
    }
}
