//! `weightpack cache`, on caches that are laid out by hand. The Python tests have the Hub's own client.

use std::fs::File;
use std::path::Path;

use crate::in_place::weights;
use crate::interrupting::{Fault, Trial, assert_same_state, state};
use crate::support::*;

const PACK: &str = "cache compress --cache-dir work";
const UNPACK: &str = "cache decompress --cache-dir work";

/// Fills `work` with a model in two revisions, a file that two models share, and a model with no links.
fn cache(folder: &Folder) -> Vec<(String, Vec<u8>)> {
    let [main, variant, shared, unlinked] = [1, 2, 3, 4].map(|seed| weights(3000, seed));
    let payload = format!("blobs/ab/ab{}", "1".repeat(62));
    folder.write("work/models--o--a/blobs/main", &main);
    folder.write("work/models--o--a/blobs/variant", &variant);
    folder.write("work/models--o--a/blobs/gguf", b"GGUF");
    folder.write("work/models--o--c/snapshots/1/model.safetensors", &unlinked);
    folder.write("work/blobs/.huggingface-shared-blobs", b"1\n");
    folder.write(&format!("work/{payload}"), &shared);
    folder.write(&format!("work/{payload}.refs"), b"models--o--a/blobs/shared\nmodels--o--b/blobs/shared\n");
    folder.ok(&format!(
        "cd work; chmod 444 {payload}; chmod 666 {payload}.refs
         mkdir -p models--o--a/snapshots/{{1,2/part}} models--o--b/{{blobs,snapshots/1}}
         ln -s ../../{payload} models--o--a/blobs/shared; ln -s ../../{payload} models--o--b/blobs/shared
         ln -s ../../blobs/shared models--o--b/snapshots/1/model.safetensors
         cd models--o--a/snapshots; ln -s ../../../blobs/shared 2/part/model.safetensors; ln -s ../../blobs/gguf 1/m.gguf
         ln -s ../../blobs/main 1/model.safetensors; ln -s ../../blobs/main 2/model.safetensors
         ln -s ../../blobs/variant 1/model.fp16.safetensors"
    ));
    let files = [
        ("a/snapshots/1/model", &main),
        ("a/snapshots/2/model", &main),
        ("a/snapshots/1/model.fp16", &variant),
        ("a/snapshots/2/part/model", &shared),
        ("b/snapshots/1/model", &shared),
        ("c/snapshots/1/model", &unlinked),
    ];
    files.map(|(name, content)| (format!("models--o--{name}.safetensors"), content.clone())).into()
}

#[test]
fn all_of_it_is_packed_and_comes_back_as_it_was() {
    let folder = Folder::new();
    cache(&folder);
    let before = state(&folder.path("work"));
    let info = folder.json("weightpack cache info --cache-dir work --json");
    assert_same_state(&state(&folder.path("work")), &before, "after info");
    let report = folder.json(&format!("weightpack {PACK} --json"));
    assert_eq!((&report["files"], &report["bytes"]), (&4.into(), &info["plain_bytes"]));
    assert_eq!(
        folder.ok("find work -name '*.safetensors' -o -xtype l -o -name '*.gguf*' -printf %f"),
        "m.gguf"
    );
    let packed = folder.json("weightpack cache info --cache-dir work --json");
    assert_eq!((&packed["plain_bytes"], &packed["packed_bytes"]), (&0.into(), &report["stored_bytes"]));
    folder.ok(&format!("weightpack {UNPACK}"));
    assert_same_state(&state(&folder.path("work")), &before, "restored");
}

#[test]
#[cfg(feature = "remote")]
fn an_address_on_the_hub_is_served_from_the_packed_cache() {
    let folder = Folder::new();
    cache(&folder);
    let settings = "export HF_HUB_CACHE=work HF_HUB_OFFLINE=1";
    folder.ok(&format!("{settings}; weightpack cache compress"));
    for model in ["b", "c"] {
        let tree = br#"{"files": {"model.safetensors": {"size": 6069}}}"#;
        folder.write(&format!("work/models--o--{model}/trees/1.json"), tree);
        assert!(
            folder
                .ok(&format!("{settings}; weightpack info hf://o/{model}@1/model.safetensors"))
                .contains("BF16")
        );
    }
}

#[test]
fn the_estimate_for_a_large_file_is_close() {
    let folder = Folder::new();
    folder.write("hub/models--o--a/snapshots/1/model.safetensors", &weights(4_000_000, 1));
    let estimate =
        folder.json("weightpack cache info --cache-dir hub --json")["would_save"].as_f64().unwrap();
    let report = folder.json("weightpack cache compress --cache-dir hub --json");
    let saved = report["bytes"].as_f64().unwrap() - report["stored_bytes"].as_f64().unwrap();
    assert!((estimate / saved - 1.0).abs() < 0.03, "{estimate} for {saved}");
}

#[test]
fn models_are_chosen_by_id_and_a_shared_file_stays_for_the_others() {
    let folder = Folder::new();
    cache(&folder);
    let before = state(&folder.path("work"));
    folder.fails(&format!("weightpack {PACK} o/absent"), 1, &["no model o/absent"]);
    folder.fails("weightpack cache compress --cache-dir .", 1, &["not a Hugging Face cache"]);
    let report = folder.json(&format!("weightpack {PACK} o/b --json"));
    assert!(report["warnings"][0].as_str().unwrap().contains("another repository shares it"));
    assert_eq!(folder.read("work/models--o--a/snapshots/2/part/model.safetensors"), weights(3000, 3));
    folder.ok(&format!("weightpack {UNPACK}"));
    assert_same_state(&state(&folder.path("work")), &before, "restored");
}

#[test]
fn a_damaged_archive_stops_no_other_and_gives_way_to_a_new_download() {
    let folder = Folder::new();
    folder.ok("mkdir -p work/models--o--d/{blobs,snapshots/1}");
    let blob = format!("blobs/{}", &folder.ok("sha256sum m.safetensors")[..64]);
    let download = format!(
        "cd work/models--o--d; cp ../../m.safetensors {blob}; ln -s ../../{blob} snapshots/1/m.safetensors"
    );
    let damage =
        format!("printf xx | dd of=work/models--o--d/{blob}.wpk bs=1 seek=300000 conv=notrunc status=none");
    cache(&folder);
    folder.ok(&download);
    let before = state(&folder.path("work"));
    folder.ok(&format!("weightpack {PACK}; {damage}"));
    folder.fails(&format!("weightpack {UNPACK}"), 1, &["checksum", "m.safetensors.wpk"]);
    assert_eq!(folder.ok("find work -name '*.wpk' | wc -l"), "2\n");
    folder.ok(&format!("({download}); weightpack {PACK}; weightpack verify work/models--o--d/{blob}.wpk"));
    folder.ok(&format!("{damage}; ({download}); weightpack {UNPACK}"));
    assert_same_state(&state(&folder.path("work")), &before, "restored");
}

#[test]
fn no_name_changes_while_the_client_holds_the_lock_and_its_new_links_are_followed() {
    let folder = Folder::new();
    cache(&folder);
    folder.write("work/.locks/models--o--a/main.lock", b"");
    let lock = File::open(folder.path("work/.locks/models--o--a/main.lock")).unwrap();
    lock.lock().unwrap();
    let mut job = folder.shell(&format!("exec weightpack {PACK} -q")).spawn().unwrap();
    folder.ok("cd work/models--o--a; until [ -s blobs/.weightpack-partial/scratch/0 ]; do sleep 0.01; done; sleep 0.2
               test ! -e blobs/main.wpk; mkdir snapshots/3
               ln -s ../../blobs/main snapshots/3/model.safetensors; ln -s ../../blobs/main snapshots/3/renamed.safetensors");
    lock.unlock().unwrap();
    assert!(job.wait().unwrap().success());
    assert_eq!(
        folder.ok("ls work/models--o--a/snapshots/3; find work -xtype l"),
        "model.safetensors.wpk\nrenamed.safetensors.wpk\n"
    );
}

fn meet_at_every_step(fault: Fault, is_packed: bool) {
    let folder = Folder::new();
    let weights = &cache(&folder);
    // A library that misses a variant would load the main weights in its place.
    let check = &|work: &Path| {
        let snapshot = work.join("models--o--a/snapshots/1");
        let is_variant_hidden = !snapshot.join("model.fp16.safetensors").exists();
        assert!(!(is_variant_hidden && snapshot.join("model.safetensors").exists()));
    };
    let (job, reverse) = if is_packed { (UNPACK, PACK) } else { (PACK, UNPACK) };
    if is_packed {
        folder.ok(&format!("weightpack {PACK}"));
    }
    Trial { folder: &folder, job, reverse, weights, check }.run(fault);
}

#[test]
fn a_kill_at_any_step_of_packing_leaves_each_file_whole() {
    meet_at_every_step(Fault::Kill, false);
}

#[test]
fn a_kill_at_any_step_of_restoring_leaves_each_file_whole() {
    meet_at_every_step(Fault::Kill, true);
}

#[test]
fn a_full_disk_at_any_step_leaves_each_file_whole() {
    meet_at_every_step(Fault::FullDisk, false);
    meet_at_every_step(Fault::FullDisk, true);
}
