//! The sections of the index that only some archives have: the links to a base, and the mark of a lossy one.

use std::ops::Range;
use std::path::Component::{Prefix, RootDir};
use std::path::Path;

use super::fields::Fields;
use super::{ChunkCodec, Entry};
use crate::{Error, ErrorKind, Result};

pub(super) const BASE_TAG: [u8; 4] = *b"BASE";
pub(super) const PATHS_TAG: [u8; 4] = *b"path";
pub(super) const LOSS_TAG: [u8; 4] = *b"LOSS";

/// What an archive needs of its base.
#[derive(Clone, Debug, Default)]
pub(crate) struct Links {
    /// What the base was called.
    pub(crate) name: String,
    /// Where its files were, from the archive's folder, if both were local.
    pub(crate) paths: Vec<String>,
    pub(crate) tensors: Vec<String>,
    /// In the order of their chunks.
    pub(crate) links: Vec<Link>,
}

/// The bytes of the base that one chunk is a difference from.
#[derive(Clone, Debug)]
pub(crate) struct Link {
    pub(crate) chunk: u32,
    /// The chunk's place in the source.
    pub(crate) range: Range<u64>,
    /// A position in [`Links::tensors`], and an offset in that tensor.
    pub(crate) tensor: u32,
    pub(crate) offset: u64,
    pub(crate) digest: u64,
}

impl Links {
    /// The links of the chunks that hold any of these bytes of the source.
    pub(crate) fn within(&self, range: &Range<u64>) -> &[Link] {
        if range.is_empty() {
            return &[];
        }
        let from = &self.links[self.links.partition_point(|link| link.range.end <= range.start)..];
        &from[..from.partition_point(|link| link.range.start < range.end)]
    }

    /// The error for a read that needs the base, and has another.
    pub(crate) fn wrong_base(&self, cause: impl std::fmt::Display) -> Error {
        let cause = format_args!("it is a difference from the base model \"{}\", {cause}", self.name);
        Error::new(ErrorKind::WrongBase, cause)
    }

    /// The error for a read that needs the base, and has none.
    pub(crate) fn missing(&self) -> Error {
        self.wrong_base("and no base was given")
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut out = (self.tensors.len() as u32).to_le_bytes().to_vec();
        out.extend(texts(std::iter::once(&self.name).chain(&self.tensors)));
        for link in &self.links {
            out.extend([link.chunk, link.tensor].map(u32::to_le_bytes).as_flattened());
            out.extend([link.offset, link.digest].map(u64::to_le_bytes).as_flattened());
        }
        out
    }

    pub(super) fn paths_to_bytes(&self) -> Vec<u8> {
        texts(self.paths.iter())
    }

    pub(super) fn read(mut fields: Fields<'_>, paths: Option<Fields<'_>>, entries: &[Entry]) -> Result<Self> {
        let count = fields.u32()?;
        let name = fields.text()?;
        let tensors = (0..count).map(|_| fields.text()).collect::<Result<_>>()?;
        let mut links: Vec<Link> = Vec::new();
        while !fields.is_empty() {
            let chunk = fields.u32()?;
            let tensor = fields.u32()?;
            let offset = fields.u64()?;
            let digest = fields.u64()?;
            let is_in_order = tensor < count && links.last().is_none_or(|last| last.chunk < chunk);
            match entries.get(chunk as usize) {
                Some(entry)
                    if is_in_order && matches!(entry.codec, ChunkCodec::Filtered | ChunkCodec::Sparse) =>
                {
                    links.push(Link { chunk, range: entry.start..entry.end(), tensor, offset, digest });
                }
                _ => return Err(Error::corrupt("a link to its base is invalid")),
            }
        }
        Ok(Self { name, paths: read_paths(paths.unwrap_or(Fields(&[])))?, tensors, links })
    }
}

fn texts<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<u8> {
    let mut out = Vec::new();
    for text in texts {
        out.extend((text.len() as u32).to_le_bytes());
        out.extend(text.as_bytes());
    }
    out
}

fn read_paths(mut fields: Fields<'_>) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    while !fields.is_empty() {
        let path = fields.text()?;
        let is_relative = Path::new(&path).components().all(|part| !matches!(part, Prefix(_) | RootDir));
        if path.is_empty() || !is_relative {
            return Err(Error::corrupt("the path of its base is not a relative one"));
        }
        paths.push(path);
    }
    Ok(paths)
}

/// How far a lossy archive is from its source.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Loss {
    /// The bits for each weight that were asked for.
    pub bits: f64,
    /// The bytes of the source that were rounded. The rest are exact.
    pub bytes: u64,
    /// The bytes that those take in the archive.
    pub stored_bytes: u64,
    /// The number of weights in them.
    pub weights: u64,
    /// The root mean square of their errors, over that of their values.
    pub relative_error: f64,
}

impl Loss {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        let words =
            [self.bits.to_bits(), self.bytes, self.stored_bytes, self.weights, self.relative_error.to_bits()];
        words.map(u64::to_le_bytes).concat()
    }

    pub(super) fn read(mut fields: Fields<'_>) -> Result<Self> {
        let loss = Self {
            bits: f64::from_bits(fields.u64()?),
            bytes: fields.u64()?,
            stored_bytes: fields.u64()?,
            weights: fields.u64()?,
            relative_error: f64::from_bits(fields.u64()?),
        };
        if fields.is_empty() { Ok(loss) } else { Err(Error::corrupt("its mark of loss is too long")) }
    }

    /// The loss of two archives together. Their errors are weighted by their numbers of weights.
    pub(crate) fn join(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        let (Some(a), Some(b)) = (first, second) else { return first.or(second) };
        let weights = a.weights.saturating_add(b.weights);
        let squares = [a, b].map(|loss| loss.relative_error.powi(2) * loss.weights as f64);
        Some(Self {
            bits: a.bits.min(b.bits),
            bytes: a.bytes.saturating_add(b.bytes),
            stored_bytes: a.stored_bytes.saturating_add(b.stored_bytes),
            weights,
            relative_error: ((squares[0] + squares[1]) / weights.max(1) as f64).sqrt(),
        })
    }
}

impl std::fmt::Display for Loss {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} weights rounded to {:.3} bits each, with a relative error of {:.3}%",
            self.weights,
            8.0 * self.stored_bytes as f64 / self.weights.max(1) as f64,
            100.0 * self.relative_error
        )
    }
}
