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
    /// The level, also written -1 to -12; higher ones act as 12
    #[arg(long, value_name = "N", default_value_t = 3, overrides_with = "fast")]
    pub level: u16,
    /// A fast level, from 1 to 7
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    pub fast: Option<u16>,
    /// Look for repeats in a window of 2^LOG bytes; when decompressing, accept such a window
    #[arg(long, value_name = "LOG", num_args = 0..=1, require_equals = true, default_missing_value = "27")]
    #[arg(value_parser = clap::value_parser!(u32).range(10..=31))]
    pub long: Option<u32>,
    /// Write to standard output
    #[arg(short = 'c', long, overrides_with = "output")]
    pub stdout: bool,
    /// Write to this file
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Use this dictionary
    #[arg(short = 'D', value_name = "DICT")]
    pub dictionary: Option<PathBuf>,
    /// Compress on N threads; 0 is one for each core
    #[arg(short = 'T', long, value_name = "N", default_value_t = 1)]
    pub threads: usize,
    /// Replace existing files, and use a terminal for compressed data
    #[arg(short, long)]
    pub force: bool,
    /// Keep each source, which is the default
    #[arg(short, long, overrides_with = "rm")]
    pub keep: bool,
    /// Remove each source once its own output file is complete
    #[arg(long)]
    pub rm: bool,
    /// Write no checksum, or do not check it
    #[arg(long, overrides_with = "check")]
    pub no_check: bool,
    #[arg(long, hide = true)]
    pub check: bool,
    #[arg(long, hide = true)]
    pub ultra: bool,
    /// Print no summaries or warnings
    #[arg(short, long, action = ArgAction::Count)]
    pub quiet: u8,
}

/// Rewrites levels such as `-19` and `-9kT0`, which the parser has no form for, as `--level=19` and the like.
pub fn respell_zstd_flags(words: Vec<OsString>) -> Vec<OsString> {
    if words.get(1).is_none_or(|command| command != "zstd") {
        return words;
    }
    let (mut spelled, mut words) = (Vec::new(), words.into_iter());
    while let Some(word) = words.next() {
        if word == "--" {
            spelled.extend([word].into_iter().chain(words.by_ref()));
            break;
        }
        let Some(mut flags) = word
            .to_str()
            .and_then(|word| word.strip_prefix('-'))
            .filter(|rest| rest.starts_with(char::is_alphanumeric))
        else {
            spelled.push(word);
            continue;
        };
        while let Some(first) = flags.chars().next() {
            let digits_from =
                |start: usize| start + flags[start..].bytes().take_while(u8::is_ascii_digit).count();
            let (prefix, len) = match first {
                '0'..='9' => ("--level=", digits_from(0)),
                'T' => ("-", digits_from(1)),
                'o' | 'D' => ("-", flags.len()),
                _ => ("-", first.len_utf8()),
            };
            spelled.push(format!("{prefix}{}", &flags[..len]).into());
            flags = &flags[len..];
        }
    }
    spelled
}
