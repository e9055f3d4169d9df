//! The header of a trained dictionary.

use super::{Distribution, Field, HuffmanWeights};
use crate::bits::little_endian;
use crate::error::{Error, Result};

/// The first four bytes of a trained dictionary.
pub(crate) const DICTIONARY_MAGIC: [u8; 4] = [0x37, 0xa4, 0x30, 0xec];

/// What a trained dictionary holds before its content: the state that a frame starts in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DictionaryHeader {
    /// The bytes before the content.
    pub header_len: usize,
    /// The number by which frames name the dictionary.
    pub id: u32,
    /// The table for treeless literals.
    pub weights: HuffmanWeights,
    /// The tables for repeat mode, in the order of [`Field::ALL`].
    pub distributions: [Distribution; 3],
    /// The recent offsets, newest first. Each lies within the content.
    pub offsets: [u32; 3],
}

impl DictionaryHeader {
    /// Parses the header of a whole dictionary. `None` means that it is raw content.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>> {
        if bytes.len() < 8 || !bytes.starts_with(&DICTIONARY_MAGIC) {
            return Ok(None);
        }
        let blame = |error| match error {
            Error::Corrupt(reason) => Error::BadDictionary(reason),
            other => other,
        };
        let (weights, len) =
            HuffmanWeights::parse_within(&bytes[8..], HuffmanWeights::MAX_DICTIONARY_BITS).map_err(blame)?;
        let mut at = 8 + len;
        let mut table = |field| {
            let (distribution, len) = Distribution::parse(&bytes[at..], field).map_err(blame)?;
            at += len;
            Ok(distribution)
        };
        let offset = table(Field::Offset)?;
        let match_length = table(Field::MatchLength)?;
        let literal_length = table(Field::LiteralLength)?;

        let (offsets, content) =
            bytes[at..].split_at_checked(12).ok_or(Error::BadDictionary("it ends before its content"))?;
        let offsets = [0, 4, 8].map(|start| little_endian(&offsets[start..]) as u32);
        if offsets.iter().any(|&offset| offset == 0 || offset as usize > content.len()) {
            return Err(Error::BadDictionary("a starting offset lies outside the content"));
        }
        Ok(Some(Self {
            header_len: at + 12,
            id: little_endian(&bytes[4..]) as u32,
            weights,
            distributions: [literal_length, offset, match_length],
            offsets,
        }))
    }
}
