//! Models of more shards than a process may have files open.

use weightpack_testkit::samples::{BF16, safetensors};

use crate::support::*;

const SHARDS: u64 = 150;
/// This sets the hard limit too, so the command cannot raise it.
const LIMIT: &str = "ulimit -n 64";

#[test]
fn they_pack_restore_list_and_serve_as_a_base() {
    let folder = Folder::new();
    let mut weight_map = serde_json::Map::new();
    for number in 1..=SHARDS {
        let file = format!("model-{number:05}-of-{SHARDS:05}.safetensors");
        let name = format!("t{number}");
        let shard = safetensors(&[(&name, "BF16", &[20_000], &BF16.values(20_000, number))]);
        folder.write(&format!("m/{file}"), &shard);
        weight_map.insert(name, file.into());
    }
    let index = serde_json::json!({ "weight_map": weight_map }).to_string();
    folder.write("m/model.safetensors.index.json", index.as_bytes());

    folder.ok(&format!("{LIMIT}; weightpack compress m; weightpack verify m.wpk"));
    let info = folder.json(&format!("{LIMIT}; weightpack info --json m.wpk"));
    assert_eq!(info["files"].as_array().unwrap().len() as u64, SHARDS);
    let report = folder.json(&format!("{LIMIT}; weightpack compress m --base m.wpk -o d --json"));
    assert_eq!(report["bytes_from_base"], SHARDS * 40_000);
    folder.ok(&format!("{LIMIT}; weightpack convert m.wpk -o one.wpk; weightpack diff one.wpk m"));
    folder.ok(&format!("{LIMIT}; weightpack decompress d --base m -o back; diff -r m back"));
}
