//! Modes, and links that lead out of a folder or nowhere.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use weightpack::{Hint, Options, compress, decompress};

use super::{MANIFEST, Scratch};
use crate::support::*;

impl Scratch {
    fn mode(&self, name: &str) -> u32 {
        self.at(name).metadata().unwrap().permissions().mode() & 0o777
    }

    fn set_mode(&self, name: &str, mode: u32) {
        fs::set_permissions(self.at(name), PermissionsExt::from_mode(mode)).unwrap();
    }
}

#[test]
fn a_file_and_its_restored_form_get_the_sources_mode() {
    let scratch = Scratch::new();
    scratch.weights("in", "a", 1);
    for mode in [0o644, 0o600, 0o664, 0o400] {
        scratch.set_mode("in", mode);
        scratch.compress("in", "packed").unwrap();
        scratch.decompress("packed", "out").unwrap();
        assert_eq!([scratch.mode("packed"), scratch.mode("out")], [mode; 2]);
    }
}

#[test]
fn a_folder_keeps_its_modes_even_through_a_download() {
    let scratch = Scratch::new();
    let modes = [(".env", 0o600), ("run.sh", 0o755), ("sub/m.bin", 0o640), ("sub", 0o750), ("", 0o700)];
    for (name, _) in &modes[..3] {
        scratch.write(&format!("in/{name}"), "text");
    }
    modes.iter().for_each(|(name, mode)| scratch.set_mode(&format!("in/{name}"), *mode));
    fs::create_dir(scratch.at("packed")).unwrap();
    scratch.compress("in", "packed").unwrap();
    assert_eq!(scratch.mode(&format!("packed/{MANIFEST}")), 0o600);
    for (name, mode) in modes {
        let stored = format!("packed/{}", name.replace(".bin", ".bin.wpk"));
        assert_eq!(scratch.mode(&stored), mode, "{name}");
        scratch.set_mode(&stored, if scratch.at(&stored).is_dir() { 0o755 } else { 0o644 });
    }
    scratch.decompress("packed", "out").unwrap();
    modes.iter().for_each(|(name, mode)| assert_eq!(scratch.mode(&format!("out/{name}")), *mode, "{name}"));

    scratch.set_mode("packed/run.sh", 0o600);
    scratch.decompress("packed", "out").unwrap();
    assert_eq!(scratch.mode("out/run.sh"), 0o700);
}

#[test]
fn a_link_out_of_the_folder_is_followed_only_to_weights_or_on_request() {
    for (link, target) in
        [("notes.txt", "../home/key"), ("model.safetensors", "../home/key"), ("sub", "../home")]
    {
        let scratch = Scratch::new();
        scratch.write("home/key", "secret");
        scratch.link(&format!("in/{link}"), target);
        for result in [scratch.compress("in", "out"), scratch.decompress("in", "out")] {
            assert_eq!(result.as_ref().unwrap_err().hint(), Some(&Hint::FollowLinks));
            assert_says(result, &[link, "home/key", "outside the folder"]);
        }
        compress(scratch.at("in"), scratch.at("packed"), &Options::new().follow_links(true)).unwrap();
        scratch.decompress("packed", "out").unwrap();
        assert!(tree(&scratch.at("out")).into_values().flatten().eq([b"secret"]));
    }

    let scratch = Scratch::new();
    let snapshot = "models--a--b/snapshots/1";
    scratch.write("models--a--b/blobs/0", "{}");
    scratch.write("blobs/.huggingface-shared-blobs", "1");
    scratch.write("blobs/ab/abcd", "shared");
    scratch.link("models--a--b/blobs/1", "../../blobs/ab/abcd");
    scratch.link(&format!("{snapshot}/tokenizer.json"), "../../blobs/1");
    scratch.weights("store/1", "a", 1);
    scratch.link(&format!("{snapshot}/config.json"), "../../blobs/0");
    scratch.link(&format!("{snapshot}/model.safetensors"), "../../../store/1");
    scratch.compress(snapshot, "packed").unwrap();
    assert_eq!(scratch.read("packed/config.json"), b"{}");
    assert_eq!(scratch.load("packed").unwrap(), "a1");
}

#[test]
fn a_dead_link_to_weights_fails_the_job() {
    for (link, target) in [("model.safetensors", "gone"), ("best", "gone/model.pt"), ("unet", "gone")] {
        let scratch = Scratch::new();
        scratch.write("in/model_index.json", r#"{"unet": ["diffusers", "UNet2DModel"]}"#);
        scratch.link(&format!("in/{link}"), target);
        assert_says(scratch.compress("in", "out"), &[link, "weights are missing"]);
        assert_says(scratch.decompress("in", "out"), &[link, "weights are missing"]);
        compress(scratch.at("in"), scratch.at("packed"), &Options::new().accept([link])).unwrap();
        decompress(scratch.at("packed"), scratch.at("out"), &Options::new()).unwrap();
        assert!(tree(&scratch.at("out")) == tree(&scratch.at("in")));
    }
}

#[test]
fn a_dead_link_replaces_no_file_and_is_not_followed_later() {
    let scratch = Scratch::new();
    scratch.link("a/in/notes", "../key");
    scratch.write("key", "secret");
    scratch.write("real/notes", "mine");
    assert_says(scratch.compress("a/in", "real"), &["real/notes", "would replace it"]);
    assert_eq!(scratch.read("real/notes"), b"mine");

    // Beside the packed folder, the link leads somewhere.
    scratch.compress("a/in", "packed").unwrap();
    scratch.decompress("packed", "a/out").unwrap();
    assert!(tree(&scratch.at("a/out")) == tree(&scratch.at("a/in")));
}
