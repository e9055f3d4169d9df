//! Drawing where a model's stored bytes go, by group of tensors and by codec.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use weightpack::FileInfo;

use crate::console::printable;
use crate::units::{percent, size};

const BAR_LEN: usize = 40;
/// The smaller groups beyond these are drawn as one.
const MAX_GROUPS: usize = 12;
const MARKS: [char; 7] = ['█', '▒', '░', '▓', '#', '+', '='];

/// Tensors whose names differ only in their numbers.
#[derive(Default)]
pub struct Group {
    name: String,
    tensors: usize,
    bytes: u64,
    /// Stored bytes by codec.
    codecs: BTreeMap<&'static str, u64>,
}

impl Group {
    fn stored_bytes(&self) -> u64 {
        self.codecs.values().sum()
    }

    fn absorb(&mut self, other: &Self) {
        self.tensors += other.tensors;
        self.bytes += other.bytes;
        other.codecs.iter().for_each(|(codec, bytes)| *self.codecs.entry(codec).or_default() += bytes);
    }

    pub fn json(&self) -> Value {
        let Self { name, tensors, bytes, codecs } = self;
        json!({ "name": name, "tensors": tensors, "bytes": bytes, "stored_bytes": self.stored_bytes(), "codecs": codecs })
    }
}

fn pattern(name: &str) -> String {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    name.split('.').map(|part| if is_number(part) { "*" } else { part }).collect::<Vec<_>>().join(".")
}

/// The groups of all the files' tensors, largest first.
pub fn groups(files: &[FileInfo]) -> Vec<Group> {
    let mut groups = BTreeMap::<_, Group>::new();
    for tensor in files.iter().flat_map(|file| &file.checkpoint).flat_map(|checkpoint| checkpoint.tensors()) {
        let codecs = tensor.codecs().iter().map(|used| (used.codec, used.stored_bytes)).collect();
        let alone = Group { name: String::new(), tensors: 1, bytes: tensor.byte_len() as u64, codecs };
        groups.entry(pattern(tensor.name())).or_default().absorb(&alone);
    }
    let mut groups: Vec<_> = groups.into_iter().map(|(name, group)| Group { name, ..group }).collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.stored_bytes()));
    groups
}

/// A bar for each group, or `None` if nothing is stored.
pub fn draw(groups: &[Group]) -> Option<String> {
    let (large, small) = groups.split_at(groups.len().min(MAX_GROUPS));
    let mut rest = Group { name: "the rest".into(), ..Group::default() };
    small.iter().for_each(|group| rest.absorb(group));
    let drawn = || large.iter().chain((rest.tensors > 0).then_some(&rest));
    let longest = drawn().map(Group::stored_bytes).max().filter(|&bytes| bytes > 0)?;

    let mut total = Group::default();
    drawn().for_each(|group| total.absorb(group));
    let mut codecs: Vec<_> = total.codecs.into_iter().filter(|&(_, bytes)| bytes > 0).collect();
    codecs.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
    let marks = || codecs.iter().map(|&(codec, _)| codec).zip(MARKS.into_iter().cycle());

    let key: Vec<_> = marks().map(|(codec, mark)| format!("{mark} {codec}")).collect();
    let mut lines = vec![format!("where the bytes go: {}", key.join("  "))];
    for group in drawn() {
        let (mut bar, mut sum) = (Vec::new(), 0.0);
        for (codec, mark) in marks() {
            sum += group.codecs.get(codec).map_or(0.0, |&bytes| bytes as f64);
            bar.resize((sum / longest as f64 * BAR_LEN as f64).round() as usize, mark);
        }
        let (bar, stored) = (String::from_iter(bar), group.stored_bytes());
        let (size, share) = (size(stored), percent(stored, group.bytes));
        lines.push(format!("  {bar:<BAR_LEN$} {size:>9} {share:>8}  {}", printable(&group.name)));
    }
    Some(lines.join("\n"))
}
