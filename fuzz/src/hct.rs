//! An HCT file, with its checksums mended.

use weightpack_dct::ErrorKind;
use weightpack_dct::hct::{ReadOptions, parse};

use crate::replace;

pub struct Case {
    pub file: Vec<u8>,
    pub options: ReadOptions,
    /// A number under 16 for the target's own use.
    pub variant: usize,
}

impl Case {
    /// The input is the rows and the columns of a shape to give, unless they are 0; a byte of flags; and the file. Of
    /// the flags, the lowest bit keeps the checksums as they are, the next wraps the file in Zstandard once it is
    /// mended, and the next two are the fragments to read, unless they are 0.
    pub fn new(input: &[u8], max_values: usize) -> Option<Self> {
        let &[rows, cols, flags, ref file @ ..] = input else { return None };
        let (mut file, mut options) = (file.to_vec(), ReadOptions::new().max_values(max_values));
        if (rows, cols) != (0, 0) {
            options = options.shape(&[rows.into(), cols.into()]);
        }
        if let count @ 1.. = flags >> 2 & 3 {
            options = options.first_fragments(count.into());
        }
        if flags & 1 == 0 {
            (0..8).try_for_each(|_| mend_one(&mut file, &options));
        }
        if flags & 2 != 0 {
            file = weightpack_zstd::compress(&file, 1);
        }
        Some(Self { file, options, variant: usize::from(flags >> 4) })
    }
}

/// Mends the first wrong checksum, from what the error says of it.
fn mend_one(file: &mut [u8], options: &ReadOptions) -> Option<()> {
    let message = parse(file, options).err().filter(|error| error.kind() == ErrorKind::Checksum)?.to_string();
    let after =
        |word| Some(u64::from_str_radix(message.split_once(word)?.1.get(..16)?, 16).ok()?.to_le_bytes());
    replace(file, after("stored ")?, after("computed ")?)
}
