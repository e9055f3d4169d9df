//! Reading a pickle as data. A call is written down, and nothing is ever imported or run.

use std::collections::HashMap;

use super::reader::little_endian;
use super::{at_most, invalid};
use crate::{Error, Result};

const MOST_OPCODES: usize = 1 << 23;
const MOST_VALUES: usize = 1 << 21;

/// A value's position in its pickle's list. Values may refer to each other in circles.
pub(super) type Id = u32;
/// All the values whose content does not matter here: `None`, floats, bytes and very large integers.
pub(super) const OTHER: Id = 0;

pub(super) enum Value<'a> {
    Other,
    Integer(i64),
    Text(&'a [u8]),
    /// The texts of a module and of a name in it.
    Global(Id, Id),
    /// A list, a tuple or a set.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dictionary(Vec<Id>),
    /// What a call would have made. `items` is the list or dictionary of what was then put in it.
    Object {
        callee: Id,
        arguments: Id,
        state: Id,
        items: Id,
    },
    /// A reference to something outside the pickle.
    Persistent(Id),
}

pub(super) struct Pickle<'a> {
    values: Vec<Value<'a>>,
    pub(super) root: Id,
}

fn malformed() -> Error {
    invalid("PyTorch", "its pickle is malformed")
}

impl<'a> Pickle<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut machine = Machine {
            bytes,
            values: vec![Value::Other],
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        let mut count = 0;
        loop {
            count += 1;
            at_most(count, MOST_OPCODES, "pickle opcodes")?;
            at_most(machine.values.len().max(machine.memo.len()) as u64, MOST_VALUES, "pickled values")?;
            match machine.take(1).ok_or_else(malformed)?[0] {
                b'.' => {
                    return Ok(Self {
                        root: machine.stack.pop().ok_or_else(malformed)?,
                        values: machine.values,
                    });
                }
                opcode => machine.step(opcode).ok_or_else(malformed)?,
            }
        }
    }

    pub(super) fn get(&self, id: Id) -> &Value<'a> {
        &self.values[id as usize]
    }

    pub(super) fn list(&self, id: Id) -> Option<&[Id]> {
        if let Value::List(items) = self.get(id) { Some(items) } else { None }
    }

    pub(super) fn text(&self, id: Id) -> Option<&'a [u8]> {
        if let Value::Text(text) = *self.get(id) { Some(text) } else { None }
    }

    pub(super) fn count(&self, id: Id) -> Option<u64> {
        if let Value::Integer(number) = *self.get(id) { number.try_into().ok() } else { None }
    }

    /// The name of a global of this package, or of a module in it.
    pub(super) fn global(&self, id: Id, package: &str) -> Option<&'a [u8]> {
        let Value::Global(module, name) = *self.get(id) else { return None };
        self.text(name).filter(|_| {
            matches!(
                self.text(module).and_then(|module| module.strip_prefix(package.as_bytes())),
                Some([] | [b'.', ..])
            )
        })
    }
}

/// Each method gives `None` if the pickle breaks a rule.
struct Machine<'a> {
    bytes: &'a [u8],
    values: Vec<Value<'a>>,
    stack: Vec<Id>,
    marks: Vec<u32>,
    memo: HashMap<u32, Id>,
}

impl<'a> Machine<'a> {
    fn take(&mut self, len: u64) -> Option<&'a [u8]> {
        self.bytes.split_off(..len as usize)
    }

    fn number(&mut self, len: u64) -> Option<u64> {
        self.take(len).map(little_endian)
    }

    /// Bytes that follow their length, which has `len` bytes.
    fn counted(&mut self, len: u64) -> Option<&'a [u8]> {
        self.number(len).and_then(|count| self.take(count))
    }

    fn line(&mut self) -> Option<&'a [u8]> {
        let len = self.bytes.iter().position(|&byte| byte == b'\n')?;
        self.take(len as u64 + 1).map(|line| &line[..len])
    }

    fn add(&mut self, value: Value<'a>) -> Id {
        if matches!(value, Value::Other) {
            return OTHER;
        }
        self.values.push(value);
        self.values.len() as Id - 1
    }

    fn pop_many(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_marked(&mut self) -> Option<Vec<Id>> {
        let count = self.stack.len().checked_sub(self.marks.pop()? as usize)?;
        self.pop_many(count)
    }

    /// Adds to the list or dictionary on top of the stack, or to the items of the object there.
    fn extend(&mut self, more: Vec<Id>, are_pairs: bool) -> Option<()> {
        let (mut top, next) = (*self.stack.last()?, self.values.len() as Id);
        if let Value::Object { items, .. } = &mut self.values[top as usize] {
            top = if *items == OTHER { next } else { *items };
            *items = top;
            if top == next {
                self.values.push(if are_pairs {
                    Value::Dictionary(Vec::new())
                } else {
                    Value::List(Vec::new())
                });
            }
        }
        match &mut self.values[top as usize] {
            Value::Dictionary(items) if are_pairs && more.len().is_multiple_of(2) => items.extend(more),
            Value::List(items) if !are_pairs => items.extend(more),
            _ => return None,
        }
        Some(())
    }

    fn remember(&mut self, key: u64) -> Option<()> {
        self.memo.insert(key as u32, *self.stack.last()?);
        Some(())
    }

    fn recall(&mut self, len: u64) -> Option<()> {
        let key = self.number(len)? as u32;
        self.stack.push(*self.memo.get(&key)?);
        Some(())
    }

    /// Carries out an opcode of the binary protocols, 1 to 5. The names are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            0x80 => self.take(1).map(drop)?,                                     // PROTO
            0x95 => self.take(8).map(drop)?,                                     // FRAME
            b'(' => self.marks.push(self.stack.len() as u32),                    // MARK
            b'0' => self.stack.pop().map(drop)?,                                 // POP
            b'1' => self.pop_marked().map(drop)?,                                // POP_MARK
            b'2' => self.stack.push(*self.stack.last()?),                        // DUP
            b'q' => self.number(1).and_then(|key| self.remember(key))?,          // BINPUT
            b'r' => self.number(4).and_then(|key| self.remember(key))?,          // LONG_BINPUT
            0x94 => self.remember(self.memo.len() as u64)?,                      // MEMOIZE
            b'h' => self.recall(1)?,                                             // BINGET
            b'j' => self.recall(4)?,                                             // LONG_BINGET
            b'a' => self.pop_many(1).and_then(|item| self.extend(item, false))?, // APPEND
            b'e' | 0x90 => self.pop_marked().and_then(|items| self.extend(items, false))?, // APPENDS, ADDITEMS
            b's' => self.pop_many(2).and_then(|pair| self.extend(pair, true))?,            // SETITEM
            b'u' => self.pop_marked().and_then(|pairs| self.extend(pairs, true))?,         // SETITEMS
            // BUILD
            b'b' => {
                let built = self.stack.pop()?;
                let Value::Object { state, .. } = &mut self.values[*self.stack.last()? as usize] else {
                    return None;
                };
                *state = built;
            }
            _ => {
                let value = self.make(opcode)?;
                let id = self.add(value);
                self.stack.push(id);
            }
        }
        Some(())
    }

    /// The value of an opcode that makes one.
    fn make(&mut self, opcode: u8) -> Option<Value<'a>> {
        let object = |parts: Vec<Id>| Value::Object {
            callee: parts[0],
            arguments: parts[1],
            state: OTHER,
            items: OTHER,
        };
        Some(match opcode {
            b'N' => Value::Other,                                   // NONE
            0x88 | 0x89 => Value::Integer((opcode == 0x88).into()), // NEWTRUE, NEWFALSE
            b'G' => self.take(8).map(|_| Value::Other)?,            // BINFLOAT
            b'C' => self.counted(1).map(|_| Value::Other)?,         // SHORT_BINBYTES
            b'B' => self.counted(4).map(|_| Value::Other)?,         // BINBYTES
            0x8e | 0x96 => self.counted(8).map(|_| Value::Other)?,  // BINBYTES8, BYTEARRAY8
            b'K' => Value::Integer(self.number(1)? as i64),         // BININT1
            b'M' => Value::Integer(self.number(2)? as i64),         // BININT2
            b'J' => signed(self.take(4)?),                          // BININT
            0x8a => signed(self.counted(1)?),                       // LONG1
            0x8b => signed(self.counted(4)?),                       // LONG4
            // INT, LONG
            b'I' | b'L' => str::from_utf8(self.line()?)
                .ok()?
                .trim_end_matches('L')
                .parse()
                .map_or(Value::Other, Value::Integer),
            b'U' | 0x8c => Value::Text(self.counted(1)?), // SHORT_BINSTRING, SHORT_BINUNICODE
            b'T' | b'X' => Value::Text(self.counted(4)?), // BINSTRING, BINUNICODE
            0x8d => Value::Text(self.counted(8)?),        // BINUNICODE8
            b')' | b']' | 0x8f => Value::List(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST, EMPTY_SET
            0x85..=0x87 => Value::List(self.pop_many(usize::from(opcode - 0x84))?), // TUPLE1 to TUPLE3
            b't' | b'l' | 0x91 => Value::List(self.pop_marked()?), // TUPLE, LIST, FROZENSET
            b'}' => Value::Dictionary(Vec::new()),        // EMPTY_DICT
            b'd' => Value::Dictionary(self.pop_marked().filter(|pairs| pairs.len().is_multiple_of(2))?), // DICT
            b'Q' => Value::Persistent(self.stack.pop()?), // BINPERSID
            b'R' | 0x81 => object(self.pop_many(2)?),     // REDUCE, NEWOBJ
            0x92 => object(self.pop_many(3)?),            // NEWOBJ_EX
            0x93 => self.pop_many(2).map(|texts| Value::Global(texts[0], texts[1]))?, // STACK_GLOBAL
            // GLOBAL
            b'c' => {
                let (module, name) = (self.line()?, self.line()?);
                Value::Global(self.add(Value::Text(module)), self.add(Value::Text(name)))
            }
            _ => return None,
        })
    }
}

/// A little-endian integer in two's complement.
fn signed(bytes: &[u8]) -> Value<'static> {
    match bytes.len() {
        0 => Value::Integer(0),
        len @ ..=8 => Value::Integer((little_endian(bytes) << (64 - 8 * len)) as i64 >> (64 - 8 * len)),
        _ => Value::Other,
    }
}
