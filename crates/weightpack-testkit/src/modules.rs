//! Which of a crate's modules import which, read from its source.
//!
//! It follows every path that starts with `crate` or `super`, through any re-exports, to the file that defines the
//! item. Comments and a file's unit tests do not count.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A path within a crate, as its segments. The crate's root is empty.
type ItemPath = Vec<String>;

#[derive(Default)]
struct Module {
    /// The names that its `use` declarations bind, and the paths that they stand for.
    bindings: BTreeMap<String, ItemPath>,
    mentions: Vec<ItemPath>,
}

/// Panics if a top module imports from one that comes later in `layers`, or is not listed there.
pub fn assert_layers(source: impl AsRef<Path>, layers: &[&str]) {
    let rank = |module: &ItemPath| {
        let found = layers.iter().position(|layer| *layer == module[0]);
        found.unwrap_or_else(|| panic!("the module {} is in no layer", module[0]))
    };
    let mut upward = Vec::new();
    for (from, to) in imports(source.as_ref()) {
        if !from.is_empty() && !to.is_empty() && rank(&from) < rank(&to) {
            upward.push(format!("{} imports {}", from.join("::"), to.join("::")));
        }
    }
    assert!(upward.is_empty(), "these imports are from a higher layer:\n{}", upward.join("\n"));
}

/// Panics if modules that have the same parent import each other, directly or not. Each counts with its descendants.
pub fn assert_no_cycles(source: impl AsRef<Path>) {
    let mut edges = BTreeSet::new();
    for (from, to) in imports(source.as_ref()) {
        let common = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
        if common < from.len() && common < to.len() {
            edges.insert((from[..=common].join("::"), to[..=common].join("::")));
        }
    }
    // An edge in a cycle has one before it and one after it. Removing all others leaves the cycles.
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| {
            before.iter().any(|(_, end)| end == from) && before.iter().any(|(start, _)| start == to)
        });
        if edges == before {
            break;
        }
    }
    let lines = Vec::from_iter(edges.iter().map(|(from, to)| format!("{from} imports {to}")));
    assert!(lines.is_empty(), "these imports form cycles:\n{}", lines.join("\n"));
}

/// Each module, paired with each module that it imports from.
fn imports(source: &Path) -> BTreeSet<(ItemPath, ItemPath)> {
    let mut modules = BTreeMap::new();
    read_folder(source, &[], &mut modules);
    let mut imports = BTreeSet::new();
    for (name, module) in &modules {
        for mention in &module.mentions {
            imports.insert((name.clone(), defining_module(&modules, name, mention)));
        }
    }
    assert!(!imports.is_empty(), "no imports were found in {}", source.display());
    imports
}

/// The module that defines what `path` names in the module `start`.
fn defining_module(modules: &BTreeMap<ItemPath, Module>, start: &[String], path: &[String]) -> ItemPath {
    let mut at = start.to_vec();
    for (index, segment) in path.iter().enumerate() {
        let child = [&at[..], std::slice::from_ref(segment)].concat();
        match segment.as_str() {
            "crate" => at.clear(),
            "super" => drop(at.pop()),
            "self" => {}
            _ if modules.contains_key(&child) => at = child,
            _ => {
                return match modules[&at].bindings.get(segment) {
                    Some(bound) if bound[0] != *segment => {
                        defining_module(modules, &at, &[bound, &path[index + 1..]].concat())
                    }
                    _ => at,
                };
            }
        }
    }
    at
}

fn read_folder(folder: &Path, parent: &[String], modules: &mut BTreeMap<ItemPath, Module>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let stem = path.file_stem().unwrap().to_str().unwrap();
        let name = [parent, &[stem.to_owned()]].concat();
        if path.is_dir() {
            read_folder(&path, &name, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") && stem != "main" {
            let name = if matches!(stem, "lib" | "mod") { parent.to_vec() } else { name };
            modules.insert(name, parse(&fs::read_to_string(&path).unwrap()));
        }
    }
}

fn parse(text: &str) -> Module {
    let tokens = tokens(text.split("#[cfg(test)]\nmod tests {").next().unwrap());
    let mut module = Module::default();
    let mut rest = &tokens[..];
    while !rest.is_empty() {
        let mut paths = Vec::new();
        match rest {
            ["use", after @ ..] => {
                rest = parse_paths(after, Vec::new(), &mut paths);
                module.bindings.extend(paths.iter().cloned());
            }
            ["crate" | "super", ":", ":", ..] => rest = parse_paths(rest, Vec::new(), &mut paths),
            _ => rest = &rest[1..],
        }
        module.mentions.extend(paths.into_iter().map(|(_, path)| path));
    }
    module
}

/// Parses a path, or a tree of them as in `a::{b, c::d as e}`, into names and their paths. Returns the tokens after it.
fn parse_paths<'a>(
    mut rest: &'a [&'a str],
    mut path: ItemPath,
    found: &mut Vec<(String, ItemPath)>,
) -> &'a [&'a str] {
    while let [segment, ":", ":", after @ ..] = rest {
        path.push((*segment).to_owned());
        rest = after;
    }
    if rest[0] == "{" {
        rest = &rest[1..];
        while rest[0] != "}" {
            rest = parse_paths(rest, path.clone(), found);
            rest = rest.strip_prefix(&[","]).unwrap_or(rest);
        }
        return &rest[1..];
    }
    if rest[0] != "self" {
        path.push(rest[0].to_owned());
    }
    let (name, after) = match rest {
        [_, "as", alias, after @ ..] => ((*alias).to_owned(), after),
        _ => (path.last().unwrap().clone(), &rest[1..]),
    };
    found.push((name, path));
    after
}

/// The words and the other characters of source text, apart from comments, strings and white space.
fn tokens(text: &str) -> Vec<&str> {
    let is_in_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut tokens = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let len = if rest.starts_with("//") {
            rest.find('\n').unwrap_or(rest.len())
        } else if let Some(quote) = ["'\"'", "'\\\"'"].into_iter().find(|quote| rest.starts_with(quote)) {
            quote.len()
        } else if let Some(content) = rest.strip_prefix("#\"") {
            // The start of a raw string, whose `r` was taken for a word.
            content.find("\"#").unwrap() + 4
        } else if first == '"' {
            string_len(rest)
        } else {
            let len = rest.find(|c| !is_in_word(c)).unwrap_or(rest.len()).max(first.len_utf8());
            tokens.push(&rest[..len]);
            len
        };
        rest = rest[len..].trim_start();
    }
    tokens
}

/// The length of the string literal that starts the text, with its quotes.
fn string_len(text: &str) -> usize {
    let mut end = 1;
    while text.as_bytes()[end] != b'"' {
        end += if text.as_bytes()[end] == b'\\' { 2 } else { 1 };
    }
    end + 1
}
