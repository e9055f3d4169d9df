//! The crate's one error type.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::address::Address;

/// The kinds of failure that a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The system refused a read or a write, or a file is missing.
    Io(io::ErrorKind),
    /// The file is not of the format that the call needs.
    WrongFormat,
    /// The file ends early.
    Truncated,
    /// The file fails a checksum or breaks a rule of its format.
    Corrupt,
    /// A later version wrote the file.
    TooNew,
    /// The file exceeds a documented limit.
    OverLimit,
    /// The checkpoint has no tensor of that name.
    NoSuchTensor,
    /// The archive is a difference from a base model, which was not given or is another.
    WrongBase,
    /// The call's arguments do not fit each other or the file.
    BadArgument,
    /// Host or GPU memory ran out.
    OutOfMemory,
    /// There is no usable driver or GPU.
    NoGpu,
    /// A call to the GPU failed.
    Gpu,
    /// [`Progress::cancel`](crate::Progress::cancel) was called.
    Cancelled,
}

/// A way past a failure. Each interface words it for itself, since a flag of the command is an argument in Python.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hint {
    /// Allow the output to be replaced, as [`Options::force`](crate::Options::force) does.
    Overwrite,
    /// Accept that the file of this name was changed on purpose.
    Accept(String),
    /// Allow links that lead out of the folder.
    FollowLinks,
    /// Name the output, in place of the default.
    NameOutput,
    /// Give the shape that the file lacks.
    Shape,
}

/// A failure, with the file and tensor that it concerns. It prints as one line, free of control codes and of the
/// secrets in a URL.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    file: Option<PathBuf>,
    tensor: Option<String>,
    cause: String,
    notes: Vec<String>,
    os_error: Option<i32>,
    http_status: Option<u16>,
    hint: Option<Hint>,
}

impl Error {
    /// An error that names no file yet.
    pub fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            file: None,
            tensor: None,
            cause: cause.to_string(),
            notes: Vec::new(),
            os_error: None,
            http_status: None,
            hint: None,
        }))
    }

    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file that it concerns.
    pub fn file(&self) -> Option<&Path> {
        self.0.file.as_deref()
    }

    /// The tensor that it concerns.
    pub fn tensor(&self) -> Option<&str> {
        self.0.tensor.as_deref()
    }

    /// What went wrong, without the file, the tensor and the notes.
    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    /// What the message adds after the cause: the circumstances, and what follows from it.
    pub fn notes(&self) -> &[String] {
        &self.0.notes
    }

    /// The system's code for the failure, if the system reported it.
    pub fn os_error(&self) -> Option<i32> {
        self.0.os_error
    }

    /// The status with which a server refused a request.
    pub fn http_status(&self) -> Option<u16> {
        self.0.http_status
    }

    /// What the caller could ask for to get past the failure. It is no part of the message.
    pub fn hint(&self) -> Option<&Hint> {
        self.0.hint.as_ref()
    }

    /// Sets the hint.
    pub fn with_hint(mut self, hint: Hint) -> Self {
        self.0.hint = Some(hint);
        self
    }

    #[cfg(feature = "remote")]
    pub(crate) fn with_http_status(mut self, status: u16) -> Self {
        self.0.http_status = Some(status);
        self
    }

    /// Names the file, unless one is named already. A URL loses its secrets.
    pub fn in_file(mut self, file: impl AsRef<Path>) -> Self {
        self.0.file.get_or_insert_with(|| Address::new(file).name().to_owned());
        self
    }

    /// Names the tensor, unless one is named already.
    pub fn in_tensor(mut self, tensor: &str) -> Self {
        self.0.tensor.get_or_insert_with(|| tensor.to_owned());
        self
    }

    /// Adds a note.
    pub(crate) fn and(mut self, note: impl fmt::Display) -> Self {
        self.0.notes.push(note.to_string());
        self
    }

    #[cfg(feature = "remote")]
    pub(crate) fn bad_address(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::BadArgument, format_args!("not a valid address: {cause}"))
    }

    pub(crate) fn changed() -> Self {
        Self::new(ErrorKind::Io(io::ErrorKind::Other), "it changed while being read")
    }

    pub(crate) fn corrupt(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Corrupt, format_args!("the file is damaged: {cause}"))
    }

    pub(crate) fn truncated(missing: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Truncated, format_args!("the file is cut short: {missing} missing"))
    }

    pub(crate) fn too_new(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::TooNew, format_args!("{what} needs a newer weightpack"))
    }

    /// Whether the fault lies in a file's bytes rather than in getting at them.
    pub(crate) fn is_about_content(&self) -> bool {
        use ErrorKind::*;
        matches!(self.kind(), WrongFormat | Truncated | Corrupt | TooNew | OverLimit)
    }
}

/// "1 byte is" or "2 bytes are".
pub(crate) fn bytes_are(count: u64) -> String {
    if count == 1 { "1 byte is".into() } else { format!("{count} bytes are") }
}

/// Names the file in a failed result.
pub(crate) trait InFile<T> {
    fn in_file(self, file: impl AsRef<Path>) -> Result<T, Error>;
}

impl<T, E: Into<Error>> InFile<T> for Result<T, E> {
    fn in_file(self, file: impl AsRef<Path>) -> Result<T, Error> {
        self.map_err(|error| error.into().in_file(file))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = String::new();
        if let Some(file) = self.file() {
            line += &format!("{}: ", file.display());
        }
        if let Some(tensor) = self.tensor() {
            line += &format!("tensor \"{tensor}\": ");
        }
        line += self.cause();
        for note in self.notes() {
            line += &format!("; {note}");
        }
        f.write_str(&printable(line))
    }
}

/// Text with its control codes, and the marks that reorder a line, spelt out. It is outside the public interface.
pub fn printable(text: impl fmt::Display) -> String {
    let mut out = String::new();
    for c in text.to_string().chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        // A reader or a source carries one of ours inside the system's type.
        error.downcast().unwrap_or_else(|error| {
            let mut ours = Self::new(ErrorKind::Io(error.kind()), &error);
            ours.0.os_error = error.raw_os_error();
            ours
        })
    }
}

impl From<weightpack_cuda::Error> for Error {
    fn from(error: weightpack_cuda::Error) -> Self {
        use weightpack_cuda::Error::*;
        let kind = match error {
            NoDriver(_) | OldDriver(_) | NoDevice { .. } | OldDevice { .. } | Forked => ErrorKind::NoGpu,
            // The driver can also run out while it loads a kernel or makes a stream.
            OutOfMemory { .. } | OutOfPinnedMemory { .. } | Call { code: 2, .. } => ErrorKind::OutOfMemory,
            WrongDevice(_) => ErrorKind::BadArgument,
            _ => ErrorKind::Gpu,
        };
        Self::new(kind, error)
    }
}

impl From<weightpack_rans::Error> for Error {
    fn from(error: weightpack_rans::Error) -> Self {
        match error {
            weightpack_rans::Error::TooNew(kind) => Self::too_new(format_args!("part or filter kind {kind}")),
            _ => Self::corrupt(error),
        }
    }
}
