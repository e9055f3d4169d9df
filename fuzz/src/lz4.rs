//! A plain reader of LZ4 frames that the CPU's and the GPU's are held to, and that can mend what it reads.

use twox_hash::XxHash32;

pub const MAGIC: [u8; 4] = 0x184d_2204u32.to_le_bytes();
pub const LEGACY_MAGIC: [u8; 4] = 0x184c_2102u32.to_le_bytes();
const LEGACY_BLOCK: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Invalid,
    OverLimit,
}

type Result<T> = std::result::Result<T, Refusal>;

/// Returns the content up to the first fault, and the fault. With `mend`, wrong checksums and sizes are overwritten.
pub fn read(input: &mut [u8], mend: bool, limit: usize) -> (Vec<u8>, Result<()>) {
    let mut reader = Reader { rest: input, mend, limit, content: Vec::new() };
    let outcome = reader.frames();
    (reader.content, outcome)
}

fn require(holds: bool) -> Result<()> {
    if holds { Ok(()) } else { Err(Refusal::Invalid) }
}

fn agree(field: &mut [u8], value: &[u8], mend: bool) -> Result<()> {
    if mend {
        field.copy_from_slice(value);
    }
    require(field == value)
}

struct Reader<'a> {
    rest: &'a mut [u8],
    mend: bool,
    limit: usize,
    content: Vec<u8>,
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a mut [u8]> {
        self.rest.split_off_mut(..len).ok_or(Refusal::Invalid)
    }

    fn word(&mut self) -> Result<usize> {
        Ok(u32::from_le_bytes(self.take(4)?.try_into().unwrap()) as usize)
    }

    fn checksum(&mut self, hash: u32) -> Result<()> {
        agree(self.take(4)?, &hash.to_le_bytes(), self.mend)
    }

    fn frames(&mut self) -> Result<()> {
        loop {
            match (self.word()? as u32).to_le_bytes() {
                MAGIC => self.frame()?,
                LEGACY_MAGIC => self.legacy_frame()?,
                [0x50..=0x5f, 0x2a, 0x4d, 0x18] => _ = self.word().and_then(|len| self.take(len))?,
                _ => return Err(Refusal::Invalid),
            }
            if self.rest.is_empty() {
                return Ok(());
            }
        }
    }

    /// It ends at whatever is too large to be the length of a block.
    fn legacy_frame(&mut self) -> Result<()> {
        let is_block =
            |word: &[u8; 4]| u32::from_le_bytes(*word) as usize <= LEGACY_BLOCK + LEGACY_BLOCK / 255 + 16;
        while self.rest.first_chunk().is_some_and(is_block) {
            let block = self.word().and_then(|len| self.take(len))?;
            self.decode(block, self.content.len(), LEGACY_BLOCK)?;
        }
        Ok(())
    }

    fn frame(&mut self) -> Result<()> {
        let &mut [flags, size_code, ..] = self.rest else { return Err(Refusal::Invalid) };
        // The lowest flag asks for a dictionary.
        require(flags & 0xc3 == 0x40 && size_code & 0xcf == 0x40)?;
        let (descriptor, header_checksum) = (self.take(2 + usize::from(flags & 8))?, self.take(1)?);
        let mend = self.mend;
        let mut seal = |descriptor: &[u8]| {
            agree(header_checksum, &[(XxHash32::oneshot(0, descriptor) >> 8) as u8], mend)
        };
        seal(descriptor)?;
        let (start, most) = (self.content.len(), 256 << (2 * (size_code >> 4)));
        while let header @ 1.. = self.word()? {
            let block = self.take(header & 0x7fff_ffff)?;
            require(block.len() <= most)?;
            if flags & 16 != 0 {
                self.checksum(XxHash32::oneshot(0, block))?;
            }
            match header >> 31 {
                0 => self.decode(block, if flags & 32 != 0 { self.content.len() } else { start }, most)?,
                _ => self.append(block)?,
            }
        }
        if flags & 8 != 0 {
            agree(&mut descriptor[2..], &((self.content.len() - start) as u64).to_le_bytes(), mend)?;
            seal(descriptor)?;
        }
        if flags & 4 != 0 {
            self.checksum(XxHash32::oneshot(0, &self.content[start..]))?;
        }
        Ok(())
    }

    /// Decodes a block of at most `most` bytes, whose matches may reach back to `floor` in the content.
    fn decode(&mut self, block: &[u8], floor: usize, most: usize) -> Result<()> {
        let mut out = vec![0; most.min(255 * block.len())];
        let len = lz4_flex::block::decompress_into_with_dict(block, &mut out, &self.content[floor..]);
        self.append(&out[..len.map_err(|_| Refusal::Invalid)?])
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.content.extend_from_slice(bytes);
        if self.content.len() <= self.limit { Ok(()) } else { Err(Refusal::OverLimit) }
    }
}
