//! The flags of `weightpack zstd`, which are those of zstd(1).

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgAction, Args};

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Zstd {
    /// The files; none, or -, is standard input
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Decompress
    #[arg(short, long, alias = "uncompress", overrides_with = "compress")]
    pub decompress: bool,
    /// Compress, which is the default
    #[arg(short = 'z', long)]
    pub compress: bool,
    /// Check compressed files, and write nothing
    #[arg(short, long)]
    pub test: bool,
    /// List the frames and sizes of compressed files
    #[arg(short, long)]
    pub list: bool,
    /// Write to standard output
    #[arg(short = 'c', long, overrides_with = "output")]
    pub stdout: bool,
    /// Write to this file
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Replace existing files, and use a terminal for compressed data; with -dc, copy what is not compressed
    #[arg(short, long)]
    pub force: bool,
    /// Keep each source, which is the default
    #[arg(short, long, overrides_with = "rm")]
    pub keep: bool,
    /// Remove each source once its own output file is complete
    #[arg(long)]
    pub rm: bool,
    /// Print no summaries or warnings; twice, no errors either
    #[arg(short, long, action = ArgAction::Count)]
    pub quiet: u8,
    /// Print a summary for pipes too; with -l, list more
    #[arg(short, long, action = ArgAction::Count)]
    pub verbose: u8,
    /// Count the bytes read, as is the default on a terminal; --no-progress does not
    #[arg(long, overrides_with = "no_progress")]
    pub progress: bool,
    #[arg(long, hide = true)]
    pub no_progress: bool,
    /// Print the version
    #[arg(short = 'V', long)]
    pub version: bool,
    #[command(flatten, next_help_heading = "Many files")]
    pub many: ManyFiles,
    #[command(flatten, next_help_heading = "Coding")]
    pub coding: Coding,
    #[command(flatten, next_help_heading = "Training a dictionary")]
    pub training: Training,
    #[command(flatten)]
    pub tuning: Tuning,
}

#[derive(Args)]
pub struct ManyFiles {
    /// Take the files in folders, at any depth
    #[arg(short)]
    pub recursive: bool,
    /// Also take the files that LIST names, one on each line
    #[arg(long, value_name = "LIST")]
    pub filelist: Vec<PathBuf>,
    /// Leave out files whose names say that they are compressed
    #[arg(long)]
    pub exclude_compressed: bool,
    /// Put every output directly in DIR
    #[arg(long, value_name = "DIR", overrides_with = "output_dir_mirror")]
    pub output_dir_flat: Option<PathBuf>,
    /// Put each output under DIR, at its source's path
    #[arg(long, value_name = "DIR")]
    pub output_dir_mirror: Option<PathBuf>,
}

#[derive(Args)]
pub struct Coding {
    /// The level, also written -1 to -19 [default: ZSTD_CLEVEL, or 3]
    #[arg(long, value_name = "N", overrides_with = "fast")]
    pub level: Option<u16>,
    /// Allow levels 20 to 22, which take more memory to compress and to decompress
    #[arg(long)]
    pub ultra: bool,
    /// A fast level, from 1 to 7
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    pub fast: Option<u16>,
    /// Look for repeats in a window of 2^LOG bytes; when decompressing, accept such a window
    #[arg(long, value_name = "LOG", num_args = 0..=1, require_equals = true, default_missing_value = "27")]
    #[arg(value_parser = clap::value_parser!(u32).range(10..=31))]
    pub long: Option<u32>,
    /// Compress on N threads; 0 is one for each core [default: ZSTD_NBTHREADS, or 1]
    #[arg(short = 'T', long, value_name = "N", overrides_with = "single_thread")]
    pub threads: Option<usize>,
    #[arg(long, hide = true)]
    pub single_thread: bool,
    /// Use this dictionary
    #[arg(short = 'D', value_name = "DICT")]
    pub dictionary: Option<PathBuf>,
    /// Store only what differs from REF, which decompressing then needs too
    #[arg(long, value_name = "REF", conflicts_with = "dictionary")]
    pub patch_from: Option<PathBuf>,
    /// Keep a change in the input from changing all the output after it
    #[arg(long)]
    pub rsyncable: bool,
    /// Write no checksum, or do not check it
    #[arg(long, overrides_with = "check")]
    pub no_check: bool,
    #[arg(short = 'C', long, hide = true)]
    pub check: bool,
    /// Leave the content's size out of the frame
    #[arg(long, overrides_with = "content_size")]
    pub no_content_size: bool,
    #[arg(long, hide = true)]
    pub content_size: bool,
    /// The exact size of standard input, for the frame to declare
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub stream_size: Option<u64>,
    /// The largest window to decompress, such as 512MB [default: 128MB], or the most samples to read for --train [2GB]
    #[arg(short = 'M', long, value_name = "SIZE", value_parser = parse_size)]
    #[arg(aliases = ["memlimit", "memlimit-decompress"])]
    pub memory: Option<u64>,
    /// When decompressing, copy what is not compressed; --no-pass-through refuses it
    #[arg(long, overrides_with = "no_pass_through")]
    pub pass_through: bool,
    #[arg(long, hide = true)]
    pub no_pass_through: bool,
}

#[derive(Args)]
pub struct Training {
    /// Make a dictionary for files like these, and write it to -o, or to `dictionary`
    #[arg(long, conflicts_with_all = ["decompress", "test", "list"])]
    train: bool,
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true, default_missing_value = "")]
    train_cover: Option<String>,
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true, default_missing_value = "")]
    train_fastcover: Option<String>,
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true, default_missing_value = "")]
    train_legacy: Option<String>,
    /// The largest size of the dictionary
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "110KB")]
    pub maxdict: u64,
    /// The dictionary's number; 0 makes one from its content
    #[arg(long = "dictID", value_name = "N", default_value_t = 0)]
    pub dictionary_id: u32,
    /// Cut the files into samples of this size
    #[arg(short = 'B', long, value_name = "SIZE", value_parser = parse_size)]
    pub block_size: Option<u64>,
}

impl Training {
    pub fn is_wanted(&self) -> bool {
        self.train || self.methods().next().is_some()
    }

    /// The settings that came with each of zstd(1)'s methods that was named. All mean the one trainer here.
    pub fn methods(&self) -> impl Iterator<Item = &String> {
        [&self.train_cover, &self.train_fastcover, &self.train_legacy].into_iter().flatten()
    }
}

/// Flags that only tune how zstd(1) goes about its work. The content is the same without them, so they do nothing.
#[derive(Args)]
pub struct Tuning {
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true, default_missing_value = "")]
    pub adapt: Option<String>,
    #[arg(long, hide = true, value_parser = parse_size)]
    size_hint: Option<u64>,
    #[arg(long, hide = true, value_parser = ["physical", "logical"])]
    auto_threads: Option<String>,
    #[arg(long, hide = true, alias = "no-sparse")]
    sparse: bool,
    #[arg(long, hide = true, alias = "no-asyncio")]
    asyncio: bool,
    #[arg(long, hide = true, value_parser = ["zstd"])]
    format: Option<String>,
}

/// Splits a size such as `512MiB` from what follows it. In zstd(1), `K`, `KB` and `KiB` all mean 1,024.
fn split_size(text: &str) -> (&str, &str) {
    let mut rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
    if let Some(after) = rest.strip_prefix(['K', 'M', 'G']) {
        rest = after.strip_prefix('i').unwrap_or(after);
        rest = rest.strip_prefix('B').unwrap_or(rest);
    }
    text.split_at(text.len() - rest.len())
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    const ADVICE: &str = "give a number of bytes, perhaps with KB, MB or GB after it";
    let (size, "") = split_size(text) else { return Err(ADVICE) };
    let digits = size.trim_end_matches(char::is_alphabetic);
    let unit: u64 = match size[digits.len()..].chars().next() {
        Some('K') => 1 << 10,
        Some('M') => 1 << 20,
        Some(_) => 1 << 30,
        None => 1,
    };
    digits.parse::<u64>().ok().and_then(|count| count.checked_mul(unit)).ok_or(ADVICE)
}

/// Rewrites levels such as `-19` and `-9kT0`, which the parser has no form for, as `--level=19` and the like.
pub fn respell_zstd_flags(words: Vec<OsString>) -> Vec<OsString> {
    if words.get(1).is_none_or(|command| command != "zstd") {
        return words;
    }
    let mut spelled = Vec::new();
    let mut words = words.into_iter();
    while let Some(word) = words.next() {
        if word == "--" {
            spelled.push(word);
            spelled.extend(words);
            break;
        }
        match word.to_str().and_then(|word| word.strip_prefix('-')) {
            Some(flags) if flags.starts_with(char::is_alphanumeric) => separate_flags(flags, &mut spelled),
            _ => spelled.push(word),
        }
    }
    spelled
}

/// Appends a word for each flag in a run of short ones.
fn separate_flags(mut flags: &str, words: &mut Vec<OsString>) {
    while let Some(first) = flags.chars().next() {
        let digits_from =
            |start: usize| start + flags[start..].bytes().take_while(u8::is_ascii_digit).count();
        let (prefix, len) = match first {
            '0'..='9' => ("--level=", digits_from(0)),
            'T' => ("-", digits_from(1)),
            'B' | 'M' => ("-", 1 + split_size(&flags[1..]).0.len()),
            'o' | 'D' => ("-", flags.len()),
            _ => ("-", first.len_utf8()),
        };
        words.push(format!("{prefix}{}", &flags[..len]).into());
        flags = &flags[len..];
    }
}
