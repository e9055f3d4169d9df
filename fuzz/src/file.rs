//! What holds for a file of any format.

use std::io::{self, Cursor};

use weightpack::{Checkpoint, Options, Source, Tensor};
use weightpack_testkit::reference;

/// A larger tensor is not loaded.
pub const LIMIT: usize = 1 << 20;

/// Bytes that say they are on a server, for which parsers leave out some reads.
struct Remote(Vec<u8>);

impl Source for Remote {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_at(offset, buffer)
    }

    fn is_remote(&self) -> bool {
        true
    }
}

/// Half of all inputs are opened as remote.
pub fn open(input: Vec<u8>) -> weightpack::Result<Checkpoint> {
    if input.iter().fold(0, |sum, byte| sum ^ byte) < 128 {
        Checkpoint::from_source("input", input)
    } else {
        Checkpoint::from_source("input", Remote(input))
    }
}

pub fn options() -> Options {
    Options::new().threads(1).best(true)
}

fn packed(input: &[u8], options: &Options) -> Option<Checkpoint> {
    let mut archive = Cursor::new(Vec::new());
    weightpack::pack("input", input, &mut archive, options).expect("any bytes can be packed");
    let restored = reference::archive(archive.get_ref(), |_, payload, len| {
        weightpack_zstd::decompress(payload, len).ok()
    });
    assert!(restored.as_deref() == Some(input), "the archive differs from its source");
    Checkpoint::from_source("input", archive.into_inner()).ok()
}

/// Whatever the file is, it is archived exactly, and a tensor that loads from both it and the archive is the same.
pub fn check(input: &[u8]) {
    let options = options();
    let plain = open(input.to_vec());
    // Packing is far slower than parsing, so only some inputs get it.
    let is_chosen = input.iter().fold(0, |sum, byte| sum ^ byte) % 16 == 0;
    let packed = is_chosen.then(|| packed(input, &options)).flatten();
    let load = |tensor: &Tensor| Some(weightpack::load([tensor], &options).ok()?.0[0].to_vec());
    for tensor in
        plain.iter().flat_map(Checkpoint::tensors).filter(|tensor| tensor.byte_len() < LIMIT).take(8)
    {
        let twin = packed.as_ref().and_then(|packed| load(packed.tensor(tensor.name()).ok()?));
        assert!(load(tensor).zip(twin).is_none_or(|(plain, packed)| plain == packed), "{tensor:?} differs");
    }
}
