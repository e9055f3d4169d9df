//! The rows of the matrix.

use std::fs;
use std::path::Path;

use crate::Result;

/// Only this much of a file from the command line is used.
const MAX_FILE: usize = 12 << 20;

/// Content, as messages that are each a frame of their own.
pub struct Input {
    pub name: String,
    pub messages: Vec<Vec<u8>>,
    pub dictionary: Vec<u8>,
    /// The frame that the content was published as.
    pub original: Option<Vec<u8>>,
}

impl Input {
    pub fn new(name: &str, messages: Vec<Vec<u8>>) -> Self {
        Self { name: name.into(), messages, dictionary: Vec::new(), original: None }
    }

    pub fn len(&self) -> usize {
        self.messages.iter().map(Vec::len).sum()
    }

    pub fn of_file(path: &Path) -> Result<Self> {
        let mut content = Vec::new();
        let file = fs::File::open(path).map_err(|error| format!("{}: {error}", path.display()))?;
        std::io::Read::read_to_end(&mut std::io::Read::take(file, MAX_FILE as u64), &mut content)?;
        Ok(Self::new(&path.file_name().unwrap_or_default().to_string_lossy(), vec![content]))
    }

    /// A stand-in for real weights, where those are not to hand: 2 MiB of bf16 values with a bell-shaped spread.
    pub fn bell_bf16() -> Self {
        let mut state = 1u64;
        let values = (0..1 << 20).flat_map(|_| {
            state = state.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(1);
            let sum: f32 = (1..5).map(|i| f32::from((state >> (12 * i + 4)) as u16 & 4095) - 2047.5).sum();
            (((sum / 100_000.0).to_bits() >> 16) as u16).to_le_bytes()
        });
        Self::new("bell.bf16", vec![values.collect()])
    }

    /// The first `len` bytes or so of the content.
    pub fn start(&self, len: usize) -> Self {
        let count = (len / self.messages[0].len()).max(1);
        let messages =
            self.messages.iter().take(count).map(|message| message[..message.len().min(len)].to_vec());
        Self { dictionary: self.dictionary.clone(), ..Self::new(&self.name, messages.collect()) }
    }

    /// 256 KiB of messages from all over this file: too many for a branch predictor to learn.
    pub fn cut(&self, kib: usize) -> Self {
        let (content, len) = (&self.messages[0], kib << 10);
        let parts = content.chunks_exact((content.len() / (256 / kib)).max(len));
        Self::new(&format!("{}/{kib}K", self.name), parts.map(|part| part[..len].to_vec()).collect())
    }
}

/// The public corpus: real files, z000033, and messages with and without a dictionary.
pub fn corpus(folder: &Path) -> Result<Vec<Input>> {
    let read = |name: &str| {
        fs::read(folder.join(name)).map_err(|error| format!("{}: {error}", folder.join(name).display()))
    };
    let mut inputs = Vec::new();
    for (name, path) in [
        ("z000033", "decodecorpus/z000033.zst"),
        ("alice29", "corpus/alice29.txt.zst"),
        ("geo", "corpus/geo.protodata.zst"),
        ("mr", "corpus/silesia-mr.zst"),
        ("xml", "corpus/silesia-xml.zst"),
    ] {
        let frame = read(path)?;
        let content = weightpack_zstd::decompress(&frame, MAX_FILE)?;
        inputs.push(Input { original: Some(frame), ..Input::new(name, vec![content]) });
    }
    let messages = [1, 4, 16].map(|kib| inputs[4].cut(kib));
    inputs.extend(messages);

    let dictionary = read("dict_tests/dictionary")?;
    let options =
        weightpack_zstd::DecompressOptions::new().dictionary(weightpack_zstd::Dictionary::new(&dictionary)?);
    let mut context = weightpack_zstd::Decompressor::with_options(options);
    let mut paths = fs::read_dir(folder.join("dict_tests/files"))?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    paths.sort();
    let units = paths
        .iter()
        .map(|path| Ok(context.decompress(&fs::read(path)?, MAX_FILE)?))
        .collect::<Result<_>>()?;
    inputs.push(Input { dictionary, ..Input::new("units+dict", units) });
    Ok(inputs)
}
