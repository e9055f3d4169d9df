//! `info`.

use serde_json::{Value, json};
use weightpack::{CodecUse, FileInfo, Result, Tensor};

use super::picture::{self, Group};
use crate::arguments::Info;
use crate::console::{Console, printable};
use crate::modes::loss_json;
use crate::units::{percent, size};

/// The most tensors to list unless all are asked for.
const SHORT_LIST: usize = 40;

pub fn run(arguments: &Info) -> Result<()> {
    let files = weightpack::inspect(&arguments.source)?;
    let most = match files.len() {
        _ if arguments.all => usize::MAX,
        count => SHORT_LIST / count,
    };
    let (bytes, stored): (u64, u64) =
        (files.iter().map(|file| file.bytes).sum(), files.iter().map(|file| file.stored_bytes).sum());
    let groups = picture::groups(&files);
    let json = || {
        json!({
            "bytes": bytes,
            "stored_bytes": stored,
            "groups": groups.iter().map(Group::json).collect::<Value>(),
            "files": files.iter().map(file_json).collect::<Value>(),
        })
    };
    Console(&arguments.common).answer(json, || {
        let total = format!(
            "{} files: {} in {} ({})",
            files.len(),
            size(bytes),
            size(stored),
            percent(stored, bytes)
        );
        let parts = files.iter().map(|file| file_text(file, most)).chain((files.len() > 1).then_some(total));
        parts.chain(picture::draw(&groups)).collect::<Vec<_>>().join("\n\n")
    })
}

fn stored_bytes(codecs: &[CodecUse]) -> u64 {
    codecs.iter().map(|used| used.stored_bytes).sum()
}

/// A tensor's type and shape, as its file has them.
fn kind(tensor: &Tensor) -> (&str, &[u64]) {
    tensor.unloadable().unwrap_or((tensor.dtype().name(), tensor.shape()))
}

fn file_json(file: &FileInfo) -> Value {
    let codecs = |codecs: &[CodecUse]| -> Value {
        codecs
            .iter()
            .map(
                |used| json!({ "codec": used.codec, "bytes": used.bytes, "stored_bytes": used.stored_bytes }),
            )
            .collect()
    };
    let tensor = |tensor: &Tensor| {
        let used = tensor.codecs();
        let (dtype, shape) = kind(tensor);
        json!({
            "name": tensor.name(),
            "dtype": dtype,
            "shape": shape,
            "loads": tensor.unloadable().is_none(),
            "bytes": tensor.byte_len(),
            "stored_bytes": stored_bytes(&used),
            "codecs": codecs(&used),
        })
    };
    let checkpoint = file.checkpoint.as_ref();
    json!({
        "path": file.path.to_string_lossy(),
        "format": file.format,
        "format_version": file.version,
        "bytes": file.bytes,
        "stored_bytes": file.stored_bytes,
        "base": file.base,
        "loss": file.loss.map(loss_json),
        "codecs": codecs(&file.codecs),
        "metadata": checkpoint.ok().and_then(|checkpoint| checkpoint.metadata()),
        "tensors": checkpoint.ok().map(|checkpoint| checkpoint.tensors().iter().map(tensor).collect::<Value>()),
        "note": checkpoint.err().map(ToString::to_string),
    })
}

fn file_text(file: &FileInfo, most: usize) -> String {
    let (path, bytes) = (printable(file.path.display()), size(file.bytes));
    let (stored, share) = (size(file.stored_bytes), percent(file.stored_bytes, file.bytes));
    let mut lines = vec![match file.version {
        None if file.bytes == file.stored_bytes => format!("{path}: {bytes}, not packed"),
        None => format!("{path}: {bytes} in {stored} ({share})"),
        Some(version) => format!("{path}: {bytes} in {stored} ({share}), format version {version}"),
    }];
    lines[0].extend(file.format.map(|format| format!(", {format}")));
    lines.extend(file.base.iter().map(|base| format!("needs the base model {}", printable(base))));
    lines.extend(file.loss.map(|loss| format!("lossy: {loss}")));
    let sizes = |bytes, stored| format!("{:>9} {:>8}", size(bytes), percent(stored, bytes));
    for used in file.codecs.iter().filter(|_| file.version.is_some()) {
        lines.push(format!("  {:<10} {}", used.codec, sizes(used.bytes, used.stored_bytes)));
    }
    let tensors = match &file.checkpoint {
        Ok(checkpoint) => checkpoint.tensors(),
        Err(error) => {
            return format!("{}\nno tensors to list: {}", lines.join("\n"), crate::messages::describe(error));
        }
    };
    lines.push(format!("{} tensors", tensors.len()));
    for tensor in tensors.iter().take(most) {
        let used = tensor.codecs();
        let codecs = used.iter().map(|used| used.codec).collect::<Vec<_>>().join("+");
        let (shape, sizes) =
            (format!("{:?}", kind(tensor).1), sizes(tensor.byte_len() as u64, stored_bytes(&used)));
        lines.push(format!(
            "  {:<8} {shape:<18} {sizes}  {codecs:<10} {}",
            printable(kind(tensor).0),
            printable(tensor.name())
        ));
    }
    if tensors.len() > most {
        lines.push(format!("  and {} more, which --all lists", tensors.len() - most));
    }
    lines.join("\n")
}
