//! What `verify`, `decompress` and a load make of a packed folder that has been changed.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use weightpack::{Checkpoint, Folder, Hint, Options, compress, decompress, verify};

use super::{INDEX, MANIFEST, Scratch, shard};
use crate::support::*;

/// `in` has a sharded model, other files, a subfolder, an empty one and a dead link. `packed` is its packed form.
fn packed() -> Scratch {
    let scratch = Scratch::new();
    scratch.sharded("in", &["a", "b"], 1);
    scratch.write("in/config.json", "{}");
    scratch.write("in/empty", "");
    scratch.weights("in/vae/diffusion_pytorch_model.safetensors", "v", 1);
    scratch.link("in/latest", "checkpoint-5");
    fs::create_dir(scratch.at("in/logs")).unwrap();
    scratch.compress("in", "packed").unwrap();
    scratch
}

#[track_caller]
fn assert_refused(scratch: &Scratch, words: &[&str]) {
    assert_says(scratch.verify("packed"), words);
    assert_says(scratch.decompress("packed", "out"), words);
    assert!(!scratch.at("out").exists());
}

#[test]
fn any_file_that_is_missing_or_changed_fails_both_checks() {
    let scratch = packed();
    let mut files = tree(&scratch.at("packed"));
    files.retain(|name, bytes| bytes.is_some() && name != MANIFEST);
    assert_eq!(files.len(), 9);
    for name in files.keys().map(|name| name.to_str().unwrap()) {
        let path = format!("packed/{name}");
        fs::rename(scratch.at(&path), scratch.at("aside")).unwrap();
        assert_refused(&scratch, &[name, "missing"]);
        let mut bytes = fs::read(scratch.at("aside")).unwrap_or_default();
        match bytes.last_mut() {
            Some(last) => *last ^= 1,
            None => bytes.push(0),
        }
        scratch.write(&path, bytes);
        assert_refused(&scratch, &[name]);
        fs::rename(scratch.at("aside"), scratch.at(&path)).unwrap();
    }
    assert_eq!(scratch.verify("packed").unwrap().warnings, [""; 0]);
    scratch.decompress("packed", "out").unwrap();
    assert!(tree(&scratch.at("out")) == tree(&scratch.at("in")));
}

#[test]
fn every_byte_of_a_manifest_is_checked() {
    let scratch = packed();
    let path = format!("packed/vae/{MANIFEST}");
    let good = scratch.read(&path);
    for at in 0..good.len() {
        scratch.write(&path, [&good[..at], &[good[at] ^ 2], &good[at + 1..]].concat());
        assert_says(scratch.verify("packed/vae"), &[MANIFEST]);
        scratch.write(&path, &good[..at]);
        assert_says(scratch.load("packed/vae"), &[MANIFEST]);
    }
    decompress(scratch.at("packed"), scratch.at("out"), &Options::new().accept([format!("vae/{MANIFEST}")]))
        .unwrap();
    assert!(tree(&scratch.at("out")) == tree(&scratch.at("in")));
}

#[test]
fn a_manifest_names_nothing_outside_its_folder() {
    let scratch = packed();
    for (fields, name) in [
        (r#""entries":[{"name":"../x","kind":"link","target":"y"}]"#, "../x"),
        (r#""entries":[],"base":["/x.wpk"]"#, "/x.wpk"),
    ] {
        let json = format!("{{{fields}}}");
        let hash = twox_hash::XxHash3_128::oneshot(json.as_bytes());
        scratch.write(&format!("packed/{MANIFEST}"), format!("weightpack-manifest 1 {hash:032x} {json}"));
        assert_refused(&scratch, &["outside its folder", name]);
    }
}

#[test]
fn sound_archives_of_another_model_are_refused() {
    let scratch = packed();
    scratch.sharded("other", &["a", "b"], 2);
    scratch.weights("other/vae/diffusion_pytorch_model.safetensors", "v", 2);
    scratch.compress("other", "other.wpk").unwrap();

    let name = format!("{}.wpk", shard(2, 2));
    let good = scratch.read(&format!("packed/{name}"));
    scratch.write(&format!("packed/{name}"), scratch.read(&format!("other.wpk/{name}")));
    assert_refused(&scratch, &[&name, "has changed"]);
    assert_says(scratch.load("packed"), &[&name, "has changed"]);
    scratch.write(&format!("packed/{name}"), good);

    scratch.weights("single", "ab", 2);
    scratch.compress("single", "packed/model.safetensors.wpk").unwrap();
    assert_refused(&scratch, &["model.safetensors.wpk", "in place of"]);
    assert_says(scratch.load("packed"), &["model.safetensors.wpk", "in place of"]);
    fs::rename(scratch.at("packed/model.safetensors.wpk"), scratch.at("packed/vae/model.safetensors.wpk"))
        .unwrap();
    assert_says(scratch.load("packed/vae"), &["model.safetensors", "would change its model"]);
    scratch.remove("packed/vae/model.safetensors.wpk");

    scratch.compress("other/vae", "packed/vae").unwrap();
    assert_refused(&scratch, &["packed/vae", "has changed"]);
}

#[test]
fn an_edited_config_loads_and_is_restored_when_accepted() {
    let scratch = packed();
    scratch.write("packed/config.json", r#"{"edited": true}"#);
    scratch.write("packed/README.md", "added");
    assert_eq!(scratch.load("packed").unwrap(), "a1 b1");
    assert_eq!(
        Folder::open(scratch.at("packed")).unwrap().read("config.json").unwrap(),
        br#"{"edited": true}"#
    );
    assert_eq!(scratch.verify("packed").unwrap_err().hint(), Some(&Hint::Accept("config.json".into())));

    let options = Options::new().accept(["config.json"]);
    let warnings = decompress(scratch.at("packed"), scratch.at("out"), &options).unwrap().warnings;
    assert!(warnings.len() == 1 && warnings[0].contains("README.md: it was added"), "{warnings:?}");
    assert_eq!(scratch.read("out/config.json"), br#"{"edited": true}"#);
    verify(scratch.at("packed"), &options).unwrap();
    scratch.remove(&format!("packed/{}.wpk", shard(1, 2)));
    assert_says(verify(scratch.at("packed"), &options), &["00001", "missing"]);
}

#[test]
fn a_folder_with_no_manifest_must_have_all_its_shards() {
    for index in [None, Some(INDEX), Some("pytorch_model.bin.index.json")] {
        let scratch = Scratch::new();
        scratch.sharded("in", &["a", "b", "c"], 1);
        match index {
            Some(index) => fs::rename(scratch.at("in").join(INDEX), scratch.at("in").join(index)).unwrap(),
            None => scratch.remove(&format!("in/{INDEX}")),
        }
        // Downloads often have the index of a variant whose weights were left out.
        scratch
            .index("in/model.safetensors.index.fp16.json", &[("a", "model.fp16-00001-of-00001.safetensors")]);
        assert_eq!(scratch.compress("in", "packed").unwrap().warnings, [""; 0]);
        scratch.remove(&format!("packed/{MANIFEST}"));
        assert!(scratch.verify("packed").unwrap().warnings[0].contains("no manifest"));
        scratch.decompress("packed", "whole").unwrap();
        assert!(tree(&scratch.at("whole")) == tree(&scratch.at("in")));

        scratch.remove(&format!("packed/{}.wpk", shard(3, 3)));
        assert_refused(&scratch, &[&shard(3, 3), "missing"]);
        decompress(scratch.at("packed"), scratch.at("out"), &Options::new().accept([shard(3, 3)])).unwrap();
        assert!(scratch.compress("out", "again").unwrap().warnings[0].contains("the shard is missing"));
    }
}

#[test]
fn a_packed_folder_and_odd_names_are_packed_and_come_back() {
    let scratch = packed();
    fs::write(scratch.at("packed").join(OsStr::from_bytes(b"caf\xe9 \n\"")), "not UTF-8").unwrap();
    scratch.compress("packed", "twice").unwrap();
    scratch.verify("twice").unwrap();
    scratch.decompress("twice", "once").unwrap();
    assert!(tree(&scratch.at("once")) == tree(&scratch.at("packed")));
}

#[test]
fn a_source_with_a_manifest_can_be_made_hct() {
    let scratch = packed();
    compress(scratch.at("packed"), scratch.at("hct"), &Options::new().hct(0.5)).unwrap();
    scratch.decompress("hct", "back").unwrap();
    assert!(tree(&scratch.at("back")) == tree(&scratch.at("packed")));
}

#[test]
fn work_files_are_never_content() {
    let scratch = Scratch::new();
    scratch.weights("in/model.safetensors", "a", 1);
    let clean = tree(&scratch.at("in"));
    let litter = |folder: &str| {
        for name in
            [".weightpack-partial/earlier/x.wpk", "x.weightpack-partial/finished/1", ".weightpack-a1.partial"]
        {
            scratch.weights(&format!("{folder}/{name}"), "a", 2);
        }
    };
    litter("in");
    assert_eq!(scratch.compress("in", "packed").unwrap().files, 1);
    litter("packed");
    assert_eq!(weightpack::inspect(scratch.at("packed")).unwrap().len(), 1);
    assert_eq!(scratch.verify("packed").unwrap().files, 1);
    scratch.decompress("packed", "out").unwrap();
    assert!(tree(&scratch.at("out")) == clean);
}

#[test]
fn a_base_inside_the_source_restores_by_itself() {
    let first = one_tensor(50_000, 1);
    let mut second = first.clone();
    *second.last_mut().unwrap() ^= 1;
    for (name, bytes, base) in [
        ("model.safetensors", first.clone(), "run/first"),
        ("model.safetensors", first.clone(), "run/first/model.safetensors"),
        ("model.safetensors", first.clone(), "link"),
        ("model.safetensors.wpk", pack(&first), "run/first"),
        ("best.tar", pack(&first), "run/first/best.tar"),
    ] {
        let scratch = Scratch::new();
        scratch.write(&format!("run/first/{name}"), bytes);
        scratch.write("run/second/model.safetensors", &second);
        scratch.link("link", "run/first");
        let options = Options::new().base(Checkpoint::open(scratch.at(base)).unwrap());
        let report = compress(scratch.at("run"), scratch.at("packed"), &options).unwrap();
        assert_eq!(report.bytes_from_base, 100_000);

        let alone =
            compress(scratch.at(&format!("run/first/{name}")), scratch.at("alone"), &options).unwrap();
        assert_eq!(alone.bytes_from_base, 0);
        let before = tree(&scratch.at("run"));
        fs::remove_dir_all(scratch.at("run")).unwrap();
        scratch.verify("packed").unwrap();
        scratch.decompress("packed", "run").unwrap();
        assert!(tree(&scratch.at("run")) == before);
    }
}

#[test]
fn a_forced_write_takes_no_base_from_a_difference_that_stays() {
    let scratch = Scratch::new();
    for name in ["first", "second"] {
        scratch.write(&format!("run/{name}/model.safetensors"), one_tensor(50_000, 1));
    }
    let against_first = || {
        let base = Checkpoint::open(scratch.at("run/first")).unwrap();
        compress(scratch.at("run"), scratch.at("packed"), &Options::new().base(base).force(true))
    };
    against_first().unwrap();
    fs::remove_dir_all(scratch.at("run/second")).unwrap();
    against_first().unwrap();
    assert_says(scratch.compress("run", "packed"), &["second/model.safetensors.wpk", "difference"]);
    scratch.write("run/first/model.safetensors", one_tensor(50_000, 2));
    assert_says(against_first(), &["second/model.safetensors.wpk", "difference"]);
    scratch.decompress("packed", "out").unwrap();
    assert!(scratch.read("out/second/model.safetensors") == one_tensor(50_000, 1));
}

#[cfg(feature = "remote")]
#[test]
fn a_web_folder_is_found_and_checked_by_its_manifest() {
    use weightpack_testkit::web::{Reply, Server};

    let scratch = packed();
    let root = scratch.at("packed");
    let server = Server::start(move |request| match fs::read(root.join(&request.path[1..])) {
        Ok(file) => request.serve(&file),
        Err(_) => Reply::status(404),
    });
    let names = |folder: &str| {
        let checkpoint = Checkpoint::open(server.address(folder))?;
        Ok(checkpoint.tensors().iter().map(|tensor| tensor.name()).collect::<String>())
    };
    assert_eq!([names("/").unwrap(), names("/vae/").unwrap()], ["ab", "v"]);
    scratch.weights("other", "b", 2);
    scratch.compress("other", &format!("packed/{}.wpk", shard(2, 2))).unwrap();
    assert_says(names("/"), &[&shard(2, 2), "has changed"]);
}

#[test]
fn a_clone_without_git_lfs_is_told_so() {
    let scratch = packed();
    scratch.write(&format!("packed/{}.wpk", shard(1, 2)), "version https://git-lfs.github.com/spec/v1\n");
    assert_refused(&scratch, &["git lfs pull"]);
    assert_says(scratch.load("packed"), &["git lfs pull"]);
    assert_says(weightpack::decompress_in_place(scratch.at("packed"), &Options::new()), &["git lfs pull"]);
}

#[test]
fn a_folder_that_has_been_on_a_mac_restores() {
    const ATTRIBUTES: &[u8] = b"\0\x05\x16\x07\0\x02\0\0Mac OS X        ";
    for has_manifest in [true, false] {
        let scratch = Scratch::new();
        scratch.weights("in/model.safetensors", "a", 1);
        scratch.compress("in", "packed").unwrap();
        if !has_manifest {
            scratch.remove(&format!("packed/{MANIFEST}"));
        }
        scratch.write("packed/._model.safetensors.wpk", ATTRIBUTES);
        assert_eq!(scratch.load("packed").unwrap(), "a1");
        scratch.verify("packed").unwrap();
        scratch.decompress("packed", "out").unwrap();
        weightpack::decompress_in_place(scratch.at("packed"), &Options::new()).unwrap();
        for folder in ["out", "packed"] {
            assert_eq!(
                scratch.read(&format!("{folder}/model.safetensors")),
                scratch.read("in/model.safetensors")
            );
            assert_eq!(scratch.read(&format!("{folder}/._model.safetensors.wpk")), ATTRIBUTES);
        }
    }
}
