//! `weightpack mount`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use weightpack_testkit::samples::{BF16, Rng, safetensors};
use weightpack_testkit::skip_for_hardware;

use crate::in_place::{weights, write_steps};
use crate::support::*;

/// The running command. Dropping it kills that.
struct Mounted(Child);

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Mounts on `shown`. There is no mount if the test has been skipped.
fn mount(folder: &Folder, arguments: &str) -> Option<Mounted> {
    // Under `nohup`, it would inherit that a hang-up is ignored.
    let line = format!("exec env --default-signal=HUP weightpack mount {arguments} shown 2>messages");
    let mut command = folder.shell(&line);
    let mut mounted = Mounted(command.stdout(Stdio::piped()).spawn().unwrap());
    let mut line = String::new();
    BufReader::new(mounted.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
    if line.contains("mounted") {
        return Some(mounted);
    }
    let message = messages(folder);
    assert!(message.contains("FUSE cannot mount") && message.contains("fuse3"), "{message}");
    skip_for_hardware(message.trim());
    None
}

fn messages(folder: &Folder) -> String {
    String::from_utf8(folder.read("messages")).unwrap()
}

fn is_mounted(folder: &Folder) -> bool {
    fs::read_to_string("/proc/self/mounts").unwrap().contains(folder.path("shown").to_str().unwrap())
}

#[test]
fn it_shows_what_restoring_would_write() {
    let folder = Folder::new();
    let matrix = safetensors(&[("w", "BF16", &[1024, 1024], &BF16.values(1 << 20, 3))]);
    folder.write("in/sub/é x.safetensors", &matrix);
    folder.write("in/empty.bin", b"");
    folder.write("in/notes.txt", &weights(800_000, 2)[9..]);
    folder.ok("mkdir in/1 in/2 in/many; cp m.safetensors in/1; cp m.safetensors in/2; ln -s nowhere in/link
               chmod 600 in/2/*; touch in/many/a-rather-long-name-{1..300}");
    for mode in ["", "--best", "--bits 5", "--base in/1"] {
        folder.ok(&format!(
            "rm -rf packed out; weightpack compress in -o packed {mode}; weightpack decompress packed -o out"
        ));
        let Some(mut mounted) = mount(&folder, "packed") else { return };
        folder.ok("diff -r --no-dereference out shown");
        let list = |name| folder.ok(&format!("cd {name}; find . -type f -printf '%p %s %m\n' | sort"));
        assert_eq!(list("shown"), list("out"));
        folder.fails("touch shown/new", 1, &["Read-only"]);
        folder.ok(&format!("kill {}", mounted.0.id()));
        assert!(mounted.0.wait().unwrap().success());
    }
}

#[test]
fn a_difference_finds_its_chain() {
    let folder = Folder::new();
    write_steps(&folder);
    folder.ok("weightpack compress work/2 --base work/1; weightpack compress work/3 --base work/2.wpk");
    let Some(_mounted) = mount(&folder, "work/3.wpk") else { return };
    folder.ok("diff -r work/3 shown");
}

#[test]
fn threads_read_any_ranges_in_bounded_memory() {
    let folder = Folder::new();
    let content = weights(3_000_000, 1);
    folder.write("in/a.safetensors", &content);
    folder.write_zero_model("in/large.safetensors", 600 << 20);
    folder.ok("weightpack compress in");
    let Some(mounted) = mount(&folder, "in.wpk --threads 64") else { return };
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let (content, file) = (&content, File::open(folder.path("shown/a.safetensors")).unwrap());
            scope.spawn(move || {
                let mut rng = Rng(seed);
                for _ in 0..40 {
                    let start = rng.below(content.len());
                    let longest = 1 << rng.below(23);
                    let mut found = vec![0; rng.below(longest).min(content.len() - start)];
                    file.read_exact_at(&mut found, start as u64).unwrap();
                    assert!(found == content[start..][..found.len()]);
                }
                assert_eq!(file.read_at(&mut [0], content.len() as u64).unwrap(), 0);
            });
        }
        let large = File::open(folder.path("shown/large.safetensors")).unwrap();
        (0..300).for_each(|step| large.read_exact_at(&mut [0], step << 21).unwrap());
        folder.ok("cmp in/large.safetensors shown/large.safetensors");
    });
    let peak = folder.ok(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{}/status", mounted.0.id()));
    assert!(peak.trim().parse::<u64>().unwrap() < 256 << 10, "{peak} kB");
}

#[test]
fn a_damaged_chunk_is_an_io_error_and_the_rest_still_reads() {
    let folder = Folder::new();
    let content = weights(3_000_000, 1);
    folder.write("a.safetensors", &content);
    folder.ok("weightpack compress a.safetensors; printf xx | dd of=a.safetensors.wpk bs=1 seek=2000000 conv=notrunc");
    let Some(_mounted) = mount(&folder, "a.safetensors.wpk") else { return };
    let file = File::open(folder.path("shown/a.safetensors")).unwrap();
    let mut failures = 0;
    for (number, wanted) in content.chunks(100_000).enumerate() {
        let mut found = vec![0; wanted.len()];
        match file.read_exact_at(&mut found, number as u64 * 100_000) {
            Ok(()) => assert!(found == wanted),
            Err(error) => {
                assert_eq!(error.raw_os_error(), Some(5));
                failures += 1;
            }
        }
    }
    assert!((1..=22).contains(&failures), "{failures}");
    folder.fails("cat shown/a.safetensors >/dev/null", 1, &["Input/output error"]);
    assert!(messages(&folder).contains("a.safetensors.wpk: tensor \"w\": the file is damaged"));
}

#[test]
fn a_file_that_is_replaced_underneath_is_an_io_error() {
    let folder = Folder::new();
    folder.write("other.safetensors", &weights(300_000, 9));
    folder.ok("mkdir in; cp m.safetensors in; echo 1 >in/config.json; weightpack compress in");
    let Some(_mounted) = mount(&folder, "in.wpk") else { return };
    folder
        .ok("weightpack compress other.safetensors -fo in.wpk/m.safetensors.wpk; echo 2 >in.wpk/config.json");
    folder.fails("cat shown/m.safetensors", 1, &["Input/output error"]);
    folder.fails("cat shown/config.json", 1, &["Input/output error"]);
}

#[test]
fn however_it_is_stopped_no_stale_mount_point_is_left() {
    let folder = Folder::new();
    folder.ok("weightpack compress m.safetensors");
    let unmount = "umount -l shown || fusermount3 -uz shown; :";
    for (stop, exists) in [
        ("kill -INT", false),
        ("kill -TERM", true),
        ("kill -HUP", true),
        ("kill -KILL", true),
        (unmount, true),
    ] {
        if exists {
            fs::create_dir_all(folder.path("shown")).unwrap();
        }
        let Some(mut mounted) = mount(&folder, "m.safetensors.wpk") else { return };
        let open_file = (stop != unmount).then(|| File::open(folder.path("shown/m.safetensors")).unwrap());
        folder.ok(&format!("{stop} {}", mounted.0.id()));
        mounted.0.wait().unwrap();
        let started = Instant::now();
        while is_mounted(&folder) {
            assert!(started.elapsed() < Duration::from_secs(30), "{stop}");
            std::thread::sleep(Duration::from_millis(5));
        }
        assert_eq!(
            fs::read_dir(folder.path("shown")).ok().map(Iterator::count),
            exists.then_some(0),
            "{stop}"
        );
        drop(open_file);
    }
}

#[test]
fn what_cannot_be_shown_rightly_is_refused() {
    let folder = Folder::new();
    folder.ok(
        "mkdir in; cp m.safetensors in; echo 1 >in/config.json; weightpack compress in; cp -r in.wpk edited
               echo 2 >edited/config.json; cp -r in.wpk lost; rm lost/*.wpk",
    );
    for (arguments, words) in [
        ("in.wpk in", "not empty"),
        ("in.wpk in.wpk/shown", "lies inside"),
        ("absent shown", "No such file"),
        ("m.safetensors shown", "not a weightpack archive"),
        ("edited shown", "--accept config.json"),
        ("lost shown", "it is missing"),
    ] {
        folder.fails(&format!("weightpack mount {arguments}"), 1, &[words]);
        assert!(!folder.path("shown").exists());
    }
}
