//! Standard input and output as a source and an output.
//!
//! Every format is read by position, so input from a pipe goes to a temporary file first. So does an archive on its way
//! out, since its header is written last. Restored bytes go out as they are decoded.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use same_file::Handle;

use super::convert::{Conversion, Converter};
use super::output::would_touch_source;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::Spool;
use crate::io::location::Location;
use crate::load::unpack::Unpacker;
use crate::workers::lock;
use crate::{Checkpoint, Error, ErrorKind, Hint, Options, Output, Progress, Report, Result, Sink};

/// What errors and warnings call the streams.
pub(super) const STDIN: &str = "<stdin>";
pub(super) const STDOUT: &str = "<stdout>";
/// Standard output is written in pieces of up to this size, of which a few may be waiting.
const PIECE_LEN: usize = 1 << 20;
const MAX_WAITING: usize = 8;

/// Whether a source or an output is a standard stream.
pub(super) fn is_stream(path: &Path, options: &Options) -> bool {
    options.standard_streams && path.as_os_str() == "-"
}

/// Opens a checkpoint at a path, or on standard input.
pub(super) fn open_checkpoint(source: &Path, options: &Options) -> Result<Checkpoint> {
    if is_stream(source, options) {
        Checkpoint::from_source(STDIN, read_stdin(&options.progress)?)
    } else {
        Checkpoint::open(source)
    }
}

/// Standard input, as the bytes that it stands for if it is an archive.
pub(super) fn open_stdin(options: &Options) -> Result<Store<'static>> {
    Store::new(Path::new(STDIN), read_stdin(&options.progress)?)
}

/// All of standard input, as a file.
fn read_stdin(progress: &Progress) -> Result<File> {
    let mut stdin = file_of(Handle::stdin()).in_file(STDIN)?;
    if stdin.metadata().in_file(STDIN)?.is_file() && stdin.stream_position().in_file(STDIN)? == 0 {
        return Ok(stdin);
    }
    if io::IsTerminal::is_terminal(&stdin) {
        return Err(
            Error::new(ErrorKind::BadArgument, "it is a terminal, and not a file or a pipe").in_file(STDIN)
        );
    }
    let (sender, done) = mpsc::channel();
    let mut copy = move || -> io::Result<File> {
        let mut spool = BufWriter::with_capacity(PIECE_LEN, Spool::new()?);
        io::copy(&mut stdin, &mut spool)?;
        spool.into_inner()?.into_file()
    };
    thread::Builder::new().spawn(move || sender.send(copy())).in_file(STDIN)?;
    wait(&done, progress)?.in_file(STDIN)
}

/// A file of our own for a standard stream, which has no lock and no buffer.
fn file_of(stream: io::Result<Handle>) -> io::Result<File> {
    stream?.as_file().try_clone()
}

/// Waits for a thread that reads or writes a pipe. That can block for ever, so a cancel leaves the thread behind.
fn wait<T>(done: &Receiver<T>, progress: &Progress) -> Result<T> {
    loop {
        progress.advance(0)?;
        match done.recv_timeout(Duration::from_millis(50)) {
            Ok(result) => return Ok(result),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                return Err(io::Error::from(io::ErrorKind::BrokenPipe).into());
            }
        }
    }
}

/// Fails if an output cannot be written. A pipe can be read only once, so this comes before it is.
pub(super) fn check_before_reading(output: &Path, options: &Options) -> Result<()> {
    if is_stream(output, options) {
        return check_stdout(Path::new("/dev/stdin"), options);
    }
    if is_file_behind(Handle::stdin(), output) {
        return Err(would_touch_source(output, "is the source"));
    }
    Output::create(output, options).map(drop)
}

/// Fails if standard output is a terminal, unless that is forced, or if it is this source.
pub(super) fn check_stdout(source: &Path, options: &Options) -> Result<()> {
    if io::IsTerminal::is_terminal(&io::stdout()) && !options.force {
        let error = Error::new(ErrorKind::BadArgument, "it is a terminal, and the output is not text");
        return Err(error.with_hint(Hint::NameOutput).in_file(STDOUT));
    }
    if is_file_behind(Handle::stdout(), source) {
        return Err(would_touch_source(Path::new(STDOUT), "is the source"));
    }
    Ok(())
}

fn is_file_behind(stream: io::Result<Handle>, file: &Path) -> bool {
    file.is_file() && stream.is_ok_and(|stream| Handle::from_path(file).is_ok_and(|file| file == stream))
}

pub(super) fn refuse_folder(source: &Location, output: &Path, options: &Options) -> Result<()> {
    if !is_stream(output, options) {
        return Ok(());
    }
    let error = Error::new(ErrorKind::BadArgument, "it is a folder, and standard output takes one file");
    Err(error.with_hint(Hint::NameOutput).in_file(&source.name))
}

/// Packs standard input, or encodes it as HCT.
pub(super) fn compress_stdin(conversion: Conversion, output: &Path, options: &Options) -> Result<Report> {
    conversion.check_output_name(None, output)?;
    check_before_reading(output, options)?;
    let file = match conversion {
        Conversion::Pack => Store::plain(Path::new(STDIN), read_stdin(&options.progress)?)?,
        _ => open_stdin(options)?,
    };
    convert_stdin(conversion, file, output, options)
}

pub(super) fn decompress_stdin(output: &Path, options: &Options) -> Result<Report> {
    check_before_reading(output, options)?;
    let file = open_stdin(options)?;
    let conversion = Conversion::for_restoring(&file, options)?;
    conversion.check_output_name(Some(&file), output)?;
    convert_stdin(conversion, file, output, options)
}

fn convert_stdin(
    conversion: Conversion,
    file: Store<'static>,
    output: &Path,
    options: &Options,
) -> Result<Report> {
    if is_stream(output, options) {
        return convert_to_stdout(conversion, file, options);
    }
    let converter = Converter::new(options);
    options.progress.expect(converter.measure(conversion, &file)?);
    Output::write(output, options, |sink| converter.convert(conversion, file, sink, output))
}

pub(super) fn convert_to_stdout(
    conversion: Conversion,
    file: Store<'static>,
    options: &Options,
) -> Result<Report> {
    if conversion == Conversion::Unpack {
        return unpack_to_stdout(&file, options);
    }
    let converter = Converter::new(options);
    options.progress.expect(converter.measure(conversion, &file)?);
    let mut spool = Spool::new().and_then(Spool::into_file).in_file(STDOUT)?;
    let report =
        converter.convert(conversion, file, Sink::from(&spool), Path::new(STDOUT)).map_err(|error| {
            match error.kind() {
                ErrorKind::Io(io::ErrorKind::StorageFull) => {
                    error.and("it is made in TMPDIR first, which may name another disk")
                }
                _ => error,
            }
        })?;
    spool.rewind().in_file(STDOUT)?;
    let mut stdout = Stdout::open(&options.progress)?;
    io::copy(&mut spool, &mut stdout).and_then(|_| stdout.flush()).in_file(STDOUT)?;
    Ok(report)
}

fn unpack_to_stdout(file: &Store<'_>, options: &Options) -> Result<Report> {
    let unpacker = Unpacker::new(options)?.in_windows();
    options.progress.expect(unpacker.measure(file)?);
    let output =
        Mutex::new(InOrder { stdout: Stdout::open(&options.progress)?, len: 0, early: BTreeMap::new() });
    let report =
        unpacker.unpack(file, |offset, bytes| lock(&output).write_at(offset, bytes).in_file(STDOUT))?;
    file.check_unchanged()?;
    lock(&output).stdout.flush().in_file(STDOUT)?;
    Ok(report)
}

/// Takes pieces in any order, and holds each until those before it have come.
struct InOrder {
    stdout: BufWriter<Stdout>,
    len: u64,
    /// By offset.
    early: BTreeMap<u64, Vec<u8>>,
}

impl InOrder {
    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if offset != self.len {
            self.early.insert(offset, bytes.to_vec());
            return Ok(());
        }
        self.stdout.write_all(bytes)?;
        self.len += bytes.len() as u64;
        while let Some(next) = self.early.remove(&self.len) {
            self.stdout.write_all(&next)?;
            self.len += next.len() as u64;
        }
        Ok(())
    }
}

/// Standard output, written by a thread of its own. It must be flushed.
pub(super) struct Stdout {
    pieces: Sender<Vec<u8>>,
    written: Receiver<io::Result<()>>,
    waiting: usize,
    progress: Progress,
}

impl Stdout {
    pub(super) fn open(progress: &Progress) -> Result<BufWriter<Self>> {
        let mut stdout = file_of(Handle::stdout()).in_file(STDOUT)?;
        let (pieces, to_write) = mpsc::channel::<Vec<u8>>();
        let (sender, written) = mpsc::channel();
        let write = move || {
            for piece in to_write {
                let result = stdout.write_all(&piece);
                let has_failed = result.is_err();
                if sender.send(result).is_err() || has_failed {
                    break;
                }
            }
        };
        thread::Builder::new().spawn(write).in_file(STDOUT)?;
        Ok(BufWriter::with_capacity(
            PIECE_LEN / 4,
            Self { pieces, written, waiting: 0, progress: progress.clone() },
        ))
    }

    fn wait_until_at_most(&mut self, count: usize) -> io::Result<()> {
        while self.waiting > count {
            wait(&self.written, &self.progress).map_err(io::Error::other)??;
            self.waiting -= 1;
        }
        Ok(())
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.wait_until_at_most(MAX_WAITING - 1)?;
        let piece = &bytes[..bytes.len().min(PIECE_LEN)];
        // If the thread has ended, a later wait finds its error.
        let _ = self.pieces.send(piece.to_vec());
        self.waiting += 1;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.wait_until_at_most(0)
    }
}
