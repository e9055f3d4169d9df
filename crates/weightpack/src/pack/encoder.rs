//! Choosing a chunk's codec, encoding it, and confirming that it decodes. Files and resident weights both use this.

use weightpack_rans::Encoder;

use super::gpu::FromGpu;
use crate::archive::ChunkCodec;
use crate::{Codec, Error, ErrorKind, Isa, Result};

const ZSTD_LEVEL: i32 = 3;

pub(crate) struct ChunkEncoder {
    isa: Isa,
    codec: Codec,
    /// Whether [`Codec::Auto`] may choose Zstandard.
    may_use_zstd: bool,
    rans: Encoder,
    decoded: Vec<u8>,
}

impl ChunkEncoder {
    pub(super) fn new(isa: Isa, codec: Codec) -> Self {
        Self { isa, codec, may_use_zstd: true, rans: Encoder::new(isa), decoded: Vec::new() }
    }

    /// An encoder whose chunks are in the tensor codec, or stored if that would not shrink them.
    pub(crate) fn tensor_codec_only(isa: Isa) -> Self {
        Self { may_use_zstd: false, ..Self::new(isa, Codec::Auto) }
    }

    /// Appends a confirmed payload to `out`. `width` is that of the data's values, if they have only one.
    pub(crate) fn encode(
        &mut self,
        data: &[u8],
        width: Option<usize>,
        out: &mut Vec<u8>,
    ) -> Result<ChunkCodec> {
        let start = out.len();
        let codec = self.encode_unconfirmed(data, width, out);
        self.confirm(codec, &out[start..], &[], data)?;
        Ok(codec)
    }

    /// As [`ChunkEncoder::encode`], for a payload that may yet be dropped. The caller confirms it if it is kept.
    pub(super) fn encode_unconfirmed(
        &mut self,
        data: &[u8],
        width: Option<usize>,
        out: &mut Vec<u8>,
    ) -> ChunkCodec {
        let codec = self.choose(data, width, out);
        if codec == ChunkCodec::Stored {
            out.extend_from_slice(data);
        }
        codec
    }

    /// A lower bound on the payload's length, found without encoding.
    pub(super) fn lower_bound(&mut self, data: &[u8], width: Option<usize>) -> usize {
        match width.and_then(|width| self.rans.estimate(data, width)) {
            Some(size) if !matches_may_pay(data, size) => size - size / 400,
            _ => 0,
        }
    }

    /// Decodes a payload that was just made.
    pub(super) fn decode(
        &mut self,
        codec: ChunkCodec,
        payload: &[u8],
        base: &[u8],
        len: usize,
    ) -> Result<&[u8]> {
        self.decoded.resize(len, 0);
        codec.decode_over(self.isa, payload, base, &mut self.decoded).map_err(|_| mismatch(codec))?;
        Ok(&self.decoded)
    }

    /// Fails unless a payload decodes to its source, which the user may then delete.
    pub(super) fn confirm(
        &mut self,
        codec: ChunkCodec,
        payload: &[u8],
        base: &[u8],
        data: &[u8],
    ) -> Result<()> {
        let is_right = codec == ChunkCodec::Stored || self.decode(codec, payload, base, data.len())? == data;
        if is_right { Ok(()) } else { Err(mismatch(codec)) }
    }

    /// Appends a confirmed payload for a chunk from the GPU to `out`, and leaves the chunk's bytes in `data`. The CPU
    /// encodes the chunk if the GPU declined it.
    pub(crate) fn accept(
        &mut self,
        chunk: FromGpu<'_>,
        width: usize,
        data: &mut [u8],
        out: &mut Vec<u8>,
    ) -> Result<ChunkCodec> {
        match chunk {
            FromGpu::Declined(source) => data.copy_from_slice(source),
            FromGpu::Encoded { payload, source_checksum } => {
                if ChunkCodec::Rans.decode(self.isa, payload, data).is_err()
                    || !source_checksum.confirms(data)
                {
                    return Err(mismatch(ChunkCodec::Rans));
                }
                out.extend_from_slice(payload);
                return Ok(ChunkCodec::Rans);
            }
        }
        self.encode(data, Some(width), out)
    }

    /// Appends the smallest payload, unless the data is best stored.
    fn choose(&mut self, data: &[u8], width: Option<usize>, out: &mut Vec<u8>) -> ChunkCodec {
        let mut best = Smallest { start: out.len(), out, codec: ChunkCodec::Stored, len: data.len() };
        match self.codec {
            Codec::Zstd => best.offer(ChunkCodec::Zstd, &weightpack_zstd::compress(data, ZSTD_LEVEL), 0),
            Codec::Lz4 => best.offer(ChunkCodec::Lz4, &lz4_flex::block::compress(data), 0),
            Codec::Auto => {
                let widths = match &width {
                    Some(width) => std::slice::from_ref(width),
                    None => &[2, 4],
                };
                for &width in widths {
                    if let Some(payload) = self.rans.encode(data, width) {
                        best.offer(ChunkCodec::Rans, payload, 0);
                    }
                }
                if self.may_use_zstd && best.len > 64 && (width.is_none() || matches_may_pay(data, best.len))
                {
                    // Zstandard decodes far more slowly, so it must save a twentieth, and more than padding.
                    let margin = (best.len / 20).max(32);
                    best.offer(ChunkCodec::Zstd, &weightpack_zstd::compress(data, ZSTD_LEVEL), margin);
                }
            }
        }
        best.codec
    }
}

/// The smallest payload so far, which lies in `out` from `start` on.
struct Smallest<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
    codec: ChunkCodec,
    len: usize,
}

impl Smallest<'_> {
    /// Takes a payload that is smaller by more than `margin`.
    fn offer(&mut self, codec: ChunkCodec, payload: &[u8], margin: usize) {
        if payload.len() + margin < self.len {
            self.out.truncate(self.start);
            self.out.extend_from_slice(payload);
            self.codec = codec;
            self.len = payload.len();
        }
    }
}

pub(super) fn mismatch(codec: ChunkCodec) -> Error {
    let cause = format!("a {} chunk did not decode to its source: faulty memory, or a bug", codec.name());
    Error::new(ErrorKind::Corrupt, cause)
}

/// Whether a codec that finds repeats is worth trying. `size` is what entropy coding alone achieves.
fn matches_may_pay(data: &[u8], size: usize) -> bool {
    may_have_matches(data.len(), size, repeated_share(data))
}

/// The same, from the share of a sample of the data's words that repeat an earlier one.
pub(super) fn may_have_matches(len: usize, size: usize, repeated_share: f32) -> bool {
    size < len / 4 || repeated_share > 1.0 / 16.0
}

/// Repeated rows and long runs raise it.
fn repeated_share(data: &[u8]) -> f32 {
    const STRIDE: usize = 128;
    let mut seen = [0u32; 4096];
    let repeats = data.as_chunks::<STRIDE>().0.iter().filter(|run| {
        let word = u64::from_le_bytes(*run.first_chunk().expect("a run is longer than a word"));
        let hash = word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let print = (hash >> 20) as u32;
        std::mem::replace(&mut seen[(hash >> 52) as usize], print) == print
    });
    repeats.count() as f32 / (data.len() / STRIDE).max(1) as f32
}
