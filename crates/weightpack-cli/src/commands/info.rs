//! `info`.

use serde_json::{Value, json};
use weightpack::hct::TensorInfo;
use weightpack::{CodecUse, FileInfo, Result, Tensor};

use super::picture::{self, Group};
use crate::arguments::Info;
use crate::console::{Console, printable};
use crate::modes::loss_json;
use crate::units::{count, percent, size};

/// The most tensors to list unless all are asked for.
const SHORT_LIST: usize = 40;

pub fn run(arguments: &Info) -> Result<()> {
    let Info { source, all, hct, common } = arguments;
    let files = weightpack::inspect_with(source, &hct.apply(common.options()?).standard_streams(true))?;
    let bytes: u64 = files.iter().map(|file| file.bytes).sum();
    let stored_bytes: u64 = files.iter().map(|file| file.stored_bytes).sum();
    let groups = picture::groups(&files);
    let json = || {
        json!({
            "bytes": bytes,
            "stored_bytes": stored_bytes,
            "groups": groups.iter().map(Group::json).collect::<Value>(),
            "files": files.iter().map(file_json).collect::<Value>(),
        })
    };
    let max_listed = if *all { usize::MAX } else { SHORT_LIST / files.len() };
    Console(common).answer(json, || {
        let mut paragraphs = Vec::new();
        if let [file] = &files[..] {
            paragraphs.push(file_summary(file));
            paragraphs.extend(picture::draw(&groups));
            paragraphs.push(tensor_list(file, max_listed));
        } else {
            paragraphs.push(folder_summary(&files, bytes, stored_bytes));
            paragraphs.extend(picture::draw(&groups));
            for file in &files {
                paragraphs.push(format!("{}\n{}", file_summary(file), tensor_list(file, max_listed)));
            }
        }
        paragraphs.join("\n\n")
    })
}

/// What was lost, whether the file is a lossy archive, HCT, or made from one of those.
fn lossy_mark(file: &FileInfo) -> Option<&str> {
    file.checkpoint.as_ref().ok()?.lossy()
}

fn tensors(file: &FileInfo) -> &[Tensor] {
    file.checkpoint.as_ref().map_or(&[], |checkpoint| checkpoint.tensors())
}

fn stored_bytes(codecs: &[CodecUse]) -> u64 {
    codecs.iter().map(|used| used.stored_bytes).sum()
}

/// A tensor's type and shape, as its file has them.
pub(super) fn dtype_and_shape(tensor: &Tensor) -> (&str, &[u64]) {
    tensor.unloadable().or(tensor.blocks()).unwrap_or((tensor.dtype().name(), tensor.shape()))
}

fn codecs_json(codecs: &[CodecUse]) -> Value {
    let one = |used: &CodecUse| json!({ "codec": used.codec, "bytes": used.bytes, "stored_bytes": used.stored_bytes });
    codecs.iter().map(one).collect()
}

fn tensor_json(tensor: &Tensor, hct: Option<&TensorInfo>) -> Value {
    let codecs = tensor.codecs();
    let (dtype, shape) = dtype_and_shape(tensor);
    let mut json = json!({
        "name": tensor.name(),
        "dtype": dtype,
        "shape": shape,
        "loads": tensor.unloadable().is_none(),
        "bytes": tensor.byte_len(),
        "stored_bytes": stored_bytes(&codecs),
        "codecs": codecs_json(&codecs),
    });
    if let Some(hct) = hct {
        json["layout"] = hct.layout.map(|layout| layout.to_string()).into();
        json["zstd"] = hct.zstd.into();
        json["fragments"] = hct.fragments.into();
        json["kept"] = hct.kept.into();
    }
    json
}

fn file_json(file: &FileInfo) -> Value {
    let checkpoint = file.checkpoint.as_ref();
    let listed =
        tensors(file).iter().enumerate().map(|(index, tensor)| tensor_json(tensor, file.tensors.get(index)));
    json!({
        "path": file.path.to_string_lossy(),
        "format": file.format,
        "format_version": file.version,
        "bytes": file.bytes,
        "stored_bytes": file.stored_bytes,
        "base": file.base,
        "chain": file.chain.files.iter().map(|link| link.to_string_lossy()).collect::<Value>(),
        "chain_error": file.chain.error.as_ref().map(ToString::to_string),
        "loss": file.loss.map(loss_json),
        "lossy": lossy_mark(file),
        "codecs": codecs_json(&file.codecs),
        "metadata": checkpoint.ok().and_then(|checkpoint| checkpoint.metadata()),
        "tensors": checkpoint.is_ok().then(|| listed.collect::<Value>()),
        "note": checkpoint.err().map(ToString::to_string),
    })
}

fn folder_summary(files: &[FileInfo], bytes: u64, stored_bytes: u64) -> String {
    let mut lines = vec![format!(
        "{} files: {} in {} ({}), {}",
        files.len(),
        size(bytes),
        size(stored_bytes),
        percent(stored_bytes, bytes),
        count(files.iter().map(|file| tensors(file).len()).sum(), "tensor"),
    )];
    let bases: std::collections::BTreeSet<_> = files.iter().flat_map(|file| &file.base).collect();
    lines.extend(bases.into_iter().map(|base| format!("needs the base model {}", printable(base))));
    lines.extend(chain_lines(files));
    let lossy = files.iter().filter_map(lossy_mark).count();
    if lossy > 0 {
        lines.push(format!("lossy: {}", count(lossy, "file")));
    }
    lines.join("\n")
}

/// The files that these need, the nearest first, and why a chain stops short of a whole model.
fn chain_lines(files: &[FileInfo]) -> Vec<String> {
    let links = files
        .iter()
        .flat_map(|file| &file.chain.files)
        .map(|link| format!("  needs {}", printable(link.display())));
    let errors = files.iter().flat_map(|file| &file.chain.error).map(|error| format!("  stops at {error}"));
    let mut seen = std::collections::HashSet::new();
    links.chain(errors).filter(|line| seen.insert(line.clone())).collect()
}

fn sizes(bytes: u64, stored_bytes: u64) -> String {
    format!("{:>9} {:>8}", size(bytes), percent(stored_bytes, bytes))
}

fn file_summary(file: &FileInfo) -> String {
    let mut heading = format!("{}: {}", printable(file.path.display()), size(file.bytes));
    if file.version.is_none() && file.bytes == file.stored_bytes {
        heading += ", not packed";
    } else {
        heading += &format!(" in {} ({})", size(file.stored_bytes), percent(file.stored_bytes, file.bytes));
    }
    heading.extend(file.version.map(|version| format!(", format version {version}")));
    heading.extend(file.format.map(|format| format!(", {format}")));
    let mut lines = vec![heading];
    lines.extend(file.base.iter().map(|base| format!("needs the base model {}", printable(base))));
    lines.extend(chain_lines(std::slice::from_ref(file)));
    lines.extend(lossy_mark(file).map(|mark| format!("lossy: {}", printable(mark))));
    if file.version.is_some() {
        for used in &file.codecs {
            lines.push(format!("  {:<10} {}", used.codec, sizes(used.bytes, used.stored_bytes)));
        }
    }
    lines.join("\n")
}

fn tensor_list(file: &FileInfo, max_listed: usize) -> String {
    if let Err(error) = &file.checkpoint {
        return format!("no tensors to list: {error}");
    }
    let tensors = tensors(file);
    let mut lines = vec![count(tensors.len(), "tensor")];
    let codec_width = if file.tensors.is_empty() { 10 } else { 27 };
    for (index, tensor) in tensors.iter().enumerate().take(max_listed) {
        let codecs = tensor.codecs();
        let how = match file.tensors.get(index) {
            Some(hct) => hct_layout(hct),
            None => codecs.iter().map(|used| used.codec).collect::<Vec<_>>().join("+"),
        };
        let (dtype, shape) = dtype_and_shape(tensor);
        lines.push(format!(
            "  {:<8} {:<18} {}  {how:<codec_width$} {}",
            printable(dtype),
            format!("{shape:?}"),
            sizes(tensor.byte_len() as u64, stored_bytes(&codecs)),
            printable(tensor.name())
        ));
    }
    if tensors.len() > max_listed {
        lines.push(format!("  and {} more, which --all lists", tensors.len() - max_listed));
    }
    lines.join("\n")
}

fn hct_layout(info: &TensorInfo) -> String {
    let Some(layout) = info.layout else { return "plain".into() };
    let mut text = format!("{layout}{}", if info.zstd { "+zstd" } else { "" });
    if let Some(kept) = info.kept {
        text += &format!(", {} kept", percent(kept as u64, info.tensor.shape().iter().product()));
    }
    text
}
