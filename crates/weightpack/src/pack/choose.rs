//! Choosing a chunk's codec, and encoding it.

use weightpack_rans::Encoder;

use super::gpu::Draft;
use crate::archive::ChunkCodec;
use crate::{Codec, Error, ErrorKind, Isa, Result};

const ZSTD_LEVEL: i32 = 3;

pub(super) struct ChunkEncoder {
    isa: Isa,
    codec: Codec,
    rans: Encoder,
    decoded: Vec<u8>,
}

impl ChunkEncoder {
    pub(super) fn new(isa: Isa, codec: Codec) -> Self {
        Self { isa, codec, rans: Encoder::new(isa), decoded: Vec::new() }
    }

    /// Appends the payload to `out`.
    pub(super) fn encode(&mut self, data: &[u8], width: Option<usize>, out: &mut Vec<u8>) -> ChunkCodec {
        let codec = self.choose(data, width, out);
        out.extend_from_slice(if codec == ChunkCodec::Stored { data } else { &[] });
        codec
    }

    /// A length that the payload would be sure to pass, found without encoding.
    pub(super) fn floor(&mut self, data: &[u8], width: Option<usize>) -> usize {
        let estimate = width.and_then(|width| self.rans.estimate(data, width));
        estimate.filter(|&size| !matches_may_pay(data, size)).map_or(0, |size| size - size / 400)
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

    /// Fails unless a payload decodes to its source, which may be deleted on our word.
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

    /// Decodes the GPU's payload into `data` and confirms it. Appends it to `out` and returns true, unless the data
    /// is of a kind that the CPU's other forms suit better.
    pub(super) fn adopt(
        &self,
        (payload, witness): Draft<'_>,
        data: &mut [u8],
        out: &mut Vec<u8>,
    ) -> Result<bool> {
        if ChunkCodec::Rans.decode(self.isa, payload, data).is_err() || !witness.confirms(data) {
            return Err(mismatch(ChunkCodec::Rans));
        }
        let stands = !matches_may_pay(data, payload.len());
        out.extend_from_slice(if stands { payload } else { &[] });
        Ok(stands)
    }

    /// Appends the smallest payload, unless the data is best stored.
    fn choose(&mut self, data: &[u8], width: Option<usize>, out: &mut Vec<u8>) -> ChunkCodec {
        let (start, mut best) = (out.len(), (ChunkCodec::Stored, data.len()));
        let mut offer = |codec, payload: &[u8], margin: usize| {
            if payload.len() + margin < best.1 {
                out.truncate(start);
                out.extend_from_slice(payload);
                best = (codec, payload.len());
            }
            best.1
        };
        match self.codec {
            Codec::Zstd => _ = offer(ChunkCodec::Zstd, &weightpack_zstd::compress(data, ZSTD_LEVEL), 0),
            Codec::Lz4 => _ = offer(ChunkCodec::Lz4, &lz4_flex::block::compress(data), 0),
            Codec::Auto => {
                let mut size = data.len();
                for &width in width.as_ref().map_or(&[2, 4][..], std::slice::from_ref) {
                    size = self
                        .rans
                        .encode(data, width)
                        .map_or(size, |payload| offer(ChunkCodec::Rans, payload, 0));
                }
                if size > 64 && (width.is_none() || matches_may_pay(data, size)) {
                    // Zstandard decodes far more slowly, so it must save a twentieth, and more than padding.
                    offer(
                        ChunkCodec::Zstd,
                        &weightpack_zstd::compress(data, ZSTD_LEVEL),
                        (size / 20).max(32),
                    );
                }
            }
        }
        best.0
    }
}

fn mismatch(codec: ChunkCodec) -> Error {
    let cause = format!("a {} chunk did not decode to its source: faulty memory, or a bug", codec.name());
    Error::new(ErrorKind::Corrupt, cause)
}

/// `size` is what entropy coding alone achieves.
fn matches_may_pay(data: &[u8], size: usize) -> bool {
    size < data.len() / 4 || has_repeats(data)
}

/// Whether a sample of the data's words shows repeated rows or long runs.
fn has_repeats(data: &[u8]) -> bool {
    const STRIDE: usize = 128;
    let mut seen = [0u32; 4096];
    let repeats = data.as_chunks::<STRIDE>().0.iter().filter(|run| {
        let word = u64::from_le_bytes(*run.first_chunk().expect("a run is longer than a word"));
        let hash = word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let print = (hash >> 20) as u32;
        std::mem::replace(&mut seen[(hash >> 52) as usize], print) == print
    });
    repeats.count() * 16 > data.len() / STRIDE
}
