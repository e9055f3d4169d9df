//! Which of a folder's files a job takes: those that the patterns choose, and from the Hub one format of each model.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use glob::Pattern;

use super::Plan;
use crate::checkpoint::folder::models;
use crate::checkpoint::folder::names::{Format, ModelName, is_weights_name, original_name};
use crate::checkpoint::folder::split;
use crate::commands::warning;
use crate::io::location::Location;
use crate::io::tree::{Children, Node};
use crate::{Error, ErrorKind, Options, Result};

/// Beside a model, folders of these names hold the same model for another runtime.
const EXPORT_FOLDERS: [&str; 5] = ["coreml", "metal", "onnx", "openvino", "original"];
/// Weights for other frameworks. A longer ending comes before one that is part of it.
const OTHER_ENDINGS: [&str; 10] =
    [".onnx.data", ".onnx_data", ".onnx", ".msgpack", ".h5", ".ot", ".ckpt", ".pth", ".pt", ".tflite"];
/// What transformers and diffusers call a model in those frameworks, and in PyTorch.
const OTHER_STEMS: [(&str, &str); 4] = [
    ("tf_model", "model"),
    ("flax_model", "model"),
    ("rust_model", "model"),
    ("diffusion_flax_model", "diffusion_pytorch_model"),
];

pub(super) struct Selection {
    root: PathBuf,
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
    /// The positions in `include` of those that have matched a file.
    matched: BTreeSet<usize>,
    takes_one_format: bool,
    /// The folders so far that have a whole model of a standard name.
    with_model: BTreeSet<PathBuf>,
    other_formats: Vec<PathBuf>,
}

/// As the Hub's client has them: `*` also matches a slash, and a last slash stands for all in that folder.
fn patterns(texts: &[String]) -> Result<Vec<Pattern>> {
    let parse = |text: &String| {
        let mut pattern = text.strip_prefix("./").unwrap_or(text).replace('\\', "/");
        if pattern.ends_with('/') {
            pattern.push('*');
        }
        Pattern::new(&pattern).map_err(|error| {
            Error::new(ErrorKind::BadArgument, format_args!("{text} is not a pattern: {}", error.msg))
        })
    };
    texts.iter().map(parse).collect()
}

impl Selection {
    /// Takes what the patterns choose.
    pub(super) fn new(source: &Location, options: &Options) -> Result<Self> {
        Ok(Self {
            root: source.name.clone(),
            include: patterns(&options.include)?,
            exclude: patterns(&options.exclude)?,
            matched: BTreeSet::new(),
            takes_one_format: false,
            with_model: BTreeSet::new(),
            other_formats: Vec::new(),
        })
    }

    /// From a repository on the Hub, and unless files are asked for by name, it also takes each model only once.
    pub(super) fn for_fetching(source: &Location, options: &Options) -> Result<Self> {
        let takes_one_format = source.is_repository() && options.include.is_empty();
        Ok(Self { takes_one_format, ..Self::new(source, options)? })
    }

    /// Whether the patterns choose a file, by its stored or its original relative path.
    fn takes(&mut self, relative: &Path) -> bool {
        let (folder, name) = split(relative);
        let paths = [relative.to_owned(), folder.join(original_name(name))];
        let matches = |pattern: &Pattern| paths.iter().any(|path| pattern.matches(&path.to_string_lossy()));
        let mut is_included = self.include.is_empty();
        for (position, _) in self.include.iter().enumerate().filter(|(_, pattern)| matches(pattern)) {
            self.matched.insert(position);
            is_included = true;
        }
        is_included && !self.exclude.iter().any(matches)
    }

    /// Removes the files that are not taken. A folder must come before those in it.
    pub(super) fn filter(&mut self, folder: &Path, children: &mut Children) {
        children.retain(|name, node| *node == Node::Folder || self.takes(&folder.join(name)));
        if !self.takes_one_format {
            return;
        }
        let mut whole = models::group(children.keys().map(|name| &**name));
        whole.retain(|name, model| {
            name.format != Format::Gguf && model.has_weights() && model.missing_shards().is_empty()
        });
        let whole: Vec<ModelName> = whole.into_keys().collect();
        if whole.iter().any(|model| model.stem == "model") {
            self.with_model.insert(folder.to_owned());
        }
        let is_export = folder.ancestors().any(|folder| {
            let (parent, name) = split(folder);
            EXPORT_FOLDERS.iter().any(|export| name == *export) && self.with_model.contains(parent)
        });
        children.retain(|name, node| {
            let is_spare =
                *node == Node::File && ((is_export && is_weights_name(name)) || repeats_one_of(name, &whole));
            if is_spare {
                self.other_formats.push(folder.join(name));
            }
            !is_spare
        });
    }

    /// Drops the jobs that are not taken and the folders that this leaves empty, and says what was left out unasked.
    pub(super) fn apply(mut self, plan: &mut Plan) -> Result<()> {
        if self.include.is_empty() && self.exclude.is_empty() && self.other_formats.is_empty() {
            return Ok(());
        }
        plan.jobs.retain(|job| self.takes(&job.relative));
        plan.links.retain(|link, _| self.takes(link));
        let refusal = |cause: String| Err(Error::new(ErrorKind::BadArgument, cause).in_file(&self.root));
        if let Some(position) = (0..self.include.len()).find(|position| !self.matched.contains(position)) {
            return refusal(format!("no file in it matches {}", self.include[position]));
        }
        if plan.jobs.is_empty() {
            return refusal("the patterns leave none of its files".into());
        }
        let files = plan.jobs.iter().map(|job| &job.relative).chain(plan.links.keys());
        let used: BTreeSet<_> = files.flat_map(|file| file.ancestors()).collect();
        plan.folders.retain(|folder, _| used.contains(&**folder));
        if !self.other_formats.is_empty() {
            let mut names: Vec<_> =
                self.other_formats.iter().take(4).map(|file| file.display().to_string()).collect();
            if self.other_formats.len() > names.len() {
                names.push(format!("and {} more", self.other_formats.len() - names.len()));
            }
            let cause = format!(
                "its weights in other formats are left out: {}; to take all files, include \"*\"",
                names.join(", ")
            );
            plan.warnings.push(warning(&self.root, cause));
        }
        Ok(())
    }
}

/// Whether, by its name, the file belongs to a less preferred form of one of these models.
fn repeats_one_of(name: &OsStr, whole: &[ModelName]) -> bool {
    if let Some(own) = ModelName::of(name) {
        let is_preferred = |other: &ModelName| match own.format {
            // Mistral's models come in its own layout too.
            Format::Safetensors => {
                own.stem == "consolidated" && other.stem == "model" && other.format == own.format
            }
            Format::Torch => other.stem == own.stem && other.format == Format::Safetensors,
            Format::Gguf => false,
        };
        return whole.iter().any(is_preferred);
    }
    let name = name.to_string_lossy();
    let Some(ending) = OTHER_ENDINGS.iter().find(|&ending| name.contains(ending)) else { return false };
    let mut as_torch = name.replacen(ending, ".bin", 1);
    if let Some((other, stem)) = OTHER_STEMS.iter().find(|(other, _)| as_torch.starts_with(other)) {
        as_torch = as_torch.replacen(other, stem, 1);
    }
    ModelName::of(as_torch.as_ref()).is_some_and(|own| whole.iter().any(|other| other.stem == own.stem))
}
