//! Spectral HTNS: every DCT coefficient as f32, dealt out to the fragments in turn.

use std::borrow::Cow;

use super::bytes::{self, Reader};
use super::spectrum::Storage;
use super::{Content, Layout, Precision, ReadOptions, Spectrum, Tensor, shape, wrapper};
use crate::error::{Result, ensure, error, zeroed};
use crate::parallel;
use crate::transform::check_sides;

const HEADER_LEN: usize = 96;
const ENTRY_LEN: usize = 24;
/// A fragment's magic number and four counts.
const FRAGMENT_FIELDS: usize = 20;
const HEADER_CHECKSUM: usize = 1;
const FRAGMENT_CHECKSUMS: usize = 2;
const FRAGMENT_ZSTD: usize = 1;

struct Header {
    checksums: bool,
    fragments: usize,
    shape: Vec<usize>,
    len: usize,
    rows: usize,
}

struct Fragment<'a> {
    stored: &'a [u8],
    zstd: bool,
    decoded_len: usize,
    checksum: u64,
}

pub(super) fn parse(file: &[u8], options: &ReadOptions) -> Result<Tensor<'static>> {
    let mut reader = Reader::new(file, "HTNS file");
    let header = Header::parse(reader.take(HEADER_LEN)?, options)?;
    let Header { len, rows, fragments: total, .. } = header;
    let mut fragments = index(&header, reader)?;
    fragments.truncate(options.fragments.unwrap_or(total));

    let mut lanes: Vec<Option<Cow<'_, [u8]>>> = vec![None; total];
    for (number, fragment) in fragments.iter().enumerate() {
        let decoded = fragment.decode(&header);
        let (start, payload) = decoded.map_err(|error| error.within(format_args!("fragment {number}")))?;
        ensure!(lanes[start].replace(payload).is_none(), Corrupt, "two fragments start at position {start}");
    }

    let mut storage = Storage::zeroed(len, len, Precision::F32)?;
    let (bitmap, values) = storage.parts_mut();
    bitmap.fill(0xff);
    if let Some(padded) = bitmap.get_mut(len / 8) {
        *padded = (1 << (len % 8)) - 1;
    }
    // A piece is some whole turns round the fragments, small enough to stay in the cache.
    let turns = parallel::GRAIN.div_ceil(total);
    parallel::map(values.as_chunks_mut::<4>().0.chunks_mut(turns * total).enumerate(), |(number, piece)| {
        for (start, payload) in lanes.iter().enumerate() {
            let Some(payload) = payload else { continue };
            let lane = payload[FRAGMENT_FIELDS..].as_chunks().0.iter().skip(number * turns);
            piece.iter_mut().skip(start).step_by(total).zip(lane).for_each(|(slot, value)| *slot = *value);
        }
    });

    Ok(Tensor {
        shape: header.shape,
        layout: Layout::Htns,
        zstd: fragments.iter().any(|fragment| fragment.zstd),
        fragments: fragments.len(),
        content: Content::Spectrum(Spectrum::new(rows, len / rows, Precision::F32, storage)?),
    })
}

impl Header {
    fn parse(header: &[u8], options: &ReadOptions) -> Result<Self> {
        let mut reader = Reader::new(&header[4..], "HTNS header");
        let (version, encoding, _codec, flags) = (reader.u32()?, reader.u8()?, reader.u8()?, reader.u16()?);
        ensure!(version == 1, Unsupported, "HTNS version {version} is not supported");
        if flags & HEADER_CHECKSUM != 0 {
            let stored = Reader::new(&header[88..], "HTNS header").u64()?;
            bytes::verify(&header[..88], stored).map_err(|error| error.within("HTNS header"))?;
        }
        ensure!(encoding != 1, Unsupported, "HTNS with the random projection encoding is not supported");
        ensure!(encoding != 2, Unsupported, "HTNS with the low-rank encoding is not supported");
        ensure!(encoding == 0, Unsupported, "HTNS encoding {encoding} is not supported");
        let fragments = reader.u16()?;
        ensure!(fragments > 0, Corrupt, "the HTNS file has no fragments");

        let mut reader = Reader::new(&header[33..], "HTNS header");
        let rank = usize::from(reader.u8()?);
        let sides = (0..rank.min(4)).map(|_| reader.size()).collect::<Result<_>>()?;
        let shape = shape::of_header(sides, rank, options)?;
        let len = shape::count(&shape, options.max_values)?;
        ensure!(len > 0, WrongShape, "the stored shape {shape:?} is empty");
        // Unlike V3, the first dimension gives the rows.
        let rows = if shape.len() < 2 { 1 } else { shape[0] };
        check_sides(rows, len / rows)?;
        Ok(Self { checksums: flags & FRAGMENT_CHECKSUMS != 0, fragments, shape, len, rows })
    }
}

/// Finds the fragments, and checks that together they can hold the tensor.
fn index<'a>(header: &Header, mut reader: Reader<'a>) -> Result<Vec<Fragment<'a>>> {
    let mut entries = Reader::new(reader.take(header.fragments * ENTRY_LEN)?, "index");
    let data_start = reader.position();
    let mut fragments = Vec::new();
    let mut room = 0usize;
    for number in 0..header.fragments {
        let (_index, flags, offset) = (entries.u16()?, entries.u16()?, entries.u32()?);
        let (stored_len, decoded_len, checksum) = (entries.u32()?, entries.u32()?, entries.u64()?);
        let in_place = offset as u32 == (reader.position() - data_start) as u32;
        ensure!(in_place, Corrupt, "fragment {number} is out of place in the index");
        let stored =
            reader.take(stored_len).map_err(|error| error.within(format_args!("fragment {number}")))?;
        let zstd = flags & FRAGMENT_ZSTD != 0;
        let possible = match zstd {
            true => decoded_len <= stored_len.saturating_mul(wrapper::MAX_EXPANSION),
            false => decoded_len == stored_len,
        };
        ensure!(
            possible,
            Corrupt,
            "fragment {number} cannot decode from {stored_len} bytes to {decoded_len}"
        );
        room = room.saturating_add(decoded_len);
        fragments.push(Fragment { stored, zstd, decoded_len, checksum });
    }
    ensure!(reader.rest().is_empty(), Corrupt, "{} bytes follow the last fragment", reader.rest().len());
    let shape = &header.shape;
    ensure!(header.len <= room / 4, WrongShape, "shape {shape:?} is too large for the {room} bytes present");
    Ok(fragments)
}

impl<'a> Fragment<'a> {
    /// The fragment's first position, and its checked payload.
    fn decode(&self, header: &Header) -> Result<(usize, Cow<'a, [u8]>)> {
        if header.checksums {
            bytes::verify(self.stored, self.checksum)?;
        }
        let mut payload = Cow::Borrowed(self.stored);
        if self.zstd {
            // No layout takes more than twelve bytes a value.
            let limit = header.len.saturating_mul(12).saturating_add(FRAGMENT_FIELDS);
            ensure!(
                self.decoded_len <= limit,
                Corrupt,
                "{} bytes are too many for the shape",
                self.decoded_len
            );
            payload = zeroed(self.decoded_len)?.into();
            wrapper::decompress_exact(self.stored, payload.to_mut())?;
        }
        let mut reader = Reader::new(&payload, "fragment");
        match reader.take(4)? {
            b"SV03" => {}
            b"SV02" => return Err(error!(Unsupported, "HTNS with SV02 fragments is not supported")),
            _ => {
                return Err(error!(Unsupported, "HTNS with index-and-value (V1) fragments is not supported"));
            }
        }
        let (len, stride, start, count) = (reader.u32()?, reader.u32()?, reader.u32()?, reader.u32()?);
        ensure!(
            len == header.len,
            WrongShape,
            "it belongs to {len} values, but the shape is {:?}",
            header.shape
        );
        ensure!(
            stride == header.fragments && start < stride,
            Corrupt,
            "it calls itself number {start} of {stride}, in a file of {} fragments",
            header.fragments
        );
        let (share, held) = (len.saturating_sub(start).div_ceil(stride), reader.rest().len());
        ensure!(
            count == share && held == 4 * share,
            Corrupt,
            "it has {count} values in {held} bytes, not {share}"
        );
        Ok((start, payload))
    }
}
