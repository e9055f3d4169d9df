//! `-l`, in the layout of zstd(1), which scripts read.

use std::fs::File;
use std::io::{self, BufReader, Seek, Write};
use std::path::Path;

use weightpack::Result;
use weightpack_zstd::Error;

use super::errors::{about, refuse};
use super::frames::{Part, Walker};
use super::paths::is_standard;
use crate::console::printable;

/// What the headers of one or more files say.
#[derive(Default)]
struct Summary {
    frames: u64,
    skippable_frames: u64,
    stored_len: u64,
    /// The sum of the sizes that frames declare.
    content_len: u64,
    lacks_a_size: bool,
    has_checksum: bool,
    /// These three are the last frame's.
    checksum: u32,
    window: u64,
    dictionary_id: u32,
}

impl Summary {
    fn of(file: File) -> io::Result<Self> {
        let mut summary = Self { stored_len: file.metadata()?.len(), ..Self::default() };
        let mut input = BufReader::new(file);
        let mut walker = Walker::default();
        loop {
            match walker.next(&mut input)? {
                Part::FrameHeader(header) => {
                    summary.frames += 1;
                    summary.content_len =
                        summary.content_len.saturating_add(header.content_size.unwrap_or(0));
                    summary.lacks_a_size |= header.content_size.is_none();
                    summary.has_checksum |= header.has_checksum;
                    summary.window = header.window_size;
                    summary.dictionary_id = header.dictionary_id;
                }
                Part::Skippable(len) => {
                    summary.skippable_frames += 1;
                    input.seek_relative(len as i64)?;
                }
                Part::Block(len) => input.seek_relative(len as i64)?,
                Part::Checksum(checksum) => summary.checksum = checksum,
                Part::NotAFrame => return Err(Error::UnknownMagic.into()),
                Part::End if summary.stored_len == 0 || input.stream_position()? > summary.stored_len => {
                    return Err(Error::Truncated.into());
                }
                Part::End => return Ok(summary),
            }
        }
    }

    fn ratio(&self) -> f64 {
        self.content_len as f64 / self.stored_len as f64
    }

    fn row(&self, check: &str, name: &str) -> String {
        let frames = self.frames + self.skippable_frames;
        let (stored, stored_unit) = scaled(self.stored_len);
        let content = if self.lacks_a_size {
            String::new()
        } else {
            let (content, unit) = scaled(self.content_len);
            format!("{content:>8}{unit:>4}  {:5.3}", self.ratio())
        };
        format!(
            "{frames:6}  {:5}  {stored:>6}{stored_unit:>4}  {content:19}  {check:>5}  {name}",
            self.skippable_frames
        )
    }

    fn details(&self, name: &str) -> String {
        let size = |len: u64| {
            let (number, unit) = scaled(len);
            format!("{number} {unit} ({len} B)")
        };
        let mut lines = vec![format!("{name} "), format!("# Zstandard Frames: {}", self.frames)];
        if self.skippable_frames > 0 {
            lines.push(format!("# Skippable Frames: {}", self.skippable_frames));
        }
        lines.push(format!("DictID: {}", self.dictionary_id));
        lines.push(format!("Window Size: {}", size(self.window)));
        lines.push(format!("Compressed Size: {}", size(self.stored_len)));
        if !self.lacks_a_size {
            lines.push(format!("Decompressed Size: {}", size(self.content_len)));
            lines.push(format!("Ratio: {:.4}", self.ratio()));
        }
        lines.push(match (self.has_checksum, self.frames) {
            (false, _) => "Check: None".into(),
            (true, 1) => format!("Check: XXH64 {:08x}", self.checksum),
            (true, _) => "Check: XXH64".into(),
        });
        lines.join("\n") + "\n"
    }
}

/// A size to three digits, and its binary unit.
fn scaled(len: u64) -> (String, &'static str) {
    let power = len.max(1).ilog2() / 10;
    let value = len as f64 / (1u64 << (10 * power)) as f64;
    let decimals = match value {
        _ if power == 0 => 0,
        100.0.. => 0,
        10.0.. => 1,
        _ if value > 1.0 => 2,
        _ => 3,
    };
    (format!("{value:.decimals$}"), ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize])
}

pub struct Listing {
    verbose: bool,
    files: usize,
    files_with_checksums: usize,
    total: Summary,
}

impl Listing {
    pub fn new(verbose: bool) -> Self {
        Self { verbose, files: 0, files_with_checksums: 0, total: Summary::default() }
    }

    pub fn add(&mut self, path: &Path) -> Result<()> {
        if is_standard(path) || !std::fs::metadata(path).map_err(about(path))?.is_file() {
            return Err(refuse(path, "only a regular file can be listed"));
        }
        let summary = File::open(path).and_then(Summary::of).map_err(about(path))?;
        let name = printable(path.display());
        let mut out = io::stdout();
        if self.verbose {
            return Ok(writeln!(out, "{}", summary.details(&name))?);
        }
        if self.files == 0 {
            writeln!(out, "Frames  Skips  Compressed  Uncompressed  Ratio  Check  Filename")?;
        }
        writeln!(out, "{}", summary.row(if summary.has_checksum { "XXH64" } else { "None" }, &name))?;
        self.files += 1;
        self.files_with_checksums += usize::from(summary.has_checksum);
        self.total.frames += summary.frames;
        self.total.skippable_frames += summary.skippable_frames;
        self.total.stored_len += summary.stored_len;
        self.total.content_len = self.total.content_len.saturating_add(summary.content_len);
        self.total.lacks_a_size |= summary.lacks_a_size;
        Ok(())
    }

    /// Prints the totals, if there were several rows.
    pub fn finish(self) -> Result<()> {
        if self.files > 1 {
            let check = if self.files_with_checksums == self.files { "XXH64" } else { "" };
            let row = self.total.row(check, &format!("{} files", self.files));
            writeln!(io::stdout(), "{} \n{row}", "-".repeat(65))?;
        }
        Ok(())
    }
}
