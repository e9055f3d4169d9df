//! Which of a folder's files are its model.

use std::path::PathBuf;

use weightpack::{Checkpoint, Folder};

use super::{INDEX, MANIFEST, Scratch, shard};
use crate::support::*;

/// The tensors that load, or words of the refusal.
type Outcome<'a> = Result<&'a str, &'a [&'a str]>;

/// Checks the folder `in`, plain and packed.
#[track_caller]
fn assert_loads(scratch: &Scratch, expected: Outcome<'_>) {
    let _ = std::fs::remove_dir_all(scratch.at("packed"));
    scratch.compress("in", "packed").unwrap();
    for folder in ["in", "packed"] {
        match expected {
            Ok(tensors) => assert_eq!(scratch.load(folder).unwrap(), tensors),
            Err(words) => assert_says(scratch.load(folder), words),
        }
    }
}

#[test]
fn the_main_model_loads_or_the_rivals_are_named() {
    // Each file has the tensor `a`, whose value is the file's place in the list. Its format goes by its content.
    let cases: [(&[&str], Outcome<'_>); 15] = [
        (&["model.safetensors", "model.fp16.safetensors", "consolidated.safetensors"], Ok("a0")),
        (&["model.safetensors", "pytorch_model.bin", "training_args.bin", "m.gguf"], Ok("a0")),
        (&["pytorch_model.bin", "model.fp16.safetensors", "training_args.bin"], Ok("a0")),
        (&["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"], Ok("a0")),
        (&["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.non_ema.safetensors"], Ok("a0")),
        (&["model.safetensors-00001-of-00001.safetensors", "._model.safetensors"], Ok("a0")),
        (&["model.fp16.safetensors"], Ok("a0")),
        (&["pytorch_model.bin", "value_head.safetensors"], Err(&["pytorch_model.bin", "value_head"])),
        (&["model.fp16.safetensors", "model.bf16.safetensors"], Err(&["fp16", "bf16"])),
        (&["m.Q4.gguf", "m.Q8.gguf"], Err(&["several models", "m.Q4.gguf", "m.Q8.gguf"])),
        (&["m.safetensors", "m-1-of-1.safetensors"], Err(&["both whole and in shards"])),
        (&["model.pt", "head.safetensors"], Err(&["model.pt", "head.safetensors"])),
        (&["model.gguf", "head.safetensors"], Err(&["model.gguf", "head.safetensors"])),
        (&["model.safetensors", "model.onnx"], Ok("a0")),
        (&["training_args.bin"], Err(&["holds no safetensors"])),
    ];
    for (files, expected) in cases {
        let scratch = Scratch::new();
        for (value, name) in files.iter().enumerate() {
            scratch.weights(&format!("in/{name}"), "a", value as u8);
        }
        assert_loads(&scratch, expected);
    }
}

#[test]
fn a_variants_index_does_not_hide_the_main_file() {
    for (stem, expected) in [("diffusion_pytorch_model", Ok("a1")), ("vae", Err(&["several models"][..]))] {
        let scratch = Scratch::new();
        let variant = format!("{stem}.fp16-00001-of-00001.safetensors");
        scratch.weights(&format!("in/{stem}.safetensors"), "a", 1);
        scratch.weights(&format!("in/{variant}"), "a", 2);
        scratch.index(&format!("in/{stem}.safetensors.index.fp16.json"), &[("a", &variant)]);
        assert_loads(&scratch, expected);
    }
}

#[test]
fn an_imperfect_index_leaves_no_weights_out() {
    let scratch = Scratch::new();
    let [first, second, third] = [1, 2, 3].map(|number| shard(number, 3));
    let index = format!("in/{INDEX}");
    scratch.weights(&format!("in/{first}"), "ab", 1);
    scratch.weights(&format!("in/{second}"), "bc", 2);
    scratch.weights(&format!("in/{third}"), "d", 3);
    for (files, expected) in [
        (&[("b", &*second), ("a", &first)][..], Ok("a1 b2 c2 d3")),
        (&[("b", &first), ("a", &third)], Ok("a1 b1 c2 d3")),
        (&[("a", &first), ("c", &second)], Err(&["\"b\"", "also in"][..])),
        (&[("b", &first), ("e", &third)], Err(&["\"e\"", "no such tensor"])),
    ] {
        scratch.index(&index, files);
        assert_loads(&scratch, expected);
    }
    scratch.weights("in/model.safetensors", "z", 9);
    assert_loads(&scratch, Ok("z9"));
    scratch.weights("in/extra.safetensors", "y", 8);
    scratch.index(&index, &[("z", "model.safetensors"), ("y", "extra.safetensors")]);
    assert_loads(&scratch, Ok("y8 z9"));
}

#[test]
fn a_file_and_its_archive_must_agree() {
    let source = one_tensor(700_000, 1);
    let mut other = source.clone();
    other[1_200_000] ^= 1;
    let zstd = |bytes: &[u8]| weightpack_zstd::compress(bytes, 1);
    type Encode<'a> = &'a dyn Fn(&[u8]) -> Vec<u8>;
    let forms: [(&str, Encode<'_>); 3] = [("", &<[u8]>::to_vec), (".wpk", &pack), (".zst", &zstd)];
    for (first, second) in [(0, 1), (0, 2), (1, 2)] {
        let scratch = Scratch::new();
        let [first, second] =
            [first, second].map(|at| (format!("in/model.safetensors{}", forms[at].0), forms[at].1));
        scratch.write(&first.0, first.1(&source));
        scratch.write(&second.0, second.1(&source));
        assert!(load_all(None, &Checkpoint::open(scratch.at("in")).unwrap()).unwrap() == oracle(&source));
        scratch.decompress("in", "out").unwrap();
        assert!(scratch.read("out/model.safetensors") == source);
        for bytes in [&other[..], &source[..source.len() - 1]] {
            scratch.write(&second.0, second.1(bytes));
            assert_says(scratch.load("in"), &[&first.0, &second.0, "differ"]);
            if second.0.ends_with("wpk") {
                assert_says(scratch.decompress("in", "out"), &[&first.0, &second.0, "differ"]);
            }
        }
    }
}

#[test]
fn a_folder_shows_its_original_names_and_notices_a_change() {
    let scratch = Scratch::new();
    scratch.sharded("in", &["a", "b"], 1);
    scratch.write("in/config.json", "{}");
    scratch.write("in/train.log", "1");
    scratch.compress("in", "packed").unwrap();
    scratch.remove(&format!("packed/{}.wpk", shard(2, 2)));

    let folder = Folder::open(scratch.at("packed")).unwrap();
    let names = ["config.json", &shard(1, 2), &shard(2, 2), INDEX, "train.log"];
    assert_eq!(folder.names().unwrap(), names.map(PathBuf::from));
    assert_eq!(folder.stored(shard(1, 2)).unwrap(), scratch.at(&format!("packed/{}.wpk", shard(1, 2))));
    assert_says(folder.stored(shard(2, 2)), &["missing", MANIFEST]);
    assert_says(folder.read("../in/config.json"), &["outside"]);
    assert_eq!([folder.read("config.json").unwrap(), folder.read("train.log").unwrap()], [&b"{}"[..], b"1"]);
    scratch.write("packed/train.log", "12");
    folder.check_unchanged().unwrap();
    scratch.write("packed/adapter_config.json", "{}");
    assert_says(folder.check_unchanged(), &["adapter_config.json", "changed"]);
    scratch.remove("packed/adapter_config.json");
    scratch.write("packed/config.json", "{ }");
    assert_says(folder.check_unchanged(), &["/config.json", "changed"]);
}

/// One part of a split GGUF model, with one tensor of I8.
fn gguf_part(number: u16, count: u16, tensor: &str) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let mut file = [&b"GGUF\x03\0\0\0"[..], &1u64.to_le_bytes(), &3u64.to_le_bytes()].concat();
    for (key, value) in [("split.no", number), ("split.count", count), ("split.tensors.count", count)] {
        file.extend([&text(key)[..], &2u32.to_le_bytes(), &value.to_le_bytes()].concat());
    }
    file.extend(
        [&text(tensor)[..], &1u32.to_le_bytes(), &32u64.to_le_bytes(), &24u32.to_le_bytes(), &[0; 8]]
            .concat(),
    );
    file.resize(file.len().next_multiple_of(32), 0);
    file.extend([number as u8; 32]);
    file
}

#[test]
fn a_split_gguf_model_loads_whole_or_not_at_all() {
    let scratch = Scratch::new();
    let part = |number: u16| format!("m-{number:05}-of-00003.gguf");
    for (number, tensor) in (0..).zip(["a", "b", "c"]) {
        scratch.write(&format!("in/{}", part(number + 1)), gguf_part(number, 3, tensor));
    }
    assert_loads(&scratch, Ok("a0 b1 c2"));
    let paths = ["in".into(), format!("in/{}", part(1)), format!("in/{}", part(3))];
    for path in paths.iter().chain([&format!("packed/{}.wpk", part(2))]) {
        assert_eq!(scratch.load(path).unwrap(), "a0 b1 c2");
    }
    scratch.write(&format!("in/{}", part(2)), gguf_part(0, 3, "b"));
    paths.iter().for_each(|path| assert_says(scratch.load(path), &[&part(2), "does not make it part 2"]));
    scratch.remove(&format!("in/{}", part(2)));
    paths.iter().for_each(|path| assert_says(scratch.load(path), &[&part(2)]));

    scratch.write("renamed/m.gguf", gguf_part(0, 3, "a"));
    assert_says(scratch.load("renamed/m.gguf"), &["part 1 of 3"]);
    assert_says(scratch.load("renamed"), &["part 1 of 3"]);
    assert_says(Checkpoint::from_source("bytes", gguf_part(0, 3, "a")), &["part 1 of 3"]);
}
