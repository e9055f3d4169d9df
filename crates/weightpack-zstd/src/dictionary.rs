//! Dictionaries.

use std::fmt;
use std::sync::Arc;

use crate::error::Result;
use crate::format::{DictionaryHeader, INITIAL_OFFSETS};
use crate::tables::Tables;

/// Content that both sides know in advance, which helps small inputs most. Clones share their memory.
#[derive(Clone)]
pub struct Dictionary(Arc<Parsed>);

struct Parsed {
    content: Vec<u8>,
    trained: Option<(DictionaryHeader, Box<Tables>)>,
}

impl Dictionary {
    /// Reads a trained dictionary, as `zstd --train` writes it. Any other bytes are taken as raw content.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        let header = DictionaryHeader::parse(bytes)?;
        let content = bytes[header.as_ref().map_or(0, |header| header.header_len)..].to_vec();
        let trained = header.map(|header| {
            let tables = Tables::of_dictionary(&header);
            (header, tables)
        });
        Ok(Self(Arc::new(Parsed { content, trained })))
    }

    /// Takes the bytes as raw content, whatever they start with. The reference of a patch is such a dictionary.
    pub fn raw(content: Vec<u8>) -> Self {
        Self(Arc::new(Parsed { content, trained: None }))
    }

    /// The number by which frames name this dictionary; 0 for raw content.
    pub fn id(&self) -> u32 {
        self.header().map_or(0, |header| header.id)
    }

    /// The bytes that matches can refer to.
    pub fn content(&self) -> &[u8] {
        &self.0.content
    }

    /// The tables and offsets of a trained dictionary.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn header(&self) -> Option<&DictionaryHeader> {
        self.0.trained.as_ref().map(|(header, _)| header)
    }

    pub(crate) fn offsets(&self) -> [u32; 3] {
        self.header().map_or(INITIAL_OFFSETS, |header| header.offsets)
    }

    pub(crate) fn tables(&self) -> Option<&Tables> {
        self.0.trained.as_ref().map(|(_, tables)| &**tables)
    }
}

impl fmt::Debug for Dictionary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dictionary").field("id", &self.id()).field("len", &self.content().len()).finish()
    }
}
