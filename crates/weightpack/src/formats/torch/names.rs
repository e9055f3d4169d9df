//! Naming a tensor by the keys and positions that lead to it.

use std::fmt::Write;

use crate::Result;
use crate::formats::at_most;
use crate::formats::listing::SOLE_NAME;
use crate::formats::pickle::{Id, MAX_KEPT_STRING, Pickle, Value};

const MAX_NAME: usize = 1 << 16;
const MAX_KEY_DEPTH: usize = 8;

#[derive(Clone, Copy)]
pub(super) enum Step {
    Word(&'static str),
    Position(usize),
    /// A dictionary's key, and its position among the keys.
    Key {
        key: Id,
        position: usize,
    },
}

pub(super) struct Name {
    pub(super) text: String,
    /// Whether some key is an object that only running its code could turn into text.
    pub(super) has_unknown_key: bool,
}

pub(super) fn name(pickle: &Pickle, path: &[Step]) -> Result<Name> {
    let mut name = Name { text: String::new(), has_unknown_key: false };
    if path.is_empty() {
        name.text.push_str(SOLE_NAME);
    }
    for (index, &step) in path.iter().enumerate() {
        if index > 0 {
            name.text.push('.');
        }
        match step {
            Step::Word(word) => name.push(word)?,
            Step::Position(position) => name.push(position)?,
            Step::Key { key, position } => name.push_key(pickle, key, position, 0)?,
        }
    }
    Ok(name)
}

impl Name {
    fn push(&mut self, part: impl std::fmt::Display) -> Result<()> {
        write!(self.text, "{part}").expect("a string takes any text");
        at_most(self.text.len() as u64, MAX_NAME, "bytes in a name")?;
        Ok(())
    }

    fn push_key(&mut self, pickle: &Pickle, key: Id, position: usize, depth: usize) -> Result<()> {
        let key = pickle.encoded_text(key).unwrap_or(key);
        match pickle.get(key) {
            Value::String(string) => {
                at_most(string.stored.end - string.stored.start, MAX_KEPT_STRING, "bytes in a key")?;
                self.push(String::from_utf8_lossy(pickle.bytes(key).unwrap_or_default()))
            }
            Value::None => self.push("None"),
            Value::Bool(is_true) => self.push(if *is_true { "True" } else { "False" }),
            Value::Integer(number) => self.push(number),
            Value::Float(number) => self.push(format_args!("{number:?}")),
            Value::List(parts) if !parts.is_empty() && depth < MAX_KEY_DEPTH => {
                for (index, &part) in parts.iter().enumerate() {
                    self.push(if index > 0 { "." } else { "" })?;
                    self.push_key(pickle, part, position, depth + 1)?;
                }
                Ok(())
            }
            _ => {
                // A saved optimiser keys its state by the parameters themselves, which have no other name there.
                let is_tensor = pickle.call(key).is_some_and(|(callee, _)| {
                    callee.package == "torch"
                        && (callee.name.starts_with("_rebuild_") || callee.name == "Parameter")
                });
                self.has_unknown_key |= !is_tensor;
                self.push(format_args!("<key {position}>"))
            }
        }
    }
}
