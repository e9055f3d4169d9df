//! The crate's top modules, each of which imports only those before it. `docs/architecture.md` says what each is for.

use weightpack_testkit::modules::assert_layers;

const LAYERS: [&str; 15] = [
    "address",
    "error",
    "progress",
    "dtype",
    "workers",
    "io",
    "archive",
    "formats",
    "checkpoint",
    "options",
    "report",
    "load",
    "pack",
    "resident",
    "commands",
];

#[test]
fn no_module_imports_a_later_layer() {
    assert_layers("src", &LAYERS);
}
