//! What each command does and prints.

use serde_json::{Value, json};
use weightpack_testkit::gpu::use_mock;

use crate::support::*;

#[test]
fn a_file_goes_there_and_back_under_the_usual_names() {
    let folder = Folder::new();
    for codec in ["auto", "zstd", "lz4"] {
        let report = folder
            .json(&format!("weightpack compress m.safetensors --codec {codec} --force --threads 2 --json"));
        assert_eq!(report["stored_bytes"], folder.read("m.safetensors.wpk").len());
        assert!(folder.ok("weightpack verify m.safetensors.wpk").starts_with("intact: 1 file, 600.1 kB"));
        folder.fails("weightpack decompress m.safetensors.wpk", 1, &["m.safetensors: it exists already"]);
        assert_eq!(folder.ok("rm m.safetensors; weightpack decompress --quiet m.safetensors.wpk"), "");
        assert!(folder.read("m.safetensors") == model());
    }
}

#[test]
fn a_folder_goes_there_and_back_under_the_usual_names() {
    let folder = Folder::new();
    folder.write("model/config.json", b"{}");
    folder.ok("ln -s ../m.safetensors model/model.safetensors; weightpack compress model/; mv model was");
    assert_eq!(folder.ok("ls model.wpk"), "config.json\nmodel.safetensors.wpk\n");
    folder.ok("weightpack verify model.wpk; weightpack decompress model.wpk/; diff -r model was; test ! -L model/*.safetensors");
    folder.ok("cd was; weightpack compress .; test -d ../was.wpk");
}

#[test]
fn info_lists_tensors_safely() {
    let folder = Folder::new();
    let text = folder.ok("weightpack compress -q m.safetensors; weightpack info m.safetensors.wpk");
    assert!(
        text.contains("format version 1") && text.contains("[300, 1000]") && text.contains(r"odd\u{1b}[2J"),
        "{text}"
    );
    let files = &folder.json("weightpack info . --json")["files"];
    assert_eq!((&files[0]["format_version"], &files[1]["format_version"]), (&Value::Null, &json!(1)));
    let tensor = &files[1]["tensors"][0];
    assert_eq!((&tensor["shape"], &tensor["codecs"][0]["codec"]), (&json!([300, 1000]), &json!("rans")));
}

#[test]
fn a_layer_blob_is_described_and_restored() {
    let (folder, mut blob) = (Folder::new(), weightpack::cuda::blob::encode(&[7; 600], 20, 30, 3).unwrap());
    folder.write("layer.bin", &blob);
    let text = folder.ok("weightpack info layer.bin");
    assert!(text.contains("layer blob") && text.contains("[20, 30]"), "{text}");
    let files =
        &folder.json("weightpack decompress -q layer.bin; weightpack info --json layer.safetensors")["files"];
    assert_eq!(files[0]["tensors"][0]["name"], "tensor");
    blob[4] += 1;
    folder.write("bad.bin", &blob);
    for command in ["info", "decompress"] {
        folder.fails(&format!("weightpack {command} bad.bin"), 1, &["bad.bin", "rows times columns is 630"]);
    }
}

#[test]
fn mistakes_are_explained() {
    let folder = Folder::new();
    folder.write("page.safetensors", b"<html>Sign in, please</html>");
    folder.fails("weightpack compress absent", 1, &["absent: No such file"]);
    folder.fails("mkfifo pipe; weightpack compress pipe", 1, &["pipe: it is not a regular file"]);
    folder.fails("weightpack verify m.safetensors", 1, &["plain safetensors file"]);
    folder.fails("weightpack decompress m.safetensors", 1, &["name the output with -o"]);
    folder.fails("weightpack info page.safetensors", 1, &["web page"]);
    folder.fails(
        "weightpack compress -q page.safetensors",
        0,
        &["warning: page.safetensors", "web page", "plain bytes"],
    );
    folder.fails("weightpack verify x --device tpu", 2, &["cuda:N"]);
    folder.fails("WEIGHTPACK_ISA=mmx weightpack doctor", 1, &["this processor has portable"]);
}

#[test]
fn bench_and_doctor_use_the_gpu_where_there_is_one() {
    let folder = Folder::new();
    let on_mock = |line: &str, settings| {
        let mut command = folder.shell(line);
        use_mock(&mut command, settings)
            .then(|| serde_json::from_str::<Value>(&succeeds(&mut command)).unwrap())
    };
    let Some(bench) = on_mock("weightpack bench m.safetensors --json", &[]) else { return };
    assert_eq!((&bench["device"], &bench["bytes_compared"]), (&json!("cuda:0"), &json!(600_001)));
    let doctor = on_mock("weightpack doctor --json", &[]).unwrap();
    assert_eq!(
        (&doctor["gpus"][1]["name"], &doctor["gpus"][1]["problem"]),
        (&json!("Mock GPU"), &Value::Null)
    );

    let old = &[("MOCK_CUDA_OLD", "1")];
    let bench = on_mock("weightpack bench m.safetensors --json", old).unwrap();
    assert!(bench["device"] == "cpu" && bench["why_no_gpu"].as_str().unwrap().contains("too old"));
    assert!(
        on_mock("weightpack doctor --json", old).unwrap()["missing"].as_str().unwrap().contains("too old")
    );
    assert_eq!(folder.names(), ["m.safetensors"]);
}

#[test]
fn the_cpu_needs_no_driver_and_the_gpu_never_falls_back() {
    let folder = Folder::new();
    let cpu_work = "weightpack compress m.safetensors; weightpack verify *.wpk; weightpack bench --device cpu m.safetensors";
    let loaded = fails(folder.shell(cpu_work).env("LD_DEBUG", "libs"), 0, &[]);
    assert!(!loaded.contains("libcuda"));
    for line in
        ["weightpack decompress *.wpk -o out", "weightpack verify *.wpk", "weightpack bench m.safetensors"]
    {
        let message =
            fails(folder.shell(&format!("{line} --device cuda")).env("CUDA_VISIBLE_DEVICES", ""), 1, &[]);
        assert!(message.contains("no NVIDIA driver") || message.contains("no CUDA device"), "{message}");
    }
    assert_eq!(folder.names(), ["m.safetensors", "m.safetensors.wpk"]);
}

#[test]
fn info_describes_the_shards_of_an_index() {
    let folder = Folder::new();
    folder.write("in/any.json", br#"{"weight_map": {"w": "sub/m.safetensors"}}"#);
    folder.ok("mkdir in/sub; weightpack compress m.safetensors -o in/sub/m.safetensors.wpk; ln -s in latest");
    for line in
        ["weightpack info in/any.json", "weightpack info latest/any.json", "cd in; weightpack info any.json"]
    {
        assert!(folder.ok(line).contains("sub/m.safetensors.wpk"), "{line}");
    }
}
