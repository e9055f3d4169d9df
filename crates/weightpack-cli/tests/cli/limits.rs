//! The documented limits. Each refusal must come within little memory and processor time.

use twox_hash::XxHash3_64;
use weightpack_testkit::samples::safetensors;

use crate::support::*;

const CAPS: &str = "ulimit -d 131072 -t 20";

#[track_caller]
fn refused(folder: &Folder, line: &str, words: &[&str]) {
    folder.fails(&format!("{CAPS}; weightpack {line}"), 1, words);
}

/// The sound header of an archive that is all index.
fn archive_header(index_len: u64, source_len: u64) -> Vec<u8> {
    let lengths = [64 + index_len, 64, source_len].map(u64::to_le_bytes);
    let header = [b"\x89WPK\x01\0\0\0", lengths.as_flattened(), &[0; 24]].concat();
    [&header[..], &XxHash3_64::oneshot(&header).to_le_bytes()].concat()
}

#[test]
fn an_archive_is_limited_in_its_index_and_its_content() {
    let folder = Folder::new();
    folder.write_sparse("index.wpk", &archive_header((1 << 30) + 1, 0), (1 << 30) + 1);
    folder.write("content.wpk", &archive_header(0, (8 << 40) + 1));
    for command in ["info", "verify", "decompress"] {
        refused(&folder, &format!("{command} index.wpk"), &["index.wpk: its index", "limit of 1 GiB"]);
        refused(&folder, &format!("{command} content.wpk"), &["content.wpk: its content", "limit of 8 TiB"]);
    }
    // What could not be read is never written.
    if !folder.shell("truncate -s 8193G long").output().unwrap().status.success() {
        return weightpack_testkit::skip_for_hardware("the file system has no files of 8 TiB");
    }
    refused(&folder, "compress long", &["long: its content", "limit of 8 TiB"]);
}

#[test]
fn headers_and_shard_indexes_are_limited() {
    let folder = Folder::new();
    folder.write_sparse("long.safetensors", &[&100_000_001u64.to_le_bytes()[..], b"{"].concat(), 100_000_000);
    refused(&folder, "info long.safetensors", &["long.safetensors: its header", "limit of 100000000"]);
    folder.write_sparse("long/model.safetensors.index.json", b"{", 256 << 20);
    refused(&folder, "compress m.safetensors --base long", &["index.json: ", "at most 256 MiB"]);

    let deep = |start: &str| start.to_owned() + &"[".repeat(5_000_000);
    for start in [r#"{"w":{"shape":"#, r#"{"w":{"other":"#, r#"{"__metadata__":"#] {
        let json = deep(start);
        folder.write("deep.safetensors", &[&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat());
        refused(&folder, "info deep.safetensors", &["deep.safetensors: ", "malformed"]);
    }
    folder.write("deep/model.safetensors.index.json", deep(r#"{"metadata":"#).as_bytes());
    refused(&folder, "compress m.safetensors --base deep", &["index.json: not a valid shard index"]);
}

#[test]
fn other_containers_are_limited_in_tensors_and_nesting() {
    let folder = Folder::new();
    let gguf = |tensors: u64, keys: u64| {
        [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes()].concat()
    };
    folder.write_sparse("many.gguf", &gguf((1 << 18) + 1, 0), 1 << 30);
    refused(&folder, "info many.gguf", &["many.gguf: ", "262144"]);
    let array_of_one_array = b"\x09\0\0\0\x01\0\0\0\0\0\0\0";
    let key = b"\x01\0\0\0\0\0\0\0k\x09\0\0\0";
    folder.write("deep.gguf", &[&gguf(0, 1)[..], key, &array_of_one_array.repeat(100_000)].concat());
    refused(&folder, "info deep.gguf", &["deep.gguf: ", "limit"]);
    // Past a limit, a file is still archived.
    folder.fails(&format!("{CAPS}; weightpack compress deep.gguf"), 0, &["limit", "plain bytes"]);
}

#[test]
fn frames_are_limited_in_their_window_and_their_declared_output() {
    let folder = Folder::new();
    let frame = |descriptor: &[u8], content: &[u8]| {
        let block = ((content.len() as u32) << 3 | 1).to_le_bytes();
        [b"\x28\xb5\x2f\xfd", descriptor, &block[..3], content].concat()
    };
    let model = safetensors(&[("w", "U8", &[1], &[7])]);
    folder.write("wide.zst", &frame(&[0, 22 << 3], &model));
    for command in ["decompress", "info", "zstd -d"] {
        refused(&folder, &format!("{command} wide.zst"), &["wide.zst: ", "window"]);
    }
    folder.write("long.zst", &frame(&[&[0xc0, 0], &(1u64 << 50).to_le_bytes()[..]].concat(), &model));
    for command in ["decompress", "zstd -d"] {
        refused(&folder, &format!("{command} long.zst"), &["long.zst: "]);
    }
    let header = weightpack_testkit::samples::safetensors_header(&[("w", "U8", &[1 << 40], 1 << 40)]);
    folder.write("claims.safetensors.zst", &frame(&[0, 0], &header));
    refused(&folder, "info claims.safetensors.zst", &["claims.safetensors.zst: "]);
    assert!(folder.names().iter().all(|name| name.ends_with(".zst") || name == "m.safetensors"));
}

#[test]
fn empty_lz4_frames_cost_no_more_than_their_bytes() {
    let folder = Folder::new();
    // A frame with blocks of 4 MiB, and a legacy one with blocks of 8 MiB.
    folder.write("empty.lz4", &b"\x04\x22\x4d\x18\x60\x70\x73\0\0\0\0\x02\x21\x4c\x18".repeat(200_000));
    assert_eq!(folder.json(&format!("{CAPS}; weightpack verify --json empty.lz4"))["bytes"], 0);
}

#[test]
fn a_file_larger_than_the_memory_limit_packs() {
    let folder = Folder::new();
    folder.write_zero_model("big.safetensors", 2 << 30);
    let report = folder.json("ulimit -d 131072; weightpack compress -q --threads 8 big.safetensors; weightpack verify --threads 8 --json *.wpk");
    assert!(report["bytes"].as_u64().unwrap() > 2 << 30);
}
