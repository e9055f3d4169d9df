//! Signals, full and read-only disks, sources that change, closed pipes, and hostile names.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::process::{Child, Stdio};
use std::time::Duration;

use weightpack_testkit::samples::{BF16, Rng, safetensors};
use weightpack_testkit::skip;

use crate::support::*;

/// Starts the command, and waits until it has begun to write.
fn start(folder: &Folder, line: &str, has_begun: impl Fn() -> bool) -> Child {
    start_shell(folder, &format!("exec weightpack {line}"), has_begun)
}

fn start_shell(folder: &Folder, line: &str, has_begun: impl Fn() -> bool) -> Child {
    let mut child = folder.shell(line).stderr(Stdio::piped()).spawn().unwrap();
    while !has_begun() {
        assert!(child.try_wait().unwrap().is_none(), "{line} has ended");
        std::thread::sleep(Duration::from_millis(2));
    }
    child
}

/// The exit status, and what was printed.
fn finish(child: Child) -> (Option<i32>, String) {
    let output = child.wait_with_output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

fn has_partial_file(folder: &Folder) -> bool {
    folder.names().iter().any(|name| name.ends_with(".partial"))
}

#[test]
fn a_write_that_fails_keeps_the_earlier_file() {
    let folder = Folder::new();
    folder.write("out", b"earlier");
    folder.ok("weightpack compress m.safetensors");
    for line in ["compress m.safetensors", "decompress m.safetensors.wpk", "zstd m.safetensors"] {
        folder.fails(
            &format!("trap '' XFSZ; ulimit -f 100; weightpack {line} -fo out"),
            1,
            &["out: File too large"],
        );
    }
    assert_eq!(folder.names(), ["m.safetensors", "m.safetensors.wpk", "out"]);
    assert_eq!(folder.read("out"), b"earlier");
}

#[test]
fn a_full_disk_keeps_the_earlier_output() {
    let folder = Folder::new();
    let mount = "mount -t tmpfs -o size=200k none small";
    if !folder.shell(&format!("mkdir small; unshare -rm {mount}")).output().unwrap().status.success() {
        return skip("a small file system cannot be mounted");
    }
    folder.ok("mkdir in; cp m.safetensors in; weightpack compress -q in");
    for line in [
        "compress m.safetensors -o small/file",
        "compress in -o small/folder",
        "decompress in.wpk -o small/folder",
    ] {
        let earlier =
            "mkdir small/folder; echo 1 | tee small/file small/folder/m.safetensors{,.wpk} >/dev/null";
        let script = format!(
            "{mount}; {earlier}; weightpack {line} -f 2>&1; echo $?; find small -mindepth 1 -size -2 -type f | wc -l; find small | wc -l"
        );
        let printed = folder.ok(&format!("unshare -rm bash -c '{script}'"));
        assert!(
            printed.starts_with("weightpack: small/")
                && printed.ends_with("No space left on device (os error 28)\n1\n3\n5\n"),
            "{printed}"
        );
    }
}

#[test]
fn a_read_only_folder_is_read_and_not_written() {
    let folder = Folder::new();
    folder.ok("mkdir -p ro/in; cp m.safetensors ro/in; weightpack compress -q ro/in; chmod -R a-w ro");
    // Root passes over permissions unless it gives up the right.
    let user = if folder.ok("id -u") == "0\n" { "setpriv --bounding-set=-dac_override" } else { "" };
    if folder.shell(&format!("! {user} true || {user} touch ro/probe")).output().unwrap().status.success() {
        return skip("permissions do not bind this user");
    }
    for line in ["compress ro/in/m.safetensors", "compress ro/in -o ro/new", "decompress -f ro/in.wpk"] {
        folder.fails(&format!("{user} weightpack {line}"), 1, &["cannot write in ro", "permission denied"]);
    }
    folder.ok(&format!("{user} weightpack decompress ro/in.wpk -o out; diff -r out ro/in; chmod -R u+w ro"));
}

#[test]
fn an_interrupt_keeps_the_earlier_file() {
    let folder = Folder::new();
    folder.write_zero_model("big.safetensors", 1 << 40);
    folder.write("out", b"earlier");
    for (line, signal) in [("compress", "INT"), ("compress", "TERM"), ("zstd", "INT")] {
        let child = start(&folder, &format!("{line} big.safetensors -fo out"), || has_partial_file(&folder));
        folder.ok(&format!("kill -{signal} {}", child.id()));
        assert_eq!(finish(child).0, Some(130));
        assert_eq!(folder.names(), ["big.safetensors", "m.safetensors", "out"]);
        assert_eq!(folder.read("out"), b"earlier");
    }
}

#[test]
fn a_source_that_changes_or_shrinks_makes_no_output() {
    let (folder, noise) = (Folder::new(), BF16.values(2 << 20, 1));
    // The output exists before the source is opened. Only the noise in it shows that reading has begun.
    let is_reading = || {
        let mut outputs = folder.names().into_iter().filter(|name| name.ends_with(".partial"));
        outputs.any(|name| fs::metadata(folder.path(&name)).is_ok_and(|found| found.len() > 1 << 16))
    };
    for line in ["compress", "zstd --rm -1"] {
        for (len, cause) in [(1000, "while being read"), (2 << 30, "changed while being read")] {
            folder.write_zero_model("big", 1 << 30);
            let mut source = File::options().write(true).open(folder.path("big")).unwrap();
            source.seek(SeekFrom::Start(4096)).and_then(|_| source.write_all(&noise)).unwrap();
            let child = start(&folder, &format!("{line} big -o out"), is_reading);
            source.set_len(len).unwrap();
            let (status, message) = finish(child);
            assert!(
                status == Some(1) && message.contains("big: ") && message.contains(cause),
                "{line}: {message}"
            );
            assert_eq!(folder.names(), ["big", "m.safetensors"]);
        }
    }
}

#[test]
fn a_folder_resumes_after_a_signal_and_has_one_writer() {
    for (signal, flags, resumed) in [("INT", "", 1), ("KILL", "", 1), ("KILL", "--bits 4", 0)] {
        let folder = Folder::new();
        folder.write(
            "in/a.safetensors",
            &safetensors(&[("w", "BF16", &[600, 1000], &BF16.values(600_000, 1))]),
        );
        folder.write_zero_model("in/b.safetensors", 1 << 40);
        let finished = || {
            fs::read_dir(folder.path("in.wpk.weightpack-partial/finished"))
                .is_ok_and(|found| found.count() > 0)
        };
        let child = start(&folder, &format!("compress in {flags}"), finished);
        let second = folder.shell("weightpack compress in").output().unwrap();
        folder.ok(&format!("kill -{signal} {}", child.id()));
        assert!(String::from_utf8_lossy(&second.stderr).contains("in.wpk: another process is writing it"));
        assert_eq!(finish(child).1.contains("running it again resumes"), signal == "INT");
        assert_eq!(folder.names(), ["in", "in.wpk.weightpack-partial", "m.safetensors"]);

        folder.write_zero_model("in/b.safetensors", 1000);
        assert_eq!(folder.json("weightpack compress in --json")["files_resumed"], resumed);
        assert_eq!(folder.names(), ["in", "in.wpk", "m.safetensors"]);
        folder.ok("weightpack decompress in.wpk -o out; diff -r in out");
    }
}

#[test]
fn without_locks_each_writer_has_a_work_folder_of_its_own() {
    let folder = Folder::new();
    folder.write(
        "in/no-locks.c",
        b"#include <errno.h>\nint flock(int fd, int how) { errno = ENOLCK; return -1; }",
    );
    let build = folder.shell("gcc -shared -fPIC in/no-locks.c -o no-locks.so").output().unwrap();
    if !cfg!(all(target_os = "linux", target_env = "gnu")) || !build.status.success() {
        return skip("locks cannot be made to fail");
    }
    folder.write_zero_model("big/m.safetensors", 1 << 40);
    let compress = "exec env LD_PRELOAD=$PWD/no-locks.so weightpack compress -o out";
    let is_work = |name: &String| name.starts_with(".weightpack-partial");
    let slow = start_shell(&folder, &format!("{compress} big"), || folder.names().iter().any(is_work));
    let quick = folder.shell(&format!("{compress} in")).output().unwrap();
    folder.ok(&format!("kill -INT {}", slow.id()));
    assert_eq!((finish(slow).0, quick.status.code()), (Some(130), Some(0)));
    assert_eq!(folder.names(), ["big", "in", "m.safetensors", "no-locks.so", "out"]);
    folder.ok("diff -r -x .weightpack-manifest in out");
}

#[test]
fn a_kill_at_any_moment_never_mixes_two_models() {
    let (folder, mut rng) = (Folder::new(), Rng(1));
    let names = Vec::from_iter((0..40).map(|number| format!("{number}.txt")));
    for (model, name) in
        ["old", "new"].into_iter().flat_map(|model| names.iter().map(move |name| (model, name)))
    {
        folder.write(&format!("{model}/{name}"), model.as_bytes());
    }
    for case in 0..30 {
        folder.ok("rm -rf out; cp -r old out");
        // Every other kill aims at the short time in which files are moved.
        let sign = folder.path(["out/.weightpack-partial", "out/.weightpack-partial/earlier"][case % 2]);
        let mut child = folder.shell("exec weightpack compress -qf new -o out").spawn().unwrap();
        while !sign.exists() && child.try_wait().unwrap().is_none() {}
        std::thread::sleep(Duration::from_micros(rng.below([50_000, 1000][case % 2]) as u64));
        child.kill().and_then(|()| child.wait()).unwrap();

        let read = |path: String| fs::read(folder.path(&path)).ok();
        let mut found = Vec::from_iter(names.iter().filter_map(|name| read(format!("out/{name}"))));
        let is_new = found.len() == names.len() && found[0] == b"new";
        found.dedup();
        assert!(found.len() <= 1, "case {case} mixes the models");
        let survives = |name| {
            ["out", "out/.weightpack-partial/earlier"]
                .iter()
                .any(|at| read(format!("{at}/{name}")).is_some_and(|text| text == b"old"))
        };
        assert!(is_new || names.iter().all(survives), "case {case} loses an earlier file");
        folder.ok("weightpack compress -qf new -o out; diff -r -x .weightpack-manifest new out");
    }
}

#[test]
fn a_closed_pipe_ends_each_command_quietly() {
    let folder = Folder::new();
    folder.ok("weightpack compress m.safetensors -o m.wpk");
    for line in [
        "info m.wpk",
        "verify m.wpk",
        "compress m.safetensors",
        "zstd -c m.safetensors",
        "doctor",
        "conformance --device cpu",
        "completions bash",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(fails(folder.shell(&format!("weightpack {line}")).stdout(writer), 141, &[]), "", "{line}");
    }
    assert_eq!(folder.read("m.safetensors.wpk"), folder.read("m.wpk"));
}

#[test]
fn no_name_reaches_the_terminal_as_a_control_code() {
    let (folder, name) = (Folder::new(), "a\u{1b}[2J\u{9b}2J\u{7f}\u{202e}\r");
    let in_json = serde_json::to_string(name).unwrap();
    let model = safetensors(&[(in_json.trim_matches('"'), "BF16", &[200, 100], &BF16.values(20_000, 1))]);
    folder.write(&format!("in/{name}.safetensors"), &model);
    folder.write(&format!("cut/{name}.safetensors"), &model[..1000]);
    let index = format!(r#"{{"weight_map": {{{in_json}: {in_json}}}}}"#);
    folder.write("index/model.safetensors.index.json", index.as_bytes());
    for line in [
        "compress -f in/* -o tuned.wpk --base in; weightpack info $flag tuned.wpk",
        "verify tuned.wpk",
        "compress -f in/*; rm in/*.wpk",
        "compress -f cut",
        "info in",
        "info cut",
        "compress -f in --codec hct",
        "info in.hct",
        "bench --device cpu in/*",
        "bench --device cpu index",
    ] {
        for flag in ["", "--json"] {
            let line = line.replacen(' ', " $flag ", 1);
            let output = folder.shell(&format!("flag={flag}; weightpack {line}")).output().unwrap();
            let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            let is_code = |c: char| c != '\n' && c.is_control() || c == '\u{202e}';
            assert!(!printed.is_empty() && !printed.contains(is_code), "{line}: {printed:?}");
        }
    }
    assert_eq!(folder.json("weightpack info --json in")["files"][0]["tensors"][0]["name"], name);
}
