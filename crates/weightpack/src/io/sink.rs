//! Where an output's bytes go.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};

#[cfg(feature = "remote")]
use super::remote::Upload;

/// A file, or an upload to an object store. Copies share their position, as references to a file do.
///
/// An upload sends its bytes as they come. Write each once, in roughly rising order; only the first 8 MiB may be
/// written again.
#[derive(Clone, Copy)]
pub struct Sink<'a>(Target<'a>);

#[derive(Clone, Copy)]
enum Target<'a> {
    File(&'a File),
    #[cfg(feature = "remote")]
    Upload(&'a Upload),
}

impl<'a> From<&'a File> for Sink<'a> {
    fn from(file: &'a File) -> Self {
        Self(Target::File(file))
    }
}

impl<'a> Sink<'a> {
    #[cfg(feature = "remote")]
    pub(crate) fn upload(upload: &'a Upload) -> Self {
        Self(Target::Upload(upload))
    }

    /// Writes at a position, so that many threads may share the sink.
    pub(crate) fn write_at(self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        match self.0 {
            Target::File(file) => super::write_at(file, offset, bytes),
            #[cfg(feature = "remote")]
            Target::Upload(upload) => upload.write_at(offset, bytes).map_err(io::Error::other),
        }
    }
}

impl Write for Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0 {
            Target::File(mut file) => file.write(bytes),
            #[cfg(feature = "remote")]
            Target::Upload(upload) => {
                let position = upload.position();
                self.write_at(position, bytes)?;
                upload.set_position(position + bytes.len() as u64);
                Ok(bytes.len())
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Sink<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        match self.0 {
            Target::File(mut file) => file.seek(to),
            #[cfg(feature = "remote")]
            Target::Upload(upload) => {
                let position = match to {
                    SeekFrom::Start(position) => Some(position),
                    SeekFrom::Current(step) => upload.position().checked_add_signed(step),
                    SeekFrom::End(step) => upload.len().checked_add_signed(step),
                };
                let position = position.ok_or(io::ErrorKind::InvalidInput)?;
                upload.set_position(position);
                Ok(position)
            }
        }
    }
}

impl std::fmt::Debug for Sink<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Sink")
    }
}
