//! What scripts give zstd(1) beyond the everyday flags, compared with the real program where it has an answer.

use weightpack_testkit::skip;

use crate::support::*;

/// A folder of texts, of a tree, and of compressed files of several forms.
fn sample() -> Folder {
    let folder = Folder::new();
    folder.ok(
        r"rm m.safetensors; seq 100000 >a; echo hi >hi; printf x >x; : >empty; mkdir -p d/e o; seq 5 >d/x; seq 9 >d/e/y
        echo z >d/e/z.gz; ln -s ../a d/link; weightpack zstd -qc a >a.zst; weightpack zstd --no-check <a >b.zst
        printf 'P*M\x18\x03\0\0\0abc' | cat - a.zst a.zst >c.zst; head -c 100 a.zst >cut.zst; weightpack zstd -q hi",
    );
    folder
}

/// Each line is a script in which `z` is the program. `files` shows which files there are.
const SCRIPTS: &[&str] = &[
    "z -l a.zst",
    "z -l a.zst b.zst c.zst hi.zst",
    "z --list a.zst c.zst",
    "z -lv a.zst b.zst c.zst hi.zst | grep -v Collet",
    "z -l cut.zst >/dev/null",
    "z -l a >/dev/null",
    "z -l empty >/dev/null",
    "z -l <a.zst",
    "z -dcf hi x a.zst a | cksum",
    "cat c.zst hi | z -df | cksum",
    "cat hi.zst x | z -dcf",
    "z -dcf empty",
    "z -dcf cut.zst >/dev/null",
    "z -dc hi",
    "z -tf hi",
    "z -df hi -o out; files",
    "z -d --pass-through hi -o out; cat out",
    "z -dcf --no-pass-through hi",
    "z d; files",
    "z -r d; files",
    "z -rf d; files",
    "z -r o",
    "z -r --rm d; z -dr --rm d; files; cat d/x",
    "z -r d --exclude-compressed --output-dir-flat o; files",
    "z -r d --output-dir-mirror m; z -dr m/d --output-dir-mirror=n; files; cat n/m/d/e/y",
    "z d/../a --output-dir-mirror m",
    "z -d a.zst hi.zst --output-dir-flat=o; files",
    "printf 'x\\nd/x\\n' >list; z --filelist list; files",
    "z -t --memory=100KB a.zst",
    "z -t -M1MiB a.zst && z -t --memlimit=2048MB b.zst",
    "z --stream-size=3 <hi >out; zstd -lv out | grep Decompressed",
    "z --stream-size=2 <hi >/dev/null",
    "z --no-content-size -c a >out; zstd -lv out | grep -c Decompressed",
    "z --no-check -C -c a >out; zstd -lv out | grep Check",
    "z -c --adapt -B1M a | zstd -d | cksum",
    "z -c --single-thread --size-hint=9K --no-sparse --format=zstd --no-progress a | zstd -d | cksum",
    "z -cv --rsyncable -T2 --progress a | zstd -d | cksum",
    "ZSTD_CLEVEL=x ZSTD_NBTHREADS=2 z <hi | zstd -d",
    "z -qq absent 2>&1",
    "z --patch-from=a -D a hi",
    "z -22 -c <a >out; zstd -lv out | grep Window",
    "z --ultra -20 -c <a >out; zstd -lv out | grep Window; zstd -dc out | cksum",
    "head -c 50000 a >s; z --train -B1000 s --maxdict=4096 --dictID=9; zstd -D dictionary hi -fo out; zstd -lv out | grep Dict",
    "z --train hi x || ls",
    "sed 50000d a >new; z --patch-from=a new -o p; (($(wc -c <p) < 2000)) && zstd -dc --patch-from=a p | cksum",
];

#[test]
fn scripts_get_what_the_real_program_gives() {
    let folder = sample();
    if !folder.shell("command -v zstd").output().unwrap().status.success() {
        return skip("zstd is not installed");
    }
    let mut differences = Vec::new();
    for script in SCRIPTS {
        let [ours, real] = ["weightpack zstd", "zstd"].map(|program| {
            let copy = tempfile::tempdir().unwrap();
            let line = format!(
                "cp -a . {0:?}; cd {0:?}; set +e; z() {{ {program} \"$@\"; }}; files() {{ echo $?; find . | sort; }}\n{script}",
                copy.path()
            );
            let output = folder.shell(&line).output().unwrap();
            (output.status.success(), String::from_utf8_lossy(&output.stdout).into_owned())
        });
        if ours != real {
            differences.push(format!("{script}\n  ours: {ours:?}\n  real: {real:?}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    folder.ok(
        "sed 9d a >new; zstd -q --patch-from=a new -o p; weightpack zstd -dc --patch-from a p | cmp - new",
    );
}

#[test]
fn the_environment_sets_the_level_unless_a_flag_does() {
    let folder = sample();
    for (variable, flags, level) in [("9", "", 9), ("-4", "", -4), ("9", "-1", 1), ("high", "", 3)] {
        folder.ok(&format!("ZSTD_CLEVEL={variable} weightpack zstd {flags} --no-check -fo out a"));
        assert!(folder.read("out") == weightpack_zstd::compress(&folder.read("a"), level), "{variable}");
    }
}

#[test]
fn versions_summaries_and_progress_are_printed_when_asked_for() {
    let folder = sample();
    assert_eq!(folder.ok("weightpack zstd -qV").trim(), env!("CARGO_PKG_VERSION"));
    assert_eq!(folder.ok("weightpack zstd <a 2>&1 >/dev/null"), "");
    assert!(folder.ok("weightpack zstd -v <a 2>&1 >/dev/null").contains("588.9 kB ->"));
    assert!(folder.ok("weightpack zstd --progress -c a 2>&1 >/dev/null").contains("of 588.9 kB"));
}

#[test]
fn another_compressed_format_is_not_passed_off_as_content() {
    let folder = sample();
    folder.write("a.gz", b"\x1f\x8b\x08\0\0\0\0\0");
    folder.fails("weightpack zstd -dcf a.gz", 1, &["a.gz", "not with Zstandard"]);
}

#[test]
fn no_flags_together_lose_a_file() {
    let folder = sample();
    folder.fails("weightpack zstd -f --rm x d/x --output-dir-flat o", 1, &["d/x: another source"]);
    assert_eq!(folder.ok("weightpack zstd -dc o/x.zst; head -n 1 d/x"), "x1\n");
    folder.fails("weightpack zstd -f --patch-from=a hi -o a", 1, &["the reference"]);
    folder.ok("weightpack zstd -f --rm --patch-from=a a; weightpack zstd -dc --patch-from=a a.zst | cmp - a");
    folder.fails("weightpack zstd -t --patch-from=d/x a.zst", 1, &["a.zst"]);
    folder.fails("truncate -s 1G big; weightpack zstd --patch-from=big hi -o p", 1, &["big", "under 1 GiB"]);
}

#[test]
fn a_private_folder_is_mirrored_as_one() {
    let folder = sample();
    let modes = folder.ok("umask 022; chmod 700 d/e; chmod 755 d; weightpack zstd -qr d --output-dir-mirror m/n; stat -c %a m/n/d m/n/d/e");
    assert_eq!(modes, "755\n700\n");
}

#[test]
fn an_output_is_as_private_as_its_sources_and_has_no_special_bits() {
    let folder = Folder::new();
    folder.ok("weightpack zstd -q m.safetensors -o program.zst; chmod 6750 program.zst; weightpack zstd -dq program.zst
               for n in $(seq 20); do echo \"a record of the user number $n\" >sample-$n; done; chmod 600 sample-1
               weightpack zstd -q --train sample-* -o dictionary; weightpack zstd -q sample-1 sample-2 -o both.zst");
    assert_eq!(folder.ok("stat -c %a program dictionary both.zst"), "750\n600\n600\n");
}

#[test]
fn a_base_is_neither_replaced_nor_removed() {
    let folder = Folder::new();
    // Its name keeps this difference out of the search for archives.
    folder.ok("cp m.safetensors same; weightpack compress same --base m.safetensors -o same.delta; echo text >other");
    let words = ["same.delta is a difference from it"];
    folder.fails("weightpack zstd -f other -o m.safetensors", 1, &words);
    folder.fails("weightpack zstd --rm m.safetensors", 1, &words);
    folder.ok("weightpack verify same.delta; rm same.delta; weightpack zstd --rm m.safetensors");
}

#[test]
fn tiny_samples_count_for_the_memory_that_they_take() {
    let output = Folder::new().ok("weightpack zstd --train -B16 -M64KB m.safetensors -o dictionary 2>&1");
    assert!(output.contains("from 1024 samples"), "{output}");
}
