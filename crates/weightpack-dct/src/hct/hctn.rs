//! HCTN: a tensor's own bytes in LZ4 or Zstandard blocks.

use half::f16;

use super::bytes::{self, Reader};
use super::plain::I4_GROUP;
use super::{Content, Dtype, Layout, Plain, ReadOptions, Tensor, shape, wrapper};
use crate::error::{Result, ensure, error, zeroed};
use crate::parallel;

const HEADER_LEN: usize = 64;
const HEADER_CHECKSUM: usize = 1;
const BLOCK_CHECKSUMS: usize = 2;
const QUANTISATION: usize = 4;

/// The most that a stored LZ4 byte can decode to: each byte of a match length adds 255.
const LZ4_MAX_EXPANSION: usize = 255;

struct Header {
    layout: Layout,
    zstd: bool,
    /// `None` is 4-bit.
    dtype: Option<Dtype>,
    flags: usize,
    decoded_len: usize,
    stored_len: usize,
    block_len: usize,
    blocks: usize,
    shape: Vec<usize>,
}

struct Quantisation {
    scheme: u8,
    has_group_scales: bool,
    scale: f32,
    zero_point: i8,
    group: usize,
}

struct Block<'a> {
    stored: &'a [u8],
    checksum: Option<u64>,
}

pub(super) fn parse(file: &[u8], options: &ReadOptions) -> Result<Tensor<'static>> {
    let mut reader = Reader::new(file, "HCTN file");
    let header = Header::parse(reader.take(HEADER_LEN)?, options)?;
    let quantisation =
        (header.flags & QUANTISATION != 0).then(|| Quantisation::read(&mut reader)).transpose()?;
    let len = shape::count(&header.shape, options.max_values)?;
    header.check_sizes(len)?;
    let decoded = decompress(&header, &index(&header, reader)?)?;
    let plain = match (header.dtype, quantisation.filter(|record| record.scheme != 0)) {
        (None, Some(Quantisation { group, .. })) if group != 0 && group != I4_GROUP => {
            return Err(error!(Unsupported, "HCTN with 4-bit groups of {group} is not supported"));
        }
        (None, _) => Plain::from_i4(&decoded, len)?,
        (Some(Dtype::I8), Some(record)) if record.has_group_scales => {
            return Err(error!(Unsupported, "HCTN with 8-bit group scales is not supported"));
        }
        (Some(Dtype::I8), Some(record)) => Plain::from_scaled_i8(&decoded, record.scale, record.zero_point)?,
        (Some(dtype), _) => Plain { dtype, bytes: decoded },
    };
    let Header { shape, layout, zstd, blocks, .. } = header;
    Ok(Tensor { shape, layout, zstd, fragments: blocks, content: Content::Plain(plain) })
}

impl Header {
    fn parse(header: &[u8], options: &ReadOptions) -> Result<Self> {
        let mut reader = Reader::new(&header[4..], "HCTN header");
        let (version, codec, dtype, flags) = (reader.u32()?, reader.u8()?, reader.u8()?, reader.u16()?);
        let (layout, known_flags) = match version {
            1 => (Layout::Hctn1, 0),
            2 => (Layout::Hctn2, HEADER_CHECKSUM | BLOCK_CHECKSUMS | QUANTISATION),
            _ => return Err(error!(Unsupported, "HCTN version {version} is not supported")),
        };
        if version == 2 && flags & HEADER_CHECKSUM != 0 {
            let stored = Reader::new(&header[56..], "HCTN header").u64()?;
            bytes::verify(&header[..56], stored).map_err(|error| error.within("HCTN header"))?;
        }
        ensure!(flags & !known_flags == 0, Unsupported, "{layout} with flags {flags:#x} is not supported");
        ensure!(codec <= 1, Unsupported, "HCTN codec {codec} is not supported");
        let dtypes = [Some(Dtype::F32), Some(Dtype::F16), Some(Dtype::Bf16), Some(Dtype::I8), None];
        let unknown = || error!(Unsupported, "HCTN dtype {dtype} is not supported");
        let dtype = *dtypes.get(usize::from(dtype)).ok_or_else(unknown)?;

        let (decoded_len, stored_len) = (reader.size()?, reader.size()?);
        let (block_len, blocks, rank) = (reader.u32()?, reader.u32()?, usize::from(reader.u8()?));
        let mut sides = vec![reader.size()?, reader.size()?, reader.size()?];
        if version == 2 {
            // The header's checksum lies over all but the low three bytes.
            sides[2] &= 0xff_ffff;
        }
        sides.truncate(rank);
        if let (4, Some(dtype)) = (rank, dtype) {
            // There is no room for a fourth dimension, but the size gives it.
            let slice_len = shape::count(&sides, usize::MAX)? * dtype.bytes();
            sides.extend(decoded_len.checked_div(slice_len));
        }
        let shape = shape::of_header(sides, rank, options)?;
        Ok(Self { layout, zstd: codec == 1, dtype, flags, decoded_len, stored_len, block_len, blocks, shape })
    }

    fn check_sizes(&self, len: usize) -> Result<()> {
        let Self { decoded_len, block_len, blocks, ref shape, .. } = *self;
        let groups = len.div_ceil(I4_GROUP);
        let fits = match self.dtype {
            Some(dtype) => decoded_len == len * dtype.bytes(),
            // The last group's nibbles may be padded.
            None => [len.div_ceil(2), groups * I4_GROUP / 2].contains(&decoded_len.wrapping_sub(2 * groups)),
        };
        ensure!(fits, WrongShape, "shape {shape:?} does not fit the decoded size of {decoded_len} bytes");
        ensure!(
            block_len > 0 && blocks == decoded_len.div_ceil(block_len),
            Corrupt,
            "{blocks} blocks of {block_len} bytes do not make the decoded size of {decoded_len} bytes"
        );
        Ok(())
    }
}

impl Quantisation {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            scheme: reader.u8()?,
            has_group_scales: reader.u8()? != 0,
            scale: f16::from_bits(reader.u16()? as u16).to_f32(),
            zero_point: reader.u8()?.cast_signed(),
            group: reader.u16()? | usize::from(reader.u8()?) << 16,
        })
    }
}

/// Finds the blocks, and checks that each is long enough to decode to its share.
fn index<'a>(header: &Header, mut reader: Reader<'a>) -> Result<Vec<Block<'a>>> {
    let checksums = header.flags & BLOCK_CHECKSUMS != 0;
    // Without checksums, version 2 is written with long entries and specified with short ones.
    let short_len = header.blocks.saturating_mul(8).saturating_add(header.stored_len);
    let long = header.layout == Layout::Hctn2 && (checksums || reader.rest().len() != short_len);
    let mut entries =
        Reader::new(reader.take(header.blocks.saturating_mul(if long { 16 } else { 8 }))?, "index");
    let data = reader.take(header.stored_len)?;
    ensure!(reader.rest().is_empty(), Corrupt, "{} bytes follow the last block", reader.rest().len());

    let expansion = if header.zstd { wrapper::MAX_EXPANSION } else { LZ4_MAX_EXPANSION };
    let mut blocks = Vec::new();
    let mut end = 0;
    for number in 0..header.blocks {
        let (offset, len) = (entries.u32()?, entries.u32()?);
        let checksum = long.then(|| entries.u64()).transpose()?.filter(|_| checksums);
        // Offsets have 32 bits, and wrap in a file of over 4 GiB.
        let stored = data.get(end..end + len).filter(|_| offset as u32 == end as u32);
        let stored = stored.ok_or_else(|| error!(Corrupt, "block {number} is out of place in the index"))?;
        ensure!(
            header.block_len.min(header.decoded_len - number * header.block_len)
                <= len.saturating_mul(expansion),
            WrongShape,
            "shape {:?} is too large for the {len} bytes present in block {number}",
            header.shape
        );
        blocks.push(Block { stored, checksum });
        end += len;
    }
    ensure!(end == data.len(), Corrupt, "the blocks take {end} bytes, but the header says {}", data.len());
    Ok(blocks)
}

fn decompress(header: &Header, blocks: &[Block<'_>]) -> Result<Vec<u8>> {
    let mut decoded = zeroed(header.decoded_len)?;
    let per_task = blocks.len().div_ceil(parallel::tasks(header.decoded_len)).max(1);
    let tasks = decoded.chunks_mut(per_task * header.block_len).zip(blocks.chunks(per_task)).enumerate();
    let results = parallel::map(tasks, |(task, (output, blocks))| {
        let mut blocks = (task * per_task..).zip(blocks).zip(output.chunks_mut(header.block_len));
        blocks.try_for_each(|((number, block), output)| {
            block.decode(header.zstd, output).map_err(|error| error.within(format_args!("block {number}")))
        })
    });
    results.into_iter().collect::<Result<()>>()?;
    Ok(decoded)
}

impl Block<'_> {
    fn decode(&self, zstd: bool, output: &mut [u8]) -> Result<()> {
        self.checksum.map_or(Ok(()), |checksum| bytes::verify(self.stored, checksum))?;
        if zstd {
            return wrapper::decompress_exact(self.stored, output);
        }
        let len = lz4_flex::block::decompress_into(self.stored, output)
            .map_err(|error| error!(Corrupt, "the LZ4 data is damaged: {error}"))?;
        ensure!(len == output.len(), Corrupt, "it decodes to {len} bytes, not {}", output.len());
        Ok(())
    }
}
