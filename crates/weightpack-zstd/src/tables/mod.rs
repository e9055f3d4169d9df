//! The decoder's tables, which a dictionary also holds ready.

mod fse;
mod huffman;

pub(crate) use fse::{FseTable, State};
pub(crate) use huffman::{HuffmanTable, PAIR_WIDTHS, PairTable};

use crate::format::{DictionaryHeader, Field};

/// A table for the literals and one for each field.
pub(crate) struct Tables {
    pub huffman: HuffmanTable,
    pub fields: [FseTable; 3],
}

impl Tables {
    pub fn new() -> Box<Self> {
        Box::new(Self { huffman: HuffmanTable::new(), fields: std::array::from_fn(|_| FseTable::new()) })
    }

    pub fn of_dictionary(header: &DictionaryHeader) -> Box<Self> {
        let mut tables = Self::new();
        tables.huffman.build(&header.weights);
        for field in Field::ALL {
            tables.fields[field as usize].build(&header.distributions[field as usize], field);
        }
        tables
    }
}
