//! The command line's wording of what the library and the argument parser report.

use std::io::{self, Write};

use clap::error::ContextValue;
use weightpack::{Address, Error, Hint, printable};

/// The error's line, with its hint as a flag.
pub fn describe(error: &Error) -> String {
    let advice = match error.hint() {
        None => return error.to_string(),
        Some(Hint::Overwrite) => "use --force to replace it".to_owned(),
        Some(Hint::Accept(name)) => format!("if that was on purpose, use --accept {}", printable(name)),
        Some(Hint::FollowLinks) => "use --follow-links to follow it".to_owned(),
        Some(Hint::NameOutput) => "name the output with -o".to_owned(),
        Some(Hint::Shape) => "give it with --shape R,C".to_owned(),
    };
    format!("{error}; {advice}")
}

/// The parser repeats the word that it refuses, which may be a URL.
pub fn without_secrets(mut refusal: clap::Error) -> clap::Error {
    let mut hidden = Vec::new();
    for (kind, value) in refusal.context() {
        if let ContextValue::String(word) = value {
            let shown = Address::new(word).to_string();
            if shown != *word {
                hidden.push((kind, shown));
            }
        }
    }
    for (kind, shown) in hidden {
        refusal.insert(kind, ContextValue::String(shown));
        // A suggestion would repeat the word.
        refusal.remove(clap::error::ContextKind::Suggested);
    }
    refusal
}

/// Prints what the library logs, such as a long wait for a server.
struct Notices;

impl log::Log for Notices {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("weightpack")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            let _ = writeln!(io::stderr(), "weightpack: {}", record.args());
        }
    }

    fn flush(&self) {}
}

/// Sends the library's notices to standard error, unless the program has a logger already.
pub fn print_notices() {
    if log::set_logger(&Notices).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}
