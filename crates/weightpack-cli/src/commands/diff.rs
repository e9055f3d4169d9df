//! `diff`.

use serde_json::{Value, json};
use weightpack::{Diff, DiffKind, Result, Tensor, TensorDiff, ValueChange};

use super::info::dtype_and_shape;
use crate::arguments;
use crate::console::{Console, complain, printable};
use crate::units::{count, percent};

/// The exit statuses are those of diff(1).
const DIFFERENT: u8 = 1;
const TROUBLE: u8 = 2;

pub fn run(arguments: &arguments::Diff) -> u8 {
    compare(arguments).unwrap_or_else(|error| complain(&error).max(TROUBLE))
}

fn compare(arguments: &arguments::Diff) -> Result<u8> {
    let arguments::Diff { a, b, base, common } = arguments;
    let console = Console(common);
    let (diff, _) = console
        .watch("comparing", |options| weightpack::diff(a, b, &base.apply(options)?.standard_streams(true)))?;
    let not_compared = diff.tensors.iter().filter(|tensor| tensor.kind == DiffKind::NotCompared).count();
    let different = diff.tensors.len() - not_compared;
    let json = || {
        json!({
            "equal": diff.equal,
            "different": different,
            "not_compared": not_compared,
            "tensors": diff.tensors.iter().map(tensor_json).collect::<Value>(),
        })
    };
    console.summary(json, || text(&diff, different, not_compared))?;
    Ok(match (different, not_compared) {
        (0, 0) => 0,
        (0, _) => TROUBLE,
        _ => DIFFERENT,
    })
}

fn tensor_json(tensor: &TensorDiff) -> Value {
    let side = |tensor: &Tensor| {
        let (dtype, shape) = dtype_and_shape(tensor);
        json!({ "dtype": dtype, "shape": shape })
    };
    let kind = match tensor.kind {
        DiffKind::OnlyInA => "only_in_a",
        DiffKind::OnlyInB => "only_in_b",
        DiffKind::Shape => "shape",
        DiffKind::Dtype => "dtype",
        DiffKind::Values => "values",
        DiffKind::NotCompared => "not_compared",
    };
    let change = tensor.change;
    json!({
        "name": tensor.name,
        "kind": kind,
        "a": tensor.a.as_ref().map(side),
        "b": tensor.b.as_ref().map(side),
        "values": change.map(|change| change.values),
        "changed": change.map(|change| change.changed),
        "non_finite": change.map(|change| change.non_finite),
        "max_difference": change.and_then(|change| change.max_difference),
        "relative_error": change.and_then(|change| change.relative_error),
    })
}

fn text(diff: &Diff, different: usize, not_compared: usize) -> String {
    let mut lines: Vec<_> = diff.tensors.iter().map(tensor_line).collect();
    let mut summary = format!("{} equal, {different} different", count(diff.equal, "tensor"));
    if not_compared > 0 {
        summary += &format!(", {not_compared} not compared");
    }
    lines.push(summary);
    lines.join("\n")
}

fn tensor_line(tensor: &TensorDiff) -> String {
    let side = |tensor: &Option<Tensor>| match tensor.as_ref().map(dtype_and_shape) {
        Some((dtype, shape)) => format!("{dtype} {shape:?}"),
        None => String::new(),
    };
    let a = side(&tensor.a);
    let b = side(&tensor.b);
    let mut parts = match tensor.kind {
        DiffKind::OnlyInA => vec![format!("only in A, {a}")],
        DiffKind::OnlyInB => vec![format!("only in B, {b}")],
        DiffKind::Shape | DiffKind::Dtype => vec![format!("{a} -> {b}")],
        DiffKind::Values => Vec::new(),
        DiffKind::NotCompared => vec!["not compared, since it cannot be loaded".to_owned()],
    };
    parts.extend(tensor.change.map(change_text));
    printable(format_args!("{}: {}", tensor.name, parts.join("; ")))
}

fn change_text(change: ValueChange) -> String {
    let ValueChange { values, changed, non_finite, max_difference, relative_error, .. } = change;
    let unit = if max_difference.is_some() { "values" } else { "bytes" };
    let mut text = format!("{changed} of {values} {unit} changed ({})", percent(changed, values));
    if let Some(max) = max_difference.filter(|_| changed > non_finite) {
        text += &format!(", by at most {max:.3e}");
        text.extend(relative_error.map(|error| format!(", relative RMS {error:.3e}")));
    }
    if non_finite > 0 {
        text += &format!("; {non_finite} to or from an infinity or a NaN");
    }
    text
}
