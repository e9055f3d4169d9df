//! `-` as standard input and output.

use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::Value;
use weightpack_testkit::samples::{BF16, safetensors};

use crate::support::*;

#[test]
fn a_pipe_gives_the_same_bytes_as_a_file() {
    let folder = Folder::new();
    // It is longer than a window of the decoder, and its chunks take unequal times.
    let values = [BF16.values(1 << 20, 1), vec![0; 3 << 20]].concat().repeat(8);
    folder.write("m.safetensors", &safetensors(&[("w", "BF16", &[values.len() as u64 / 2], &values)]));
    folder.ok("weightpack compress m.safetensors -o m.wpk");
    for line in [
        "cat m.safetensors | weightpack compress - | cmp - m.wpk",
        "weightpack compress - -o a.wpk <m.safetensors; cmp a.wpk m.wpk",
        "weightpack compress m.safetensors -o - | cmp - m.wpk",
        "cat m.wpk | weightpack decompress - -o - --threads 8 | cmp - m.safetensors",
        "cat m.wpk | weightpack decompress - -o back; cmp back m.safetensors",
        "(echo skipped; cat m.wpk) >later; (read -r; weightpack decompress -) <later | cmp - m.safetensors",
        "weightpack zstd -1 -c m.safetensors | weightpack decompress - | cmp - m.safetensors",
        "cat m.wpk | weightpack verify -",
        "cat m.wpk | weightpack diff m.safetensors -",
        "cat m.wpk | weightpack convert - -o - | weightpack diff - m.safetensors",
    ] {
        folder.ok(line);
    }
    assert_eq!(folder.json("cat m.wpk | weightpack info --json -")["files"][0]["tensors"][0]["name"], "w");
    assert_eq!(folder.names(), ["a.wpk", "back", "later", "m.safetensors", "m.wpk"]);
}

#[test]
fn every_mode_goes_through_pipes() {
    let folder = Folder::new();
    for (packing, unpacking) in
        [("--bits 4", ""), ("--codec hct", ""), ("--base b.safetensors", "--base b.safetensors")]
    {
        folder.ok(&format!(
            "cp m.safetensors b.safetensors
             weightpack compress m.safetensors {packing} -fo packed; weightpack decompress packed {unpacking} -fo back
             cat m.safetensors | weightpack compress - {packing} | weightpack decompress - {unpacking} | cmp - back"
        ));
    }
    assert_eq!(folder.ok("true | weightpack compress - | weightpack decompress -"), "");
}

#[test]
fn messages_go_to_standard_error_when_the_output_is_taken() {
    let folder = Folder::new();
    folder.ok("weightpack compress m.safetensors -o - --json >m.wpk 2>report; weightpack verify m.wpk");
    let report: Value = serde_json::from_slice(&folder.read("report")).unwrap();
    assert_eq!(report["stored_bytes"], folder.read("m.wpk").len());
    folder.ok("cp m.safetensors ./-; weightpack compress ./- </dev/null; cmp ./-.wpk m.wpk");
}

#[test]
fn faults_are_named_and_leave_no_output() {
    let folder = Folder::new();
    folder.ok("weightpack compress m.safetensors -o m.wpk; mkdir d");
    folder.fails("head -c 9999 m.wpk | weightpack decompress - -o back", 1, &["<stdin>: ", "cut short"]);
    let mut damaged = folder.read("m.wpk");
    damaged[300_000] ^= 1;
    folder.write("damaged", &damaged);
    folder.fails("weightpack decompress damaged -o - >/dev/null", 1, &["damaged: ", "checksum"]);
    folder.fails("weightpack decompress m.wpk -o - >/dev/full", 1, &["<stdout>: No space"]);
    folder.fails("weightpack decompress m.wpk -o - | true", 141, &[]);
    folder.fails("weightpack compress d -o -", 1, &["d: it is a folder"]);
    folder.fails("weightpack compress - -fo m.wpk <m.wpk", 1, &["the output is the source"]);
    folder.fails("weightpack compress m.safetensors -o - >>m.safetensors", 1, &["the output is the source"]);
    folder.fails("echo | TMPDIR=absent weightpack compress -", 1, &["temporary file in absent", "TMPDIR"]);
    folder.fails("weightpack diff - - <m.wpk", 2, &["only one"]);
    // Nothing is read from a pipe whose output would be refused.
    assert_eq!(folder.ok("echo unread | (weightpack compress - -o m.wpk || cat)"), "unread\n");
    assert_eq!(folder.names(), ["d", "damaged", "m.safetensors", "m.wpk"]);
    assert!(folder.read("m.safetensors") == model());
}

#[test]
fn a_signal_ends_the_wait_for_a_stalled_pipe() {
    let folder = Folder::new();
    folder.ok("weightpack compress m.safetensors -o m.wpk");
    for line in ["exec weightpack compress - -o out", "exec weightpack decompress m.wpk -o -"] {
        let mut child = folder
            .shell(line)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        // It has set up its signals once it has taken more than a pipe holds, or written anything.
        match line.contains("decompress") {
            true => std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap(),
            false => std::io::Write::write_all(child.stdin.as_mut().unwrap(), &model()).unwrap(),
        }
        folder.ok(&format!("kill -INT {}", child.id()));
        let started = Instant::now();
        while child.try_wait().unwrap().is_none() && started.elapsed() < Duration::from_secs(30) {
            std::thread::sleep(Duration::from_millis(10));
        }
        child.kill().unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(130), "{line}");
    }
    assert_eq!(folder.names(), ["m.safetensors", "m.wpk"]);
}

#[test]
fn a_model_larger_than_the_memory_limit_goes_through() {
    let folder = Folder::new();
    folder.write_zero_model("big.safetensors", 300 << 20);
    folder.ok(
        "ulimit -d 200000
         cat big.safetensors | weightpack compress - --threads 4 | weightpack decompress - --threads 4 | cmp - big.safetensors
         weightpack convert big.safetensors -o big.wpk --threads 4; weightpack diff big.safetensors big.wpk --threads 4",
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_link_to_standard_output_is_not_replaced() {
    let folder = Folder::new();
    let line = "ln -s /proc/self/fd/1 stdout; weightpack compress m.safetensors -o stdout --force >out";
    folder.fails(line, 1, &["`-` for standard output"]);
    assert!(folder.path("stdout").is_symlink());
}
