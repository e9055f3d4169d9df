//! `compress --in-place` and `decompress --in-place`.

use std::fs;

use weightpack_testkit::samples::{BF16, safetensors, stepped};
use weightpack_testkit::skip;

use crate::interrupting::{Fault, Trial, assert_same_state, state};
use crate::support::*;

const PACK: &str = "compress work --in-place";
const UNPACK: &str = "decompress work --in-place";

pub fn weights(count: usize, seed: u64) -> Vec<u8> {
    safetensors(&[("w", "BF16", &[count as u64], &BF16.values(count, seed))])
}

/// Fills `work` with weights that have links of both kinds, and gives each name's content.
fn linked_folder(folder: &Folder) -> Vec<(String, Vec<u8>)> {
    let (first, second) = (weights(3000, 1), weights(3000, 2));
    folder.write("work/a.safetensors", &first);
    folder.write("work/sub/b.safetensors", &second);
    folder.write("work/config.json", b"{}");
    folder.ok("cd work; chmod 640 a.safetensors; ln a.safetensors sub/hard.safetensors; ln -s sub latest
               ln -s sub/b.safetensors best.safetensors; ln -s ../best.safetensors sub/alias");
    let names = ["a.safetensors", "sub/hard.safetensors"].map(|name| (name.to_owned(), first.clone()));
    let others =
        ["sub/b.safetensors", "best.safetensors", "sub/alias"].map(|name| (name.to_owned(), second.clone()));
    names.into_iter().chain(others).collect()
}

#[test]
fn a_file_changes_its_form_and_keeps_its_mode_and_date() {
    let folder = Folder::new();
    folder.ok("chmod 640 m.safetensors; touch -d @1000000000 m.safetensors");
    assert_eq!(folder.json("weightpack compress m.safetensors --in-place --json")["bytes"], model().len());
    assert_eq!(folder.names(), ["m.safetensors.wpk"]);
    folder.fails("weightpack info m.safetensors", 1, &["No such file", "its archive is there"]);
    assert_eq!(folder.json("weightpack compress m.safetensors --in-place --json")["files_resumed"], 1);
    folder.ok("weightpack decompress m.safetensors.wpk --in-place");
    assert_eq!(folder.names(), ["m.safetensors"]);
    assert_eq!(folder.read("m.safetensors"), model());
    assert_eq!(folder.ok("stat -c '%a %Y' m.safetensors"), "640 1000000000\n");
}

#[test]
fn folders_keep_their_dates() {
    let folder = Folder::new();
    folder.write("work/step-1/m.safetensors", &weights(300, 1));
    folder.write("work/step-2/m.safetensors", &weights(300, 2));
    folder.ok("touch -d @1000 work/step-1; touch -d @2000 work/step-2; touch -d @3000 work");
    for command in [PACK, UNPACK, "compress work/step-1/m.safetensors --in-place"] {
        folder.ok(&format!("weightpack {command}"));
        assert_eq!(folder.ok("stat -c %Y work/step-1 work/step-2 work"), "1000\n2000\n3000\n", "{command}");
    }
}

#[test]
fn a_newer_file_that_is_in_the_way_is_said_to_be_newer() {
    let folder = Folder::new();
    folder.write("work/m.safetensors", &weights(300, 1));
    folder.ok("touch -d @1000 work/m.safetensors; weightpack compress work --in-place");
    folder.write("work/m.safetensors", &weights(300, 2));
    folder.fails("weightpack decompress work --in-place", 1, &["m.safetensors: ", "the newer of the two"]);
    folder.ok("rm work/m.safetensors.wpk; weightpack decompress work --in-place");
    assert_eq!(folder.read("work/m.safetensors"), weights(300, 2));
}

#[test]
fn a_folder_becomes_a_packed_folder_and_comes_back_with_its_links() {
    let folder = Folder::new();
    linked_folder(&folder);
    let before = state(&folder.path("work"));
    assert_eq!(folder.json("weightpack compress work --in-place --json")["files"], 2);
    assert_eq!(folder.ok("find work -name '*.safetensors'"), "");
    assert_eq!(folder.json("weightpack verify work --json")["warnings"], serde_json::json!([]));
    folder.ok("weightpack decompress work -o copy; weightpack decompress work --in-place; diff -r work copy");
    assert_same_state(&state(&folder.path("work")), &before, "restored");
}

#[test]
fn an_archive_is_restored_whatever_it_is_called() {
    let folder = Folder::new();
    folder.ok("weightpack compress m.safetensors -o packed; chmod 640 packed; touch -d @1000000000 packed");
    for (name, restored) in [("blob", "blob"), ("a.safetensors", "a.safetensors"), ("b.bin.WPK", "b.bin")] {
        folder.ok(&format!("cp -p packed {name}; weightpack decompress {name} --in-place"));
        assert_eq!(folder.read(restored), model());
        assert_eq!(folder.ok(&format!("stat -c '%a %Y' {restored}; rm {restored}")), "640 1000000000\n");
    }
    assert_eq!(folder.names(), ["m.safetensors", "packed"]);

    folder.ok("mkdir work first; cd work; cp ../packed blob; ln blob hard.bin; ln blob named.WPK
               ln -s blob plain-link; ln -s blob link.wpk; echo text >notes");
    assert_eq!(folder.json("weightpack decompress work --in-place --json")["files"], 1);
    assert_eq!(
        folder.ok("ls -A work | xargs; stat -c %h work/blob"),
        "blob hard.bin link named notes plain-link\n3\n"
    );
    folder.ok("for name in blob hard.bin link named plain-link; do cmp m.safetensors work/$name; done");

    folder.ok("cd first; cp ../packed m.safetensors.wpk; cp ../packed own; cp ../packed renamed.bin");
    let report = folder.json("weightpack decompress first --in-place --json");
    assert!(report["warnings"][0].as_str().unwrap().contains("own: it is an archive"));
    folder.ok(
        "cmp packed first/own; cmp m.safetensors first/renamed.bin; cmp m.safetensors first/m.safetensors",
    );
}

#[test]
fn later_checkpoints_are_packed_by_a_later_run_and_hidden_folders_are_left() {
    let folder = Folder::new();
    folder.ok("mkdir -p work/1 work/.git; cp m.safetensors work/1; cp m.safetensors work/.git/object; echo 1 >work/log");
    folder
        .ok("weightpack compress work --in-place; mkdir work/2; cp m.safetensors work/2; echo 2 >>work/log");
    let report = folder.json("weightpack compress work --in-place --json");
    assert_eq!(report["files"], 1);
    assert!(report["warnings"][0].as_str().unwrap().contains("log: it has changed"));
    assert_eq!(folder.ok("weightpack verify work -q; ls -A work/.git"), "object\n");
    folder.ok("weightpack decompress work/1 --in-place; cmp m.safetensors work/1/m.safetensors");
    folder.fails(
        "weightpack decompress work/2/m.safetensors.wpk --in-place",
        1,
        &["part of a packed folder"],
    );
}

#[test]
fn an_ordinary_packed_folder_is_restored_with_its_base_its_modes_and_its_own_archives() {
    let folder = Folder::new();
    folder.ok("mkdir -p in/1 in/2; cp m.safetensors in/1; cp m.safetensors in/2; chmod 600 in/2/*
               weightpack compress m.safetensors -o in/kept.safetensors.wpk");
    assert_ne!(folder.json("weightpack compress in --base in/1 -o work --json")["bytes_from_base"], 0);
    folder.fails("weightpack decompress work/1 --in-place", 1, &["holds the base"]);
    folder.ok("chmod 644 work/2/*.wpk; weightpack decompress work --in-place");
    assert_same_state(&state(&folder.path("work")), &state(&folder.path("in")), "restored");
}

/// Writes `work/1` to `work/3`, whose weights are each a step of training from the last.
pub fn write_steps(folder: &Folder) {
    let mut values = BF16.values(300_000, 1);
    for step in 1..=3 {
        values = stepped(&values, 2, 100, step);
        folder.write(
            &format!("work/{step}/m.safetensors"),
            &safetensors(&[("w", "BF16", &[300_000], &values)]),
        );
    }
}

#[test]
fn a_chain_outlives_the_conversion_of_each_of_its_links() {
    let folder = Folder::new();
    write_steps(&folder);
    let before = state(&folder.path("work"));
    folder.ok("weightpack compress work/2 --in-place --base work/1");
    assert_ne!(
        folder.json("weightpack compress work/3 --in-place --base work/2 --json")["bytes_from_base"],
        0
    );
    folder.ok("weightpack compress work --in-place; weightpack verify work");
    folder.ok("weightpack decompress work/2 --in-place; weightpack verify work/3; weightpack decompress work --in-place");
    assert_same_state(&state(&folder.path("work")), &before, "restored");
}

#[test]
fn no_file_goes_that_a_chain_needs() {
    let folder = Folder::new();
    write_steps(&folder);
    folder.ok("cd work; cp 1/m.safetensors copy.safetensors; cp copy.safetensors twin.safetensors
               weightpack compress copy.safetensors --base twin.safetensors -o twin.safetensors.wpk
               weightpack compress 2 --in-place --base 1
               weightpack compress 3/m.safetensors
               weightpack compress copy.safetensors --base 3/m.safetensors.wpk -o 3/later.safetensors.wpk
               cp ../m.safetensors 3");
    let before = state(&folder.path("work"));
    for (line, words) in [
        ("work/twin.safetensors", "chain"),
        ("work/1 --base work/2", "base"),
        ("work/3/m.safetensors --force", "later.safetensors.wpk is a difference from it"),
    ] {
        folder.fails(&format!("weightpack compress {line} --in-place"), 1, &[words]);
        assert_same_state(&state(&folder.path("work")), &before, line);
    }
}

#[test]
fn what_would_lose_weights_is_refused_and_changes_nothing() {
    let folder = Folder::new();
    folder.write("other/m.safetensors", &weights(3000, 5));
    folder.write("hub/models--a--b/snapshots/c/m.safetensors", &model());
    folder.ok("mkdir both lost text; cp m.safetensors both; cp m.safetensors lost; touch text/a; ln -s m.safetensors link.safetensors
               weightpack compress other/m.safetensors -o both/m.safetensors.wpk
               weightpack compress lost --in-place; cp -r lost damaged; cp -r lost pointed; rm lost/*.wpk
               ln -s m.safetensors.wpk pointed/latest
               printf x | dd of=damaged/m.safetensors.wpk bs=1 seek=300000 conv=notrunc status=none");
    let before = state(&folder.path(""));
    for (line, status, words) in [
        ("compress m.safetensors --bits 4", 1, "lossy"),
        ("compress m.safetensors --codec hct", 1, "lossy"),
        ("compress m.safetensors -o out", 2, "cannot be used with"),
        ("compress m.safetensors --base m.safetensors", 1, "part of the base"),
        ("compress other --base other", 1, "part of the base"),
        ("compress link.safetensors", 1, "it is a link"),
        ("compress absent", 1, "No such file"),
        ("compress text", 1, "no weight file"),
        ("compress hub", 1, "weightpack cache"),
        ("compress hub/models--a--b/snapshots/c/m.safetensors", 1, "weightpack cache"),
        ("compress both", 1, "--force"),
        ("decompress both", 1, "--force"),
        ("compress lost", 1, "--accept m.safetensors.wpk"),
        ("decompress lost", 1, "--accept m.safetensors.wpk"),
        ("decompress damaged", 1, "checksum"),
        ("decompress pointed", 1, "lead nowhere"),
        ("decompress m.safetensors", 1, ".wpk"),
    ] {
        folder.fails(&format!("weightpack {line} --in-place"), status, &[words]);
        assert_same_state(&state(&folder.path("")), &before, line);
    }
    folder.ok("weightpack compress both --in-place -f; weightpack decompress both --in-place; cmp m.safetensors both/m.safetensors");
}

#[test]
fn a_source_that_is_written_to_meanwhile_is_kept() {
    let folder = Folder::new();
    if !folder.shell("strace -o /dev/null true").output().unwrap().status.success() {
        return skip("strace is missing, or may not trace");
    }
    // The job is held at the sync of its folder, when the archive has its name and the source is about to go.
    let hold = "strace -o /dev/null -e trace=fsync -e inject=fsync:signal=STOP:when=2";
    let script = format!(
        "{hold} sh -c 'echo $$ >pid; exec weightpack compress m.safetensors --in-place' &
         until [ -e m.safetensors.wpk ]; do sleep 0.01; done; printf more >>m.safetensors
         while kill -CONT $(cat pid) 2>/dev/null; do sleep 0.01; done; wait $!"
    );
    folder.fails(&script, 1, &["m.safetensors: it changed"]);
    assert!(folder.read("m.safetensors").ends_with(b"more"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_file_whose_writer_has_paused_is_kept() {
    let folder = Folder::new();
    let compress = "weightpack compress m.safetensors --in-place";
    folder.fails(&format!("exec 7>>m.safetensors; {compress} 7>&-; true"), 1, &["open for writing"]);
    assert_eq!(folder.names(), ["m.safetensors"]);
    folder.ok(&format!("exec 7<m.safetensors; {compress}"));
}

#[test]
fn opposite_jobs_at_once_lose_nothing() {
    let folder = Folder::new();
    linked_folder(&folder);
    let before = state(&folder.path("work"));
    let repeat = |job| format!("for _ in 1 2 3 4 5 6 7 8; do weightpack {job} || true; done");
    folder.ok(&format!("{} & {}; wait; weightpack {UNPACK}", repeat(PACK), repeat(UNPACK)));
    assert_same_state(&state(&folder.path("work")), &before, "restored");
}

#[test]
fn room_for_one_file_more_is_enough_and_less_is_an_error() {
    let folder = Folder::new();
    let mount = "mount -t tmpfs -o size=3100k none small";
    if !folder.shell(&format!("mkdir small; unshare -rm {mount}")).output().unwrap().status.success() {
        return skip("a small file system cannot be mounted");
    }
    for seed in 0..4 {
        folder.write(&format!("in/{seed}.safetensors"), &weights(300_000, seed));
    }
    let script = format!(
        "{mount}; cp -r in small; head -c 500k /dev/zero >small/ballast
         if weightpack compress small/in --in-place 2>message; then exit 1; fi; diff -r in small/in; rm small/ballast
         weightpack compress small/in --in-place; weightpack decompress small/in --in-place; diff -r in small/in"
    );
    folder.ok(&format!("unshare -rm bash -ec '{script}'"));
    assert!(fs::read_to_string(folder.path("message")).unwrap().contains("0.safetensors.wpk: No space left"));
}

fn meet_at_every_step(fault: Fault) {
    let folder = Folder::new();
    let weights = &linked_folder(&folder);
    let check = &|work: &std::path::Path| {
        let folder = weightpack::Folder::open(work).unwrap();
        assert_eq!(folder.read("best.safetensors").unwrap(), weights[2].1);
    };
    Trial { folder: &folder, job: PACK, reverse: UNPACK, weights, check }.run(fault);
    Trial { folder: &folder, job: UNPACK, reverse: PACK, weights, check }.run(fault);
}

#[test]
fn a_kill_at_any_step_leaves_each_file_whole_and_a_rerun_finishes() {
    meet_at_every_step(Fault::Kill);
}

#[test]
fn a_full_disk_at_any_step_does_too() {
    meet_at_every_step(Fault::FullDisk);
}
