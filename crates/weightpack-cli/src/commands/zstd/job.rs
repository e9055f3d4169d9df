//! Turning sources into outputs, without losing a file on the way.

use std::collections::HashSet;
use std::fs::{self, File, Metadata};
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use weightpack::{Error, ErrorKind, Options, Output, Result};

use super::coder::Coder;
use super::errors::{about, refuse};
use super::paths::{is_standard, mirror_folders, output_for};
use super::progress::Counter;
use crate::arguments::{Common, Zstd};
use crate::console::{Console, interrupted, printable};
use crate::units::{percent, size};

pub struct Job<'a> {
    arguments: &'a Zstd,
    coder: Coder,
    /// With `--output-dir-flat`, two sources can have the same output.
    written: HashSet<PathBuf>,
}

/// Where converted bytes go.
struct Sink<'a> {
    writer: &'a mut dyn Write,
    name: &'a Path,
    /// Whether a signal makes the conversion fail, so that its output can be removed, rather than end the process.
    is_cancellable: bool,
}

/// The bytes that a conversion read and wrote.
#[derive(Default)]
struct Lengths {
    read: u64,
    written: u64,
}

impl<'a> Job<'a> {
    pub fn new(arguments: &'a Zstd) -> Result<Self> {
        Ok(Self { arguments, coder: Coder::new(arguments)?, written: HashSet::new() })
    }

    /// Tests a source, or converts it to an output of its own.
    pub fn one(&mut self, file: &PathBuf) -> Result<()> {
        let arguments = self.arguments;
        let files = std::slice::from_ref(file);
        if arguments.test {
            let lengths =
                self.convert(files, Sink { writer: &mut io::sink(), name: file, is_cancellable: false })?;
            self.say(format!("{}: intact, {}", file.display(), size(lengths.written)));
            return Ok(());
        }
        if file.is_dir() {
            return Err(refuse(file, "it is a folder; use -r for the files in it"));
        }
        let output = output_for(file, arguments)?;
        if is_standard(&output) {
            return self.write(files, &output);
        }
        if self.written.contains(&output) {
            return Err(refuse(
                file,
                &format!("another source has just been written to {}", output.display()),
            ));
        }
        if arguments.many.output_dir_mirror.is_some() {
            mirror_folders(file, &output)?;
        }
        self.write(files, &output)?;
        self.written.insert(output);
        Ok(())
    }

    /// Converts the sources, one after another, into one output.
    pub fn write(&self, files: &[PathBuf], output: &Path) -> Result<()> {
        let arguments = self.arguments;
        if is_standard(output) {
            if !arguments.decompress && !arguments.force && io::stdout().is_terminal() {
                return Err(refuse(output, "compressed data is not written to a terminal; use -f to insist"));
            }
            return self.stream(files, &mut io::stdout().lock(), output);
        }
        // A device or a named pipe, such as /dev/null, is written to and never replaced.
        if fs::metadata(output).is_ok_and(|found| !found.is_file()) {
            return self.stream(
                files,
                &mut File::options().write(true).open(output).map_err(about(output))?,
                output,
            );
        }
        let is_output =
            |file: &PathBuf| file.is_file() && same_file::is_same_file(file, output).unwrap_or(false);
        if files.iter().any(is_output) {
            return Err(refuse(output, "the output is the source"));
        }
        if arguments.coding.patch_from.iter().chain(&arguments.coding.dictionary).any(is_output) {
            return Err(refuse(output, "the output is the dictionary or the reference"));
        }
        if let [file] = files
            && !is_standard(file)
            && let Ok(source) = fs::metadata(file)
            && source.is_file()
        {
            return self.file_to_file(file, &source, output);
        }
        let target = Output::create_from(output, files, &Options::new().force(arguments.force))?;
        self.stream(files, &mut target.file(), output)?;
        target.commit()
    }

    fn stream(&self, files: &[PathBuf], writer: &mut dyn Write, name: &Path) -> Result<()> {
        let lengths = self.convert(files, Sink { writer, name, is_cancellable: false })?;
        if self.arguments.verbose > 0 {
            self.summarise(&files[0], &lengths, name);
        }
        Ok(())
    }

    /// The output gets its source's mode and date, and only then may `--rm` remove the source.
    fn file_to_file(&self, file: &PathBuf, source: &Metadata, output: &Path) -> Result<()> {
        // A regular file is sure to answer reads, so a signal can wait for the unfinished output to be removed.
        let no_bar = Common { quiet: true, ..Common::default() };
        let is_reference = |reference| same_file::is_same_file(reference, file).unwrap_or(false);
        let coding = &self.arguments.coding;
        let removes =
            self.arguments.rm && !coding.patch_from.iter().chain(&coding.dictionary).any(is_reference);
        let files = std::slice::from_ref(file);
        let (lengths, _) = Console(&no_bar).watch("", |options| {
            if removes {
                weightpack::check_removable(files, &options)?;
            }
            let target = Output::create_from(output, files, &options.force(self.arguments.force))?;
            let sink = Sink { writer: &mut target.file(), name: output, is_cancellable: true };
            let converted = self.convert(files, sink);
            // A change also explains any other failure. To remove the source after one would lose it.
            let stamp = |found: &Metadata| (found.len(), found.modified().ok());
            if fs::metadata(file).is_ok_and(|now| stamp(&now) != stamp(source)) {
                return Err(about(file)(io::Error::other("it changed while being read")));
            }
            let lengths = converted?;
            source.modified().and_then(|date| target.file().set_modified(date)).map_err(about(output))?;
            target.commit()?;
            Ok(lengths)
        })?;
        self.summarise(file, &lengths, output);
        if removes {
            fs::remove_file(file).map_err(about(file))?;
        }
        Ok(())
    }

    fn summarise(&self, file: &Path, &Lengths { read, written }: &Lengths, output: &Path) {
        let (from, to, share) = (size(read), size(written), percent(written, read));
        self.say(format!("{}: {from} -> {to} ({share}), {}", file.display(), output.display()));
    }

    fn say(&self, line: String) {
        if self.arguments.quiet <= self.arguments.verbose {
            let _ = writeln!(io::stderr(), "{}", printable(line));
        }
    }

    fn convert(&self, files: &[PathBuf], sink: Sink<'_>) -> Result<Lengths> {
        let arguments = self.arguments;
        let is_on_terminal = arguments.quiet == 0 && !is_standard(sink.name) && io::stderr().is_terminal();
        let shows_progress = arguments.progress || is_on_terminal && !arguments.no_progress;
        let is_like_cat = arguments.force && is_standard(sink.name) && !arguments.coding.no_pass_through;
        let passes_through = !arguments.test && (arguments.coding.pass_through || is_like_cat);

        let mut lengths = Lengths::default();
        let mut buffer = vec![0; 256 << 10];
        for file in files {
            let name = if is_standard(file) { Path::new("standard input") } else { file };
            let (input, len) = self.open(file)?;
            let mut counter = Counter::new(input, len, shows_progress);
            let mut reader = self.coder.reader(&mut counter, len, passes_through)?;
            while let len @ 1.. = reader.read(&mut buffer).map_err(about(name))? {
                if sink.is_cancellable && interrupted() {
                    return Err(Error::new(ErrorKind::Cancelled, "cancelled"));
                }
                sink.writer.write_all(&buffer[..len]).map_err(about(sink.name))?;
                lengths.written += len as u64;
            }
            drop(reader);
            lengths.read += counter.read;
        }
        sink.writer.flush().map_err(about(sink.name))?;
        Ok(lengths)
    }

    /// A source, and its length if that is known.
    fn open(&self, file: &Path) -> Result<(Box<dyn Read>, Option<u64>)> {
        let given_len = self.arguments.coding.stream_size;
        if is_standard(file) {
            if !self.arguments.force && io::stdin().is_terminal() {
                return Err(refuse(file, "standard input is a terminal; name a file, or use -f to insist"));
            }
            return Ok((Box::new(io::stdin().lock()), given_len));
        }
        let opened = File::open(file).map_err(about(file))?;
        let found = opened.metadata().map_err(about(file))?;
        let len = match found.len() {
            _ if !found.is_file() => given_len,
            // Files that the kernel makes up as they are read claim to be empty.
            0 => None,
            len => Some(len),
        };
        Ok((Box::new(opened), len))
    }
}
