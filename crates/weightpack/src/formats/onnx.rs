//! ONNX: protocol buffers, in which a graph's initialisers and constants are its tensors.

use std::ops::Range;

use super::listing::{Listing, MAX_AXES, MAX_TENSORS, StoredValues};
use super::reader::Reader;
use super::view::{Coding, External, Unloadable};
use super::{at_most, invalid};
use crate::formats::store::Store;
use crate::{Dtype, Error, HostBuffer, Result};

const FORMAT: &str = "ONNX";
const MAX_TEXT: usize = 1 << 20;
const MAX_DEPTH: usize = 32;

/// The numbers of the fields that are read, by message.
mod field {
    pub const MODEL_GRAPH: u64 = 7;
    pub const MODEL_OPERATOR_SET: u64 = 8;
    pub const MODEL_FUNCTION: u64 = 25;
    pub const FUNCTION_NODE: u64 = 7;
    pub const GRAPH_NODE: u64 = 1;
    pub const GRAPH_INITIALISER: u64 = 5;
    pub const GRAPH_SPARSE_INITIALISER: u64 = 15;
    pub const NODE_OUTPUT: u64 = 2;
    pub const NODE_OPERATOR: u64 = 4;
    pub const NODE_ATTRIBUTE: u64 = 5;
    pub const ATTRIBUTE_NAME: u64 = 1;
    pub const ATTRIBUTE_TENSOR: u64 = 5;
    pub const ATTRIBUTE_GRAPH: u64 = 6;
    pub const ATTRIBUTE_TENSORS: u64 = 10;
    pub const ATTRIBUTE_GRAPHS: u64 = 11;
    pub const ATTRIBUTE_SPARSE_TENSOR: u64 = 22;
    pub const ATTRIBUTE_SPARSE_TENSORS: u64 = 23;
    pub const SPARSE_VALUES: u64 = 1;
    pub const EXTENTS: u64 = 1;
    pub const TYPE: u64 = 2;
    pub const FLOATS: u64 = 4;
    pub const INT32S: u64 = 5;
    pub const STRINGS: u64 = 6;
    pub const INT64S: u64 = 7;
    pub const NAME: u64 = 8;
    pub const RAW: u64 = 9;
    pub const DOUBLES: u64 = 10;
    pub const UINT64S: u64 = 11;
    pub const EXTERNAL_DATA: u64 = 13;
    pub const LOCATION: u64 = 14;
    pub const ENTRY_KEY: u64 = 1;
    pub const ENTRY_VALUE: u64 = 2;
}

/// There is no magic number, but writers start with a small version and go on to a later field of the model.
pub(super) fn recognise(start: &[u8]) -> bool {
    let is_like_safetensors = start.get(4..8) == Some(&[0; 4]);
    matches!(start, [8, 1..=63, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..]) && !is_like_safetensors
}

pub(super) fn list(store: &Store<'_>) -> Result<Listing> {
    let mut parser = Parser { reader: Reader::new(store), listing: Listing::new(FORMAT) };
    let mut model = 0..store.len();
    let mut has_graph = false;
    let mut has_operators = false;
    while let Some(next) = parser.next(&mut model)? {
        match next {
            (field::MODEL_GRAPH, Value::Bytes(graph)) => {
                parser.graph(graph, 1)?;
                has_graph = true;
            }
            (field::MODEL_FUNCTION, Value::Bytes(function)) => parser.function(function)?,
            (number, _) => has_operators |= number == field::MODEL_OPERATOR_SET,
        }
    }
    if has_graph && has_operators {
        Ok(parser.listing)
    } else {
        Err(invalid(FORMAT, "it lacks a graph or an operator set"))
    }
}

enum Value {
    Number(u64),
    Bytes(Range<u64>),
    Fixed,
}

/// What a tensor says of its values in another file.
#[derive(Default)]
struct ExternalData {
    location: Option<String>,
    offset: Option<String>,
    length: Option<String>,
}

impl ExternalData {
    /// Gives `None` if it is malformed, or does not fit the tensor.
    fn locate(self, dtype: Dtype, shape: &[u64]) -> Option<External> {
        let len = dtype.byte_len(shape)?;
        let start: u64 = self.offset.as_deref().unwrap_or("0").parse().ok()?;
        let stated_len: u64 = self.length.as_deref().unwrap_or("0").parse().ok()?;
        let external = External { file: self.location?, range: start..start.checked_add(len)?, dtype };
        (stated_len == 0 || stated_len == len).then_some(external)
    }
}

/// A tensor in an attribute of a node.
struct Attached {
    /// Where the attribute's name is.
    attribute: Range<u64>,
    tensor: Range<u64>,
    is_sparse: bool,
}

struct Parser<'a> {
    reader: Reader<'a>,
    listing: Listing,
}

fn varint(mut next: impl FnMut() -> Result<u8>) -> Result<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = next()?;
        number |= u64::from(byte & 127) << shift;
        if byte < 128 {
            return Ok(number);
        }
    }
    Err(invalid(FORMAT, "a number is too long"))
}

/// The low `width` bytes of each of `count` numbers, which must be all that is stored.
pub(super) fn expand_varints(mut stored: &[u8], width: usize, count: u64) -> Result<HostBuffer> {
    let misfit = || Error::corrupt("its shape does not match its number of values");
    let mut values = HostBuffer::new(count as usize * width)?;
    for value in values.chunks_mut(width) {
        let number = varint(|| stored.split_off_first().copied().ok_or_else(misfit))?;
        value.copy_from_slice(&number.to_le_bytes()[..width]);
    }
    if stored.is_empty() { Ok(values) } else { Err(misfit()) }
}

impl Parser<'_> {
    fn varint(&mut self) -> Result<u64> {
        varint(|| Ok(self.reader.bytes(1)?[0]))
    }

    /// Takes the next field off the front of a message.
    fn next(&mut self, message: &mut Range<u64>) -> Result<Option<(u64, Value)>> {
        if message.is_empty() {
            return Ok(None);
        }
        self.reader.at(message.start);
        let key = self.varint()?;
        let value = match key & 7 {
            0 if key >= 8 => Value::Number(self.varint()?),
            1 => self.reader.skip(8).map(|()| Value::Fixed)?,
            5 => self.reader.skip(4).map(|()| Value::Fixed)?,
            2 => {
                let len = self.varint()?;
                self.reader.skip(len)?;
                Value::Bytes(self.reader.position - len..self.reader.position)
            }
            _ => return Err(invalid(FORMAT, "a field is malformed")),
        };
        message.start = self.reader.position;
        if message.start > message.end {
            return Err(invalid(FORMAT, "a field is longer than its message"));
        }
        Ok(Some((key >> 3, value)))
    }

    fn text(&mut self, range: Range<u64>) -> Result<String> {
        self.reader.at(range.start).text(at_most(range.end - range.start, MAX_TEXT, "bytes in a name")?)
    }

    fn graph(&mut self, mut graph: Range<u64>, depth: u64) -> Result<()> {
        at_most(depth, MAX_DEPTH, "graphs within each other")?;
        while let Some(next) = self.next(&mut graph)? {
            match next {
                (field::GRAPH_NODE, Value::Bytes(node)) => self.node(node, depth)?,
                (field::GRAPH_INITIALISER, Value::Bytes(tensor)) => self.tensor(tensor, None)?,
                (field::GRAPH_SPARSE_INITIALISER, Value::Bytes(tensor)) => {
                    self.sparse_tensor(tensor, None)?
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn function(&mut self, mut function: Range<u64>) -> Result<()> {
        while let Some(next) = self.next(&mut function)? {
            if let (field::FUNCTION_NODE, Value::Bytes(node)) = next {
                self.node(node, 1)?;
            }
        }
        Ok(())
    }

    /// A constant is known by the name of its node's output. Another operator's tensor has its attribute's name too.
    fn node(&mut self, mut node: Range<u64>, depth: u64) -> Result<()> {
        let mut output = String::new();
        let mut operator = String::new();
        let mut attached = Vec::new();
        while let Some(next) = self.next(&mut node)? {
            match next {
                (field::NODE_OUTPUT, Value::Bytes(name)) => output = self.text(name)?,
                (field::NODE_OPERATOR, Value::Bytes(name)) => operator = self.text(name)?,
                (field::NODE_ATTRIBUTE, Value::Bytes(attribute)) => {
                    self.attribute(attribute, depth, &mut attached)?
                }
                _ => {}
            }
        }
        for Attached { attribute, tensor, is_sparse } in attached {
            let name = match operator.as_str() {
                "Constant" => output.clone(),
                // Its one value fills a shape, and is no weight.
                "ConstantOfShape" => continue,
                _ => format!("{output}.{}", self.text(attribute)?),
            };
            if is_sparse {
                self.sparse_tensor(tensor, Some(name))?;
            } else {
                self.tensor(tensor, Some(name))?;
            }
        }
        Ok(())
    }

    /// Lists an attribute's graphs, and adds its tensors to `attached`.
    fn attribute(
        &mut self,
        mut attribute: Range<u64>,
        depth: u64,
        attached: &mut Vec<Attached>,
    ) -> Result<()> {
        use field::*;
        let first = attached.len();
        let mut name = 0..0;
        while let Some((number, value)) = self.next(&mut attribute)? {
            let Value::Bytes(bytes) = value else { continue };
            match number {
                ATTRIBUTE_NAME => name = bytes,
                ATTRIBUTE_GRAPH | ATTRIBUTE_GRAPHS => self.graph(bytes, depth + 1)?,
                ATTRIBUTE_TENSOR | ATTRIBUTE_TENSORS | ATTRIBUTE_SPARSE_TENSOR | ATTRIBUTE_SPARSE_TENSORS => {
                    let is_sparse = matches!(number, ATTRIBUTE_SPARSE_TENSOR | ATTRIBUTE_SPARSE_TENSORS);
                    attached.push(Attached { attribute: 0..0, tensor: bytes, is_sparse });
                    at_most(attached.len() as u64, MAX_TENSORS, "tensors")?;
                }
                _ => {}
            }
        }
        for tensor in &mut attached[first..] {
            tensor.attribute = name.clone();
        }
        Ok(())
    }

    /// A sparse tensor has the name of its tensor of values.
    fn sparse_tensor(&mut self, mut sparse: Range<u64>, known_as: Option<String>) -> Result<()> {
        let whole = sparse.clone();
        let mut name = String::new();
        while let Some(next) = self.next(&mut sparse)? {
            let (field::SPARSE_VALUES, Value::Bytes(mut values)) = next else { continue };
            while let Some(next) = self.next(&mut values)? {
                if let (field::NAME, Value::Bytes(text)) = next {
                    name = self.text(text)?;
                }
            }
        }
        self.listing.add_unloadable(
            known_as.unwrap_or(name),
            Vec::new(),
            whole,
            Unloadable::of_unknown_type("sparse"),
        )
    }

    fn external_entry(&mut self, mut entry: Range<u64>, external: &mut ExternalData) -> Result<()> {
        let mut key = String::new();
        let mut value = String::new();
        while let Some(next) = self.next(&mut entry)? {
            match next {
                (field::ENTRY_KEY, Value::Bytes(text)) => key = self.text(text)?,
                (field::ENTRY_VALUE, Value::Bytes(text)) => value = self.text(text)?,
                _ => {}
            }
        }
        match key.as_str() {
            "location" => external.location = Some(value),
            "offset" => external.offset = Some(value),
            "length" => external.length = Some(value),
            _ => {}
        }
        Ok(())
    }

    fn tensor(&mut self, mut tensor: Range<u64>, known_as: Option<String>) -> Result<()> {
        let whole = tensor.clone();
        let mut name = String::new();
        let mut shape = Vec::new();
        let mut kind = 0;
        let mut is_external = false;
        let mut external = ExternalData::default();
        let mut values = StoredValues::raw(tensor.end..tensor.end);
        // Values that are not packed in one field count as several runs.
        let mut runs = 0u64;
        while let Some(next) = self.next(&mut tensor)? {
            use field::*;
            match next {
                (NAME, Value::Bytes(text)) => name = self.text(text)?,
                (TYPE, Value::Number(number)) => kind = number,
                (LOCATION, Value::Number(number)) => is_external = number != 0,
                (EXTERNAL_DATA, Value::Bytes(entry)) => self.external_entry(entry, &mut external)?,
                (EXTENTS, Value::Number(extent)) => shape.push(extent),
                (EXTENTS, Value::Bytes(packed)) => {
                    self.reader.at(packed.start);
                    while self.reader.position < packed.end && shape.len() <= MAX_AXES {
                        shape.push(self.varint()?);
                    }
                }
                (RAW | FLOATS | DOUBLES, Value::Bytes(range)) => {
                    values = StoredValues::raw(range);
                    runs += 1;
                }
                (INT32S | INT64S | UINT64S, Value::Bytes(range)) => {
                    values = StoredValues { range, coding: Coding::Varints };
                    runs += 1;
                }
                (FLOATS | DOUBLES | INT32S | INT64S | UINT64S | STRINGS, _) => runs += 2,
                _ => {}
            }
            at_most(shape.len() as u64, MAX_AXES, "axes")?;
        }
        let name = known_as.unwrap_or(name);
        let (range, what) = match dtype(kind) {
            Err(kind) => (if runs > 1 { whole } else { values.range }, Unloadable::of_unknown_type(kind)),
            Ok(dtype) if is_external => {
                let external = external.locate(dtype, &shape);
                let why = match external {
                    Some(_) => "its values are in another file",
                    None => "its reference to another file is malformed, or does not match its shape",
                };
                (values.range, Unloadable { external, ..Unloadable::new(dtype.name(), why) })
            }
            Ok(dtype) if runs > 1 => {
                (whole, Unloadable::new(dtype.name(), "its values are not stored in one run"))
            }
            Ok(dtype) => return self.listing.add_whole(name, dtype, shape, values),
        };
        self.listing.add_unloadable(name, shape, range, what)
    }
}

/// The type of this number, or else its name.
fn dtype(kind: u64) -> std::result::Result<Dtype, String> {
    Ok(match kind {
        1 => Dtype::F32,
        2 => Dtype::U8,
        3 => Dtype::I8,
        4 => Dtype::U16,
        5 => Dtype::I16,
        6 => Dtype::I32,
        7 => Dtype::I64,
        9 => Dtype::Bool,
        10 => Dtype::F16,
        11 => Dtype::F64,
        12 => Dtype::U32,
        13 => Dtype::U64,
        14 => Dtype::C64,
        16 => Dtype::Bf16,
        17 => Dtype::F8E4M3,
        18 => Dtype::F8E4M3Fnuz,
        19 => Dtype::F8E5M2,
        20 => Dtype::F8E5M2Fnuz,
        24 => Dtype::F8E8M0,
        8 => return Err("STRING".into()),
        15 => return Err("COMPLEX128".into()),
        21 => return Err("UINT4".into()),
        22 => return Err("INT4".into()),
        23 => return Err("FLOAT4E2M1".into()),
        _ => return Err(format!("type {kind}")),
    })
}
