//! What the fuzz targets share: how their inputs are read, and how checksums and sizes in them are mended.

pub mod file;
pub mod gpu;
pub mod hct;
pub mod lz4;
pub mod payload;

/// Puts `computed` in place of the last `stored` in the input, if there is one.
pub fn replace<const N: usize>(input: &mut [u8], stored: [u8; N], computed: [u8; N]) -> Option<()> {
    let at = input.windows(N).rposition(|window| window == stored)?;
    input[at..at + N].copy_from_slice(&computed);
    Some(())
}

/// Mends the checksums of the first few Zstandard frames, from what the decoder says of them.
pub fn mend_zstd(frames: &mut [u8], decode: impl Fn(&[u8]) -> Result<Vec<u8>, weightpack_zstd::Error>) {
    for _ in 0..4 {
        let Err(weightpack_zstd::Error::ChecksumMismatch { stored, computed }) = decode(frames) else {
            return;
        };
        replace(frames, stored.to_le_bytes(), computed.to_le_bytes());
    }
}

/// Makes a layer blob's sizes agree with its rows and its payload, whose content may have up to `limit` bytes.
pub fn mend_blob(blob: &mut [u8], limit: usize) {
    let is_frame = |at: usize| blob.get(at..at + 4) == Some(&weightpack_zstd::format::MAGIC);
    let Some((fields, len)) = [(4, 21), (8, 48)].into_iter().find(|&(_, len)| is_frame(len)) else { return };
    let (header, payload) = blob.split_at_mut(len);
    let Some([rows, cols, values, payload_len]) = header[fields..].as_chunks_mut().0.first_chunk_mut() else {
        return;
    };
    mend_zstd(payload, |frames| weightpack_zstd::decompress(frames, limit));
    let count = u32::from_le_bytes(*rows);
    if let Ok(content) = weightpack_zstd::decompress(payload, limit) {
        *cols = (content.len() as u32 / count.max(1)).to_le_bytes();
    }
    *values = count.wrapping_mul(u32::from_le_bytes(*cols)).to_le_bytes();
    *payload_len = (payload.len() as u32).to_le_bytes();
}
