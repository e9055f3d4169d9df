//! The check for module cycles, on the crates that it holds. The main crate's own tests hold its layers.

use std::fs;
use std::path::Path;

use tempfile::TempDir;
use weightpack_testkit::modules::{assert_layers, assert_no_cycles};

#[test]
fn the_crates_have_no_module_cycles() {
    for name in ["weightpack-cli", "weightpack-cuda", "weightpack-dct"] {
        assert_no_cycles(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src"));
    }
}

/// A crate in which `high` imports `low`, and `low::inner` has this text.
fn crate_with(inner: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("low")).unwrap();
    for (name, text) in [
        ("lib.rs", "mod high; mod low; pub use high::{self as upper, Thing as Renamed};"),
        ("high.rs", "use crate::low; pub struct Thing;"),
        ("low/mod.rs", "mod inner;"),
        ("low/inner.rs", inner),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

#[test]
fn comments_and_strings_are_not_imports() {
    let folder = crate_with("// crate::high\nconst A: (char, &str) = ('\"', \"\\\" use crate::high;\");");
    assert_no_cycles(&folder);
    assert_layers(&folder, &["low", "high"]);
}

#[test]
#[should_panic(expected = "high imports low\nlow imports high")]
fn a_cycle_through_a_re_export_is_found() {
    assert_no_cycles(crate_with("use crate::{low, Renamed};"));
}

#[test]
#[should_panic(expected = "low::inner imports high")]
fn an_upward_path_in_an_expression_is_found() {
    assert_layers(crate_with("fn f() { let _ = super::super::upper::Thing; }"), &["low", "high"]);
}
