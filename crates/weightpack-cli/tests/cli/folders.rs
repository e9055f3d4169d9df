//! The flags for folders, lossy outputs with default names, and stray HCT files.

use weightpack_testkit::samples::{BF16, safetensors};

use crate::support::*;

/// A folder with `in/model.safetensors`, whose matrix is large enough to be rounded.
fn with_model() -> Folder {
    let folder = Folder::new();
    folder
        .write("in/model.safetensors", &safetensors(&[("w", "BF16", &[256, 256], &BF16.values(1 << 16, 1))]));
    folder.write("in/config.json", b"{}");
    folder
}

#[test]
fn a_refusal_names_the_flag_that_gets_past_it() {
    let folder = with_model();
    folder.fails(
        "echo 1 >key; ln -s ../key in/notes; weightpack compress in",
        1,
        &["in/notes", "--follow-links"],
    );
    folder.ok("weightpack compress in --follow-links; echo '{\"a\": 1}' >in.wpk/config.json");
    for command in ["verify in.wpk", "decompress in.wpk -o out"] {
        folder.fails(&format!("weightpack {command}"), 1, &["has changed", "--accept config.json"]);
        folder.ok(&format!("weightpack {command} --accept config.json"));
    }
    folder.ok("cmp in.wpk/config.json out/config.json; cmp key out/notes");
    folder.fails("weightpack verify in.wpk/model.safetensors.wpk --accept x", 1, &["only in a folder"]);
    folder.fails("weightpack verify in.wpk --fragments 1", 1, &["holds no HCT file"]);
    folder.fails("weightpack compress m.safetensors --device cuda", 1, &["runs on the CPU"]);
    folder.fails("weightpack compress m.safetensors --codec hct --best", 1, &["best mode", "HCT"]);
}

#[test]
fn lossy_weights_replace_exact_ones_only_where_the_output_is_named() {
    for (source, flags, extension) in [
        ("in/model.safetensors", "--bits 4", "wpk"),
        ("in", "--bits 4", "wpk"),
        ("in/model.safetensors", "--codec hct", "hct"),
        ("in", "--codec hct", "hct"),
    ] {
        let folder = with_model();
        let exact = folder.read("in/model.safetensors");
        let lossy = format!("{source}.{extension}");
        folder.ok(&format!("weightpack compress {source} -o exact; mv exact {lossy}"));
        folder.fails(&format!("weightpack compress -f {source} {flags}"), 1, &["it is exact", "-o"]);
        folder.ok(&format!(
            "weightpack compress -f {source} {flags} -o {lossy}; weightpack compress -f {source} {flags}"
        ));
        assert!(folder.ok(&format!("weightpack info {lossy}")).contains("\nlossy: "));

        folder.fails(&format!("weightpack decompress -f {lossy}"), 1, &["it is exact", "-o"]);
        assert!(folder.read("in/model.safetensors") == exact);
        folder.ok(&format!("weightpack decompress -f {lossy} -o {source}; weightpack decompress -f {lossy}"));
        assert!(folder.json("weightpack info --json in/model.safetensors")["files"][0]["lossy"].is_string());
    }
}

#[test]
fn a_stray_hct_file_changes_nothing_for_its_folder() {
    let folder = with_model();
    folder.ok("weightpack compress in/model.safetensors --codec hct -o in/x.hct; echo damaged >in/y.hct");
    folder.fails("weightpack verify in", 1, &["holds no weightpack archive"]);
    let text = folder.ok("weightpack info in");
    assert!(text.starts_with("3 files: ") && text.contains("in/model.safetensors: "), "{text}");
    folder.ok("weightpack decompress in -o copy; diff -r in copy");
    folder.ok("weightpack compress in; weightpack verify in.wpk; weightpack decompress in.wpk -o out; diff -r in out");
}

#[test]
fn a_folder_of_hct_is_decoded_with_or_without_its_manifest() {
    let folder = with_model();
    folder.ok("weightpack compress in --codec hct; weightpack decompress in.hct -o first; cp -r in.hct bare");
    folder.ok("rm bare/.weightpack-manifest; weightpack decompress bare -o second; diff -r first second");
    assert_eq!(
        folder.json("weightpack info --json second")["files"][0]["tensors"][0]["codecs"][0]["codec"],
        "plain"
    );
    folder.ok(
        "weightpack compress -f in/model.safetensors --codec hct --retention 0.2 -o in.hct/model.safetensors",
    );
    folder.fails("weightpack verify in.hct", 1, &["model.safetensors", "has changed"]);
}
