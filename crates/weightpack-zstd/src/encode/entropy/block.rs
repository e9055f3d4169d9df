//! Writing one block, and the state that the decoder carries from it to the next.

use super::codes::Coded;
use super::fse::FseEncoder;
use super::histogram::Histogram;
use super::huffman::HuffmanCode;
use super::{literals, sequences};
use crate::cpu::Cpu;
use crate::format::{BlockHeader, BlockKind, DictionaryHeader, TableMode};

/// The content of one block in all the forms that it may be written from.
pub(super) struct Content<'a> {
    pub source: &'a [u8],
    pub literals: &'a [u8],
    pub sequences: &'a [Coded],
    pub histogram: &'a Histogram,
    /// Whether the histogram counts the literals. If not they are stored raw.
    pub literals_counted: bool,
    pub last: bool,
}

/// The tables that the decoder holds, each with a spare to build its successor in.
#[derive(Clone)]
pub(in crate::encode) struct Tables {
    huffman: [Box<HuffmanCode>; 2],
    fields: [[Box<FseEncoder>; 2]; 3],
}

impl Tables {
    pub fn new() -> Self {
        Self {
            huffman: [(); 2].map(|()| Box::new(HuffmanCode::EMPTY)),
            fields: [(); 3].map(|()| [(); 2].map(|()| Box::new(FseEncoder::EMPTY))),
        }
    }

    pub fn of_dictionary(header: &DictionaryHeader) -> Self {
        let mut tables = Self::new();
        *tables.huffman[0] = HuffmanCode::of(&header.weights);
        for ([table, _], distribution) in tables.fields.iter_mut().zip(&header.distributions) {
            table.build(distribution);
        }
        tables
    }

    /// Takes the tables in force from `other`, or has none.
    pub(super) fn reset(&mut self, other: Option<&Self>) {
        match other {
            Some(other) => self.huffman[0].clone_from(&other.huffman[0]),
            None => self.huffman[0].clear(),
        }
        for (i, [table, _]) in self.fields.iter_mut().enumerate() {
            match other {
                Some(other) => table.clone_from(&other.fields[i][0]),
                None => table.distribution = FseEncoder::EMPTY.distribution,
            }
        }
    }

    /// Appends a block. Returns whether it is compressed; if not, the decoder never sees its sequences.
    pub(super) fn write_block(&mut self, cpu: Cpu, content: &Content, out: &mut Vec<u8>) -> bool {
        let (start, len) = (out.len(), content.source.len());
        let budget = len.saturating_sub(literals::least_gain(len));
        if content.literals_counted || content.literals.len() + 2 * content.sequences.len() < budget {
            out.extend_from_slice(&[0; BlockHeader::LEN]);
            let counts = content.literals_counted.then_some(&content.histogram.literals);
            let [previous, fresh] = &mut self.huffman;
            let new_code = literals::write(cpu, content.literals, counts, (previous, fresh), out);

            let [[a, fresh_a], [b, fresh_b], [c, fresh_c]] = &mut self.fields;
            let tables = ([&**a, &**b, &**c], [&mut **fresh_a, &mut **fresh_b, &mut **fresh_c]);
            let modes = sequences::write(cpu, content.sequences, &content.histogram.fields, tables, out);
            let size = out.len() - start - BlockHeader::LEN;
            if let Some(modes) = modes.filter(|_| size < budget) {
                let header = BlockHeader { last: content.last, kind: BlockKind::Compressed, size };
                out[start..][..BlockHeader::LEN].copy_from_slice(&header.to_bytes());
                if new_code {
                    self.huffman.swap(0, 1);
                }
                for (pair, mode) in self.fields.iter_mut().zip(modes) {
                    if mode != TableMode::Repeat {
                        pair.swap(0, 1);
                    }
                }
                return true;
            }
            out.truncate(start);
        }
        out.extend_from_slice(
            &BlockHeader { last: content.last, kind: BlockKind::Raw, size: len }.to_bytes(),
        );
        out.extend_from_slice(content.source);
        false
    }
}
