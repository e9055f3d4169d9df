//! What a file's name says about it.

use std::ffi::OsStr;
use std::path::Path;

use crate::EXTENSION;
pub(crate) use crate::formats::{has_extension, has_weight_extension};

/// What is added to the name of a packed or compressed file, the most preferred first.
pub(crate) const PACKED_EXTENSIONS: [&str; 3] = [EXTENSION, "zst", "lz4"];

/// Only this spelling is one that packing adds.
pub(crate) fn is_archive_name(path: impl AsRef<Path>) -> bool {
    is_one_of(path.as_ref().extension(), &[EXTENSION])
}

/// Whether the name is that of weights, which may be packed or compressed.
pub(crate) fn is_weights_name(path: impl AsRef<Path>) -> bool {
    let name = path.as_ref().file_name().unwrap_or_default();
    has_weight_extension(name) || original_name(name) != name
}

fn is_one_of(extension: Option<&OsStr>, known: &[&str]) -> bool {
    extension.and_then(OsStr::to_str).is_some_and(|extension| known.contains(&extension))
}

/// The name of the file that a stored file stands for. Only weights are looked for in `.zst` and `.lz4` files.
pub(crate) fn original_name(stored: &OsStr) -> &OsStr {
    let path = Path::new(stored);
    match path.file_stem() {
        Some(stem)
            if is_one_of(path.extension(), &PACKED_EXTENSIONS)
                && (is_archive_name(path) || has_weight_extension(stem)) =>
        {
            stem
        }
        _ => stored,
    }
}

/// The formats in which a folder can hold a model, the most preferred first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Format {
    Safetensors,
    Torch,
    Gguf,
}

impl Format {
    const ALL: [Self; 3] = [Self::Safetensors, Self::Torch, Self::Gguf];

    /// The name without this format's extension, if it has that in any letter case.
    fn strip_extension(self, name: &str) -> Option<&str> {
        let (stem, end) = name.split_at_checked(name.len().checked_sub(self.extension().len())?)?;
        end.eq_ignore_ascii_case(self.extension()).then_some(stem)
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Safetensors => ".safetensors",
            Self::Torch => ".bin",
            Self::Gguf => ".gguf",
        }
    }
}

/// What the names of one model's files have in common. `model.fp16.safetensors`,
/// `model.fp16-00001-of-00002.safetensors` and `model.safetensors.index.fp16.json` all have the stem `model.fp16`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ModelName {
    /// transformers calls one model `model` as safetensors and `pytorch_model` as a pickle. Both are `model` here.
    pub(crate) stem: String,
    pub(crate) format: Format,
}

impl ModelName {
    /// The model that a weight file or shard index belongs to, going by its original name.
    pub(crate) fn of(name: &OsStr) -> Option<Self> {
        let name = name.to_str().filter(|name| !name.starts_with('.'))?;
        Self::of_index(name).or_else(|| Self::of_weights(name))
    }

    fn of_index(name: &str) -> Option<Self> {
        let (file, variant) = name.strip_suffix(".json")?.rsplit_once(".index")?;
        let model = Self::of_weights(file).filter(|_| variant.is_empty() || variant.starts_with('.'))?;
        Some(Self { stem: model.stem + variant, ..model })
    }

    fn of_weights(name: &str) -> Option<Self> {
        let format = Format::ALL.into_iter().find(|format| format.strip_extension(name).is_some())?;
        let whole = match ShardName::parse(name) {
            Some(shard) => [shard.before, shard.after].concat(),
            None => name.to_owned(),
        };
        // Some writers put the number after a first extension: `model.safetensors-00001-of-00002.safetensors`.
        let mut stem = &whole[..];
        while let Some(shorter) = format.strip_extension(stem) {
            stem = shorter;
        }
        let stem = match stem.strip_prefix("pytorch_model") {
            Some(rest) if format == Format::Torch => format!("model{rest}"),
            _ => stem.to_owned(),
        };
        Some(Self { stem, format })
    }

    /// The stem without a variant's name.
    pub(crate) fn family(&self) -> &str {
        self.stem.split('.').next().unwrap_or_default()
    }

    /// Whether transformers, diffusers, PEFT or vLLM looks for a file of this family without being told its name.
    pub(crate) fn is_standard(&self) -> bool {
        ["model", "diffusion_pytorch_model", "adapter_model", "consolidated"].contains(&self.family())
    }

    pub(crate) fn is_variant_of(&self, main: &Self) -> bool {
        self.stem.strip_prefix(&main.stem).is_some_and(|variant| variant.starts_with('.'))
    }
}

pub(crate) fn is_index(path: impl AsRef<Path>) -> bool {
    path.as_ref().file_name().and_then(OsStr::to_str).and_then(ModelName::of_index).is_some()
}

/// A name such as `model-00002-of-00003.safetensors`.
#[derive(Clone, Copy)]
pub(crate) struct ShardName<'a> {
    before: &'a str,
    digits: usize,
    pub(crate) number: u64,
    pub(crate) count: u64,
    count_text: &'a str,
    after: &'a str,
}

impl<'a> ShardName<'a> {
    pub(crate) fn parse(name: &'a str) -> Option<Self> {
        let (start, end) = name.rsplit_once("-of-")?;
        let (before, number) = start.rsplit_once('-')?;
        let (count_text, after) = end.split_at(end.find('.')?);
        Some(Self {
            before,
            digits: number.len(),
            number: number.parse().ok()?,
            count: count_text.parse().ok()?,
            count_text,
            after,
        })
    }

    /// The name of the shard of this number in the same set.
    pub(crate) fn sibling(&self, number: u64) -> String {
        let Self { before, digits, count_text, after, .. } = *self;
        format!("{before}-{number:0digits$}-of-{count_text}{after}")
    }
}
