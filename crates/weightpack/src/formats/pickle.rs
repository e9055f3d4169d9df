//! Reading a pickle as data. A call is written down, and nothing is ever imported or run.

use std::collections::HashMap;
use std::ops::Range;

use super::reader::{Reader, little_endian};
use super::{at_most, invalid};
use crate::{Error, HostBuffer, Result};

const MAX_OPCODES: usize = 1 << 23;
const MAX_VALUES: usize = 1 << 21;
/// Of a longer string, such as the values of a NumPy array, only the position is kept.
pub(super) const MAX_KEPT_STRING: usize = 4096;
const MAX_KEPT_TOTAL: usize = 32 << 20;

/// A value's position in its pickle's list. Values may refer to each other in circles.
pub(super) type Id = u32;
/// Python's `None`, which also stands for a state or items that an object was never given.
pub(super) const NONE: Id = 0;

pub(super) enum Value {
    None,
    Bool(bool),
    Integer(i64),
    /// An integer that does not fit 64 bits.
    Huge,
    Float(f64),
    /// Text in UTF-8, or bytes: Python 2 did not tell them apart.
    String(Str),
    /// A class or a function, by two strings.
    Global {
        module: Id,
        name: Id,
    },
    /// A list, a tuple or a set.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dictionary(Vec<Id>),
    Object(Object),
    /// A reference to something outside the pickle.
    Persistent(Id),
}

pub(super) struct Str {
    /// Where it lies in what the reader reads.
    pub(super) stored: Range<u64>,
    /// Where it starts in the pickle's `kept`, unless it is too long.
    kept_at: Option<u32>,
}

/// What a call would have made.
#[derive(Clone, Copy)]
pub(super) struct Object {
    pub(super) callee: Id,
    pub(super) arguments: Id,
    pub(super) keywords: Id,
    pub(super) state: Id,
    /// The list or dictionary of what was then put in it.
    pub(super) items: Id,
}

/// The name of a class or a function.
#[derive(Clone, Copy, Default)]
pub(super) struct Global<'a> {
    /// The first part of its module's name.
    pub(super) package: &'a str,
    pub(super) name: &'a str,
}

pub(super) struct Pickle {
    values: Vec<Value>,
    kept: Vec<u8>,
    pub(super) root: Id,
}

fn malformed() -> Error {
    invalid("PyTorch", "its pickle is malformed")
}

/// The `len` bytes that were pickled as this text, with a character for each.
pub(super) fn decode_latin1(stored: &[u8], len: usize) -> Result<HostBuffer> {
    let mismatch = || Error::corrupt("its shape does not match its bytes");
    let mut characters = str::from_utf8(stored).map_err(Error::corrupt)?.chars();
    let mut bytes = HostBuffer::new(len)?;
    for byte in bytes.iter_mut() {
        *byte = characters.next().and_then(|character| character.try_into().ok()).ok_or_else(mismatch)?;
    }
    if characters.next().is_none() { Ok(bytes) } else { Err(mismatch()) }
}

impl Pickle {
    /// Parses the pickle at the reader's position, and leaves the reader after it.
    pub(super) fn parse(reader: &mut Reader<'_>) -> Result<Self> {
        let mut machine = Machine {
            reader,
            values: vec![Value::None],
            kept: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        let mut count = 0;
        loop {
            count += 1;
            at_most(count, MAX_OPCODES, "pickle opcodes")?;
            at_most(machine.values.len().max(machine.memo.len()) as u64, MAX_VALUES, "pickled values")?;
            match machine.reader.bytes(1)?[0] {
                b'.' => return Ok(Self { root: machine.pop()?, values: machine.values, kept: machine.kept }),
                opcode => machine.step(opcode)?,
            }
        }
    }

    pub(super) fn get(&self, id: Id) -> &Value {
        &self.values[id as usize]
    }

    pub(super) fn list(&self, id: Id) -> Option<&[Id]> {
        if let Value::List(items) = self.get(id) { Some(items) } else { None }
    }

    /// A dictionary's keys and values, whether it is a plain one or an `OrderedDict`.
    pub(super) fn pairs(&self, id: Id) -> Option<&[[Id; 2]]> {
        let id = if let Value::Object(object) = self.get(id) { object.items } else { id };
        if let Value::Dictionary(items) = self.get(id) { Some(items.as_chunks().0) } else { None }
    }

    /// The bytes of a string, unless it is longer than [`MAX_KEPT_STRING`].
    pub(super) fn bytes(&self, id: Id) -> Option<&[u8]> {
        let Value::String(Str { stored, kept_at }) = self.get(id) else { return None };
        Some(&self.kept[(*kept_at)? as usize..][..(stored.end - stored.start) as usize])
    }

    pub(super) fn text(&self, id: Id) -> Option<&str> {
        str::from_utf8(self.bytes(id)?).ok()
    }

    pub(super) fn count(&self, id: Id) -> Option<u64> {
        if let Value::Integer(number) = *self.get(id) { number.try_into().ok() } else { None }
    }

    /// A list of up to `limit` counts, such as a shape.
    pub(super) fn counts(&self, id: Id, limit: usize) -> Option<Vec<u64>> {
        let items = self.list(id).filter(|items| items.len() <= limit)?;
        items.iter().map(|&item| self.count(item)).collect()
    }

    pub(super) fn global(&self, id: Id) -> Option<Global<'_>> {
        let Value::Global { module, name } = *self.get(id) else { return None };
        Some(Global { package: self.text(module)?.split('.').next()?, name: self.text(name)? })
    }

    /// The callee and the arguments, if this is the result of calling a class or a function.
    pub(super) fn call(&self, id: Id) -> Option<(Global<'_>, &[Id])> {
        let Value::Object(object) = self.get(id) else { return None };
        Some((self.global(object.callee)?, self.list(object.arguments)?))
    }

    /// The text of a string that Python 3 pickled as bytes. Before protocol 3, that is a call which encodes text.
    pub(super) fn encoded_text(&self, id: Id) -> Option<Id> {
        match self.call(id)? {
            (Global { package: "_codecs", name: "encode" }, &[text, encoding]) => {
                (self.text(encoding)? == "latin1").then_some(text)
            }
            _ => None,
        }
    }

    /// What each reference to something outside the pickle says.
    pub(super) fn persistent_ids(&self) -> impl Iterator<Item = Id> {
        self.values
            .iter()
            .filter_map(|value| if let Value::Persistent(id) = value { Some(*id) } else { None })
    }
}

struct Machine<'r, 's> {
    reader: &'r mut Reader<'s>,
    values: Vec<Value>,
    kept: Vec<u8>,
    stack: Vec<Id>,
    marks: Vec<u32>,
    memo: HashMap<u32, Id>,
}

impl Machine<'_, '_> {
    /// A string that follows its length, which has `width` bytes.
    fn string(&mut self, width: usize) -> Result<Value> {
        let len = self.reader.number(width)?;
        let start = self.reader.position;
        if len > MAX_KEPT_STRING as u64 {
            self.reader.skip(len)?;
            return Ok(Value::String(Str { stored: start..start + len, kept_at: None }));
        }
        let kept_at = at_most(self.kept.len() as u64, MAX_KEPT_TOTAL, "bytes of short pickled strings")?;
        self.kept.extend_from_slice(self.reader.bytes(len as usize)?);
        Ok(Value::String(Str { stored: start..start + len, kept_at: Some(kept_at as u32) }))
    }

    /// A string that ends with a newline, and its bytes.
    fn line(&mut self) -> Result<(Value, &[u8])> {
        let start = self.reader.position;
        let kept_at = at_most(self.kept.len() as u64, MAX_KEPT_TOTAL, "bytes of short pickled strings")?;
        loop {
            let byte = self.reader.bytes(1)?[0];
            if byte == b'\n' {
                break;
            }
            self.kept.push(byte);
            at_most((self.kept.len() - kept_at) as u64, MAX_KEPT_STRING, "bytes in a pickled line")?;
        }
        let string = Str { stored: start..self.reader.position - 1, kept_at: Some(kept_at as u32) };
        Ok((Value::String(string), &self.kept[kept_at..]))
    }

    /// A little-endian integer in two's complement.
    fn signed(&mut self, len: u64) -> Result<Value> {
        Ok(match len {
            0 => Value::Integer(0),
            1..=8 => {
                let unused_bits = 64 - 8 * len;
                let bits = little_endian(self.reader.bytes(len as usize)?);
                Value::Integer((bits << unused_bits) as i64 >> unused_bits)
            }
            _ => {
                self.reader.skip(len)?;
                Value::Huge
            }
        })
    }

    fn add(&mut self, value: Value) -> Id {
        if matches!(value, Value::None) {
            return NONE;
        }
        self.values.push(value);
        self.values.len() as Id - 1
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.split_off(start))
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>> {
        match self.marks.pop() {
            Some(mark) if mark as usize <= self.stack.len() => Ok(self.stack.split_off(mark as usize)),
            _ => Err(malformed()),
        }
    }

    /// Adds to the list or dictionary on top of the stack, or to the items of the object there.
    fn extend(&mut self, more: Vec<Id>, are_pairs: bool) -> Result<()> {
        let mut target = self.top()?;
        if let Value::Object(mut object) = self.values[target as usize] {
            if object.items == NONE {
                let empty = if are_pairs { Value::Dictionary(Vec::new()) } else { Value::List(Vec::new()) };
                object.items = self.add(empty);
                self.values[target as usize] = Value::Object(object);
            }
            target = object.items;
        }
        match &mut self.values[target as usize] {
            Value::Dictionary(items) if are_pairs && more.len().is_multiple_of(2) => items.extend(more),
            Value::List(items) if !are_pairs => items.extend(more),
            _ => return Err(malformed()),
        }
        Ok(())
    }

    /// Carries out an opcode of the binary protocols, 1 to 5. The names are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => self.reader.skip(1)?,                     // PROTO
            0x95 => self.reader.skip(8)?,                     // FRAME
            b'(' => self.marks.push(self.stack.len() as u32), // MARK
            b'0' => _ = self.pop()?,                          // POP
            b'1' => _ = self.pop_marked()?,                   // POP_MARK
            b'2' => self.stack.push(self.top()?),             // DUP
            // BINPUT, LONG_BINPUT
            b'q' | b'r' => {
                let key = self.reader.number(if opcode == b'q' { 1 } else { 4 })?;
                self.memo.insert(key as u32, self.top()?);
            }
            // MEMOIZE
            0x94 => _ = self.memo.insert(self.memo.len() as u32, self.top()?),
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let key = self.reader.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&(key as u32)).ok_or_else(malformed)?);
            }
            // APPEND, APPENDS, ADDITEMS
            b'a' | b'e' | 0x90 => {
                let items = if opcode == b'a' { self.pop_many(1)? } else { self.pop_marked()? };
                self.extend(items, false)?;
            }
            // SETITEM, SETITEMS
            b's' | b'u' => {
                let pairs = if opcode == b's' { self.pop_many(2)? } else { self.pop_marked()? };
                self.extend(pairs, true)?;
            }
            // BUILD
            b'b' => {
                let state = self.pop()?;
                let top = self.top()?;
                let Value::Object(object) = &mut self.values[top as usize] else { return Err(malformed()) };
                object.state = state;
            }
            _ => {
                let value = self.make(opcode)?;
                let id = self.add(value);
                self.stack.push(id);
            }
        }
        Ok(())
    }

    /// The value of an opcode that makes one.
    fn make(&mut self, opcode: u8) -> Result<Value> {
        Ok(match opcode {
            b'N' => Value::None,                                   // NONE
            0x88 | 0x89 => Value::Bool(opcode == 0x88),            // NEWTRUE, NEWFALSE
            b'K' => Value::Integer(self.reader.number(1)? as i64), // BININT1
            b'M' => Value::Integer(self.reader.number(2)? as i64), // BININT2
            b'J' => self.signed(4)?,                               // BININT
            // LONG1, LONG4
            0x8a | 0x8b => {
                let len = self.reader.number(if opcode == 0x8a { 1 } else { 4 })?;
                self.signed(len)?
            }
            // INT, LONG
            b'I' | b'L' => match str::from_utf8(self.line()?.1).map_err(|_| malformed())? {
                "00" => Value::Bool(false),
                "01" => Value::Bool(true),
                digits => digits.trim_end_matches('L').parse().map_or(Value::Huge, Value::Integer),
            },
            // BINFLOAT, which is big-endian
            b'G' => Value::Float(f64::from_bits(self.reader.number(8)?.swap_bytes())),
            b'U' | b'C' | 0x8c => self.string(1)?, // SHORT_BINSTRING, SHORT_BINBYTES, SHORT_BINUNICODE
            b'T' | b'B' | b'X' => self.string(4)?, // BINSTRING, BINBYTES, BINUNICODE
            0x8d | 0x8e | 0x96 => self.string(8)?, // BINUNICODE8, BINBYTES8, BYTEARRAY8
            b')' | b']' | 0x8f => Value::List(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST, EMPTY_SET
            0x85..=0x87 => Value::List(self.pop_many(usize::from(opcode - 0x84))?), // TUPLE1 to TUPLE3
            b't' | b'l' | 0x91 => Value::List(self.pop_marked()?), // TUPLE, LIST, FROZENSET
            b'}' => Value::Dictionary(Vec::new()), // EMPTY_DICT
            // DICT
            b'd' => match self.pop_marked()? {
                pairs if pairs.len().is_multiple_of(2) => Value::Dictionary(pairs),
                _ => return Err(malformed()),
            },
            b'Q' => Value::Persistent(self.pop()?), // BINPERSID
            // REDUCE, NEWOBJ, NEWOBJ_EX
            b'R' | 0x81 | 0x92 => {
                let keywords = if opcode == 0x92 { self.pop()? } else { NONE };
                let arguments = self.pop()?;
                Value::Object(Object { callee: self.pop()?, arguments, keywords, state: NONE, items: NONE })
            }
            // STACK_GLOBAL
            0x93 => {
                let name = self.pop()?;
                Value::Global { module: self.pop()?, name }
            }
            // GLOBAL
            b'c' => {
                let (module, _) = self.line()?;
                let (name, _) = self.line()?;
                Value::Global { module: self.add(module), name: self.add(name) }
            }
            _ => return Err(malformed()),
        })
    }
}
