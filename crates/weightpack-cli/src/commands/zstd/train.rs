//! `--train`: a dictionary from samples.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use weightpack::{Error, ErrorKind, Options, Output, Result};
use weightpack_zstd::format::MAX_BLOCK_SIZE;
use weightpack_zstd::{TrainOptions, train_dictionary};

use super::coder::level;
use super::errors::{about, refuse};
use super::paths::is_standard;
use crate::arguments::Zstd;
use crate::console::{printable, warn};
use crate::units::size;

/// The most bytes of samples that are read, unless `--memory` is given.
const DEFAULT_MEMORY: u64 = 2 << 30;
/// A shorter sample counts as this long, since it takes about that much memory.
const MIN_SAMPLE_COST: u64 = 64;

pub fn run(files: &[PathBuf], arguments: &Zstd) -> Result<()> {
    let training = &arguments.training;
    let default = Path::new(if arguments.stdout { "-" } else { "dictionary" });
    let output = arguments.output.as_deref().unwrap_or(default);
    if files.iter().any(|file| same_file::is_same_file(file, output).unwrap_or(false)) {
        return Err(refuse(output, "the output is one of the samples"));
    }
    if arguments.quiet == 0 && training.methods().any(|settings| !settings.is_empty()) {
        warn(format_args!("the trainer finds its own settings by trial, and those given are not used"));
    }
    let options = TrainOptions::new(usize::try_from(training.maxdict).unwrap_or(usize::MAX))
        .level(level(arguments))
        .id(training.dictionary_id);
    let samples = read_samples(files, arguments)?;
    let dictionary = train_dictionary(&samples, &options).map_err(|error| {
        let advice = match error {
            weightpack_zstd::Error::TooFewSamples { .. } => "; give more files, or cut them up with -B",
            _ => "",
        };
        Error::new(ErrorKind::BadArgument, format!("{error}{advice}"))
    })?;
    write(&dictionary, files, output, arguments)?;
    if arguments.quiet <= arguments.verbose {
        let (name, len, count) = (printable(output.display()), size(dictionary.len() as u64), samples.len());
        let _ = writeln!(io::stderr(), "{name}: a dictionary of {len}, from {count} samples");
    }
    Ok(())
}

/// The start of each file or, with `-B`, each piece of it.
fn read_samples(files: &[PathBuf], arguments: &Zstd) -> Result<Vec<Vec<u8>>> {
    let piece = arguments.training.block_size.filter(|&len| len > 0);
    let memory = arguments.coding.memory.filter(|&limit| limit > 0).unwrap_or(DEFAULT_MEMORY);
    let (mut samples, mut room) = (Vec::new(), memory);
    for file in files {
        if is_standard(file) {
            return Err(Error::new(ErrorKind::BadArgument, "name the files to train on"));
        }
        if file.is_dir() {
            if arguments.quiet == 0 {
                warn(format_args!(
                    "{}: it is a folder, and is left out without -r",
                    printable(file.display())
                ));
            }
            continue;
        }
        let mut input = io::BufReader::new(File::open(file).map_err(about(file))?);
        for _ in 0..if piece.is_some() { u64::MAX } else { 1 } {
            let mut sample = Vec::new();
            let wanted = piece.unwrap_or(MAX_BLOCK_SIZE as u64).min(room.saturating_add(1));
            let len = input.by_ref().take(wanted).read_to_end(&mut sample).map_err(about(file))? as u64;
            if len == 0 {
                break;
            }
            if len > room {
                if arguments.quiet == 0 {
                    warn(format_args!(
                        "only the first {} of samples are used; --memory sets that",
                        size(memory)
                    ));
                }
                return Ok(samples);
            }
            room = room.saturating_sub(len.max(MIN_SAMPLE_COST));
            sample.shrink_to_fit();
            samples.push(sample);
        }
    }
    Ok(samples)
}

/// Unlike zstd(1), this replaces a file only with `-f`: frames cannot be read without the dictionary that made them.
fn write(dictionary: &[u8], samples: &[PathBuf], output: &Path, arguments: &Zstd) -> Result<()> {
    if is_standard(output) {
        let mut stdout = io::stdout().lock();
        return stdout.write_all(dictionary).and_then(|()| stdout.flush()).map_err(about(output));
    }
    // A device or a named pipe is written to and never replaced.
    if fs::metadata(output).is_ok_and(|found| !found.is_file()) {
        return fs::write(output, dictionary).map_err(about(output));
    }
    let target = Output::create_from(output, samples, &Options::new().force(arguments.force))?;
    target.file().write_all(dictionary).map_err(about(output))?;
    target.commit()
}
