//! What holds for a file of any format.

use std::io::Cursor;

use weightpack::{Checkpoint, Options, Tensor};
use weightpack_testkit::reference;

/// A larger tensor is not loaded.
pub const LIMIT: usize = 1 << 20;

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
    let plain = Checkpoint::from_source("input", input.to_vec());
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
