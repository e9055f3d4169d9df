//! A Zstandard dictionary as the kernels read it: `Dictionary` in `zstd_records.cuh`, and then the content.

use weightpack_zstd::Error;
use weightpack_zstd::format::{DictionaryHeader, Distribution, Field, INITIAL_OFFSETS};

/// The room for each table's description.
const DESCRIPTION: usize = 256;
const DESCRIBED: u8 = 2;
/// No match reaches this far.
const FARTHEST: usize = 0xf000_0000;

/// A Zstandard dictionary, ready for [`Codec::dictionary`](crate::standard::Codec::dictionary).
#[derive(Clone, Debug)]
pub struct Dictionary {
    pub(in crate::standard) image: Vec<u8>,
}

impl Dictionary {
    /// Reads a trained dictionary, as `zstd --train` writes it. Any other bytes are taken as raw content.
    pub fn new(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() >= FARTHEST {
            return Err(Error::BadDictionary("it is too long"));
        }
        Ok(match DictionaryHeader::parse(bytes)? {
            Some(header) => Self::assemble(
                header.id,
                header.offsets,
                descriptions(&bytes[8..])?,
                &bytes[header.header_len..],
            ),
            None => Self::raw(bytes),
        })
    }

    /// With no content, this is the state in which frames start without a dictionary.
    pub(in crate::standard) fn raw(content: &[u8]) -> Self {
        Self::assemble(0, INITIAL_OFFSETS, Default::default(), content)
    }

    fn assemble(id: u32, offsets: [u32; 3], descriptions: [Vec<u8>; 4], content: &[u8]) -> Self {
        let mut words = vec![id, content.len() as u32];
        words.extend(offsets);
        words.extend(descriptions.iter().map(|description| description.len() as u32));
        let mut image = bytemuck::cast_slice(&words).to_vec();
        for mut description in descriptions {
            description.resize(DESCRIPTION, 0);
            image.extend(description);
        }
        image.extend(content);
        Self { image }
    }
}

/// Cuts out the valid tables that `bytes` start with. Each FSE table gets a byte of modes, as in a block.
fn descriptions(bytes: &[u8]) -> Result<[Vec<u8>; 4], Error> {
    let first = usize::from(bytes[0]);
    let (weights, mut rest) = bytes.split_at(1 + if first < 128 { first } else { (first - 127).div_ceil(2) });
    let mut descriptions = [vec![], vec![], vec![], weights.to_vec()];
    for field in [Field::Offset, Field::MatchLength, Field::LiteralLength] {
        let table;
        (table, rest) = rest.split_at(Distribution::parse(rest, field)?.1);
        descriptions[field as usize] = [&[DESCRIBED << (6 - 2 * field as u8)], table].concat();
    }
    Ok(descriptions)
}
