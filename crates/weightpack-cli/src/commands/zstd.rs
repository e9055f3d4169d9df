//! `zstd`: the common flags of zstd(1), with its names, defaults and exit statuses.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use weightpack::{Error, ErrorKind, Output, Result};
use weightpack_zstd::{CompressOptions, CompressReader, DecompressOptions, DecompressReader, Dictionary};

use super::names::with_extension_added;
use crate::arguments::Zstd;
use crate::console::{complain, interrupted, printable, warn};
use crate::units::{percent, size};

fn refuse(file: &Path, cause: &str) -> Error {
    Error::new(ErrorKind::BadArgument, cause).in_file(file)
}

fn about(file: &Path) -> impl Fn(io::Error) -> Error {
    move |error| match error.downcast::<weightpack_zstd::Error>() {
        Ok(error @ weightpack_zstd::Error::WindowTooLarge { .. }) => {
            refuse(file, &format!("{error}; raise it with --long=LOG"))
        }
        Ok(error) => Error::from(error).in_file(file),
        Err(error) => Error::from(error).in_file(file),
    }
}

struct Job<'a> {
    arguments: &'a Zstd,
    compress: CompressOptions,
    decompress: DecompressOptions,
}

/// A file that fails does not stop the others, and makes the status 1.
pub fn run(arguments: &Zstd) -> Result<u8> {
    let job = Job::new(arguments)?;
    let files = if arguments.files.is_empty() { vec!["-".into()] } else { arguments.files.clone() };
    if let Some(output) = arguments.output.as_ref().filter(|_| !arguments.test) {
        return job.to_file(&files, output).map(|()| 0);
    }
    let mut status = 0;
    for file in files {
        status = status.max(job.one(file).map_or_else(|error| complain(&error), |()| 0));
        if status > 1 {
            break;
        }
    }
    Ok(status)
}

impl<'a> Job<'a> {
    fn new(arguments: &'a Zstd) -> Result<Self> {
        let level = arguments.fast.map_or(i32::from(arguments.level), |fast| -i32::from(fast.max(1)));
        let effective = weightpack_zstd::effective_level(level);
        if effective != level && level != 0 && arguments.quiet == 0 && !arguments.decompress {
            warn(format_args!("level {level} acts as {effective}"));
        }
        let mut compress =
            CompressOptions::new(level).threads(arguments.threads).checksum(!arguments.no_check);
        let mut decompress = DecompressOptions::new().verify_checksums(!arguments.no_check);
        if let Some(log) = arguments.long {
            compress = compress.long_matches(true).window_log(log.min(*weightpack_zstd::WINDOW_LOGS.end()));
            decompress = decompress.max_window(weightpack_zstd::DEFAULT_MAX_WINDOW.max(1 << log));
        }
        if let Some(path) = &arguments.dictionary {
            let bytes = fs::read(path).map_err(about(path))?;
            let dictionary = Dictionary::new(&bytes).map_err(|error| Error::from(error).in_file(path))?;
            (compress, decompress) =
                (compress.dictionary(dictionary.clone()), decompress.dictionary(dictionary));
        }
        Ok(Self { arguments, compress, decompress })
    }

    fn decodes(&self) -> bool {
        self.arguments.decompress || self.arguments.test
    }

    fn one(&self, file: PathBuf) -> Result<()> {
        let arguments = self.arguments;
        if arguments.test {
            let len = self.convert(&file, &mut io::sink(), &file, || false)?;
            self.say(format!("{}: intact, {}", file.display(), size(len)));
            return Ok(());
        }
        let output = match file.extension().and_then(|extension| extension.to_str()) {
            _ if arguments.stdout || file == Path::new("-") => "-".into(),
            _ if !self.decodes() => with_extension_added(&file, "zst"),
            Some("zst" | "zstd") => file.with_extension(""),
            Some("tzst") => file.with_extension("tar"),
            _ => return Err(refuse(&file, "its name does not end with .zst; give the output's with -o")),
        };
        self.to_file(&[file], &output)
    }

    fn to_file(&self, files: &[PathBuf], output: &Path) -> Result<()> {
        let arguments = self.arguments;
        let stream = |sink: &mut dyn Write| {
            files.iter().try_for_each(|file| self.convert(file, sink, output, || false).map(drop))
        };
        if output == Path::new("-") {
            if !self.decodes() && !arguments.force && io::stdout().is_terminal() {
                return Err(refuse(output, "compressed data is not written to a terminal; use -f to insist"));
            }
            return stream(&mut io::stdout().lock());
        }
        // A device or a named pipe, such as /dev/null, is written to and never replaced.
        if fs::metadata(output).is_ok_and(|found| !found.is_file()) {
            return stream(&mut File::options().write(true).open(output).map_err(about(output))?);
        }
        if files.iter().any(|file| file.is_file() && same_file::is_same_file(file, output).unwrap_or(false)) {
            return Err(refuse(output, "the output is the source"));
        }
        let source = match files {
            [file] => fs::metadata(file).ok().filter(|found| found.is_file() && file != Path::new("-")),
            _ => None,
        };
        // Only a regular file is sure to answer reads, so only then can a signal wait for the clean-up.
        let stop = || source.is_some() && interrupted();
        stop();
        let target = Output::create(output, &weightpack::Options::new().force(arguments.force))?;
        source
            .iter()
            .try_for_each(|source| target.file().set_permissions(source.permissions()))
            .map_err(about(output))?;
        let written = files
            .iter()
            .map(|file| self.convert(file, &mut target.file(), output, stop))
            .sum::<Result<u64>>();
        // A change also explains any other failure. To remove the source after one would lose it.
        let stamp = |found: &fs::Metadata| (found.len(), found.modified().ok());
        if source
            .as_ref()
            .is_some_and(|then| fs::metadata(&files[0]).is_ok_and(|now| stamp(&now) != stamp(then)))
        {
            return Err(about(&files[0])(io::Error::other("it changed while being read")));
        }
        let written = written?;
        source
            .iter()
            .try_for_each(|source| target.file().set_modified(source.modified()?))
            .map_err(about(output))?;
        target.commit()?;
        if let Some(source) = source {
            let (from, to, share) = (size(source.len()), size(written), percent(written, source.len()));
            self.say(format!("{}: {from} -> {to} ({share}), {}", files[0].display(), output.display()));
            if arguments.rm {
                fs::remove_file(&files[0]).map_err(about(&files[0]))?;
            }
        }
        Ok(())
    }

    fn say(&self, line: String) {
        if self.arguments.quiet == 0 {
            let _ = writeln!(io::stderr(), "{}", printable(line));
        }
    }

    /// Returns the bytes written.
    fn convert(
        &self,
        file: &Path,
        sink: &mut dyn Write,
        sink_name: &Path,
        stop: impl Fn() -> bool,
    ) -> Result<u64> {
        let (input, len, file): (Box<dyn Read>, _, _) = if file == Path::new("-") {
            if !self.arguments.force && io::stdin().is_terminal() {
                return Err(refuse(file, "standard input is a terminal; name a file, or use -f to insist"));
            }
            (Box::new(io::stdin().lock()), None, Path::new("standard input"))
        } else {
            let opened = File::open(file).map_err(about(file))?;
            // Files that the kernel makes up as they are read claim to be empty.
            let len = opened
                .metadata()
                .ok()
                .filter(|found| found.is_file() && found.len() > 0)
                .map(|found| found.len());
            (Box::new(opened), len, file)
        };
        let mut reader: Box<dyn Read> = if self.decodes() {
            Box::new(DecompressReader::with_options(input, self.decompress.clone()))
        } else {
            Box::new(CompressReader::new(input, self.compress.clone(), len)?)
        };
        let (mut buffer, mut written) = (vec![0; 256 << 10], 0);
        while let len @ 1.. = reader.read(&mut buffer).map_err(about(file))? {
            if stop() {
                return Err(Error::new(ErrorKind::Cancelled, "cancelled"));
            }
            sink.write_all(&buffer[..len]).map_err(about(sink_name))?;
            written += len as u64;
        }
        sink.flush().map_err(about(sink_name))?;
        Ok(written)
    }
}
