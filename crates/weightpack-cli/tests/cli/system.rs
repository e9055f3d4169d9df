//! Permissions, limits and signals.

use std::fs::File;
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use weightpack_testkit::samples::safetensors_header;

use crate::support::*;

/// Writes a model of zeros that takes no room on the disk.
fn sparse_model(folder: &Folder, len: u64) {
    let header = safetensors_header(&[("w", "U8", &[len], len)]);
    let mut file = File::create(folder.path("big.safetensors")).unwrap();
    file.write_all(&header).and_then(|()| file.set_len(header.len() as u64 + len)).unwrap();
}

#[test]
fn new_files_follow_the_umask_and_replaced_ones_keep_their_mode() {
    let folder = Folder::new();
    let modes = folder.ok("mkdir in; cp m.safetensors in
        for mask in 022 077; do umask $mask; weightpack compress -q m.safetensors -o $mask; weightpack compress -q in -o d$mask; done
        cp 077 kept; chmod 640 kept d022/*; weightpack compress -qf m.safetensors -o kept; weightpack compress -qf in -o d022
        stat -c %a 022 077 kept d022 d022/* d077 d077/*");
    assert_eq!(Vec::from_iter(modes.lines()), ["644", "600", "640", "755", "640", "700", "600"]);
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
fn an_interrupt_keeps_the_earlier_file() {
    let folder = Folder::new();
    sparse_model(&folder, 1 << 40);
    folder.write("out", b"earlier");
    for (line, signal) in [("compress", "INT"), ("compress", "TERM"), ("zstd", "INT")] {
        let mut command = folder.shell(&format!("exec weightpack {line} big.safetensors -fo out"));
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        while folder.names().len() < 4 {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(5));
        }
        folder.ok(&format!("kill -{signal} {}", child.id()));
        assert_eq!(child.wait().unwrap().code(), Some(130));
        assert_eq!(folder.names(), ["big.safetensors", "m.safetensors", "out"]);
        assert_eq!(folder.read("out"), b"earlier");
    }
}

#[test]
fn a_file_larger_than_the_memory_limit_packs() {
    let folder = Folder::new();
    sparse_model(&folder, 2 << 30);
    let report = folder.json("ulimit -d 131072; weightpack compress -q --threads 8 big.safetensors; weightpack verify --threads 8 --json *.wpk");
    assert!(report["bytes"].as_u64().unwrap() > 2 << 30);
}
