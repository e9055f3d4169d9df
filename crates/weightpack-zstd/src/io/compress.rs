//! Compressing streams.

use std::io::{self, BufRead, Read, Write};

use super::{read_buffered, wrapper, write_some};
use crate::CompressOptions;
use crate::encode::StreamEncoder;
use crate::error::Error;

/// Takes content, and writes it to another writer as one frame.
///
/// Call [`Self::finish`]: a writer that is dropped leaves a frame that decoders refuse as cut short.
/// [`Write::flush`] makes all the content so far decodable, at some cost in size.
///
/// ```
/// use std::io::Write;
/// use weightpack_zstd::{CompressOptions, CompressWriter};
///
/// let mut writer = CompressWriter::new(Vec::new(), CompressOptions::new(3).checksum(true), None)?;
/// writer.write_all(b"some content")?;
/// assert_eq!(weightpack_zstd::decompress(&writer.finish()?, 100)?, b"some content");
/// # Ok::<(), std::io::Error>(())
/// ```
#[must_use]
pub struct CompressWriter<W> {
    inner: W,
    encoder: StreamEncoder,
}

wrapper!(CompressWriter);

impl<W: Write> CompressWriter<W> {
    /// A writer with the given options, unless one is out of range.
    ///
    /// If the `size` of the content is given, the frame declares it and is what [`Compressor`](crate::Compressor)
    /// would make, and content of any other size is an error.
    pub fn new(inner: W, options: CompressOptions, size: Option<u64>) -> Result<Self, Error> {
        Ok(Self { inner, encoder: StreamEncoder::new(options, size)? })
    }

    /// Ends the frame, flushes, and returns the writer underneath.
    pub fn finish(mut self) -> io::Result<W> {
        self.encoder.finish()?;
        self.drain()?;
        self.inner.flush()?;
        Ok(self.inner)
    }

    fn drain(&mut self) -> io::Result<()> {
        while self.encoder.advance() {
            let len = write_some(&mut self.inner, self.encoder.pending())?;
            self.encoder.consume(len);
        }
        Ok(())
    }
}

impl<W: Write> Write for CompressWriter<W> {
    fn write(&mut self, mut bytes: &[u8]) -> io::Result<usize> {
        self.drain()?;
        let len = bytes.read(self.encoder.space())?;
        self.encoder.filled(len)?;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.encoder.flush();
        self.drain()?;
        self.inner.flush()
    }
}

/// Reads one frame of all the content that another reader holds.
pub struct CompressReader<R> {
    inner: R,
    encoder: StreamEncoder,
}

wrapper!(CompressReader);

impl<R: Read> CompressReader<R> {
    /// A reader with the given options and `size`, as for [`CompressWriter::new`].
    pub fn new(inner: R, options: CompressOptions, size: Option<u64>) -> Result<Self, Error> {
        Ok(Self { inner, encoder: StreamEncoder::new(options, size)? })
    }

    /// The reader underneath. Content that was read ahead is lost.
    pub fn into_inner(self) -> R {
        self.inner
    }
}

impl<R: Read> BufRead for CompressReader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while !self.encoder.advance() && !self.encoder.is_finished() {
            match self.inner.read(self.encoder.space())? {
                0 => self.encoder.finish()?,
                len => self.encoder.filled(len)?,
            }
        }
        Ok(self.encoder.pending())
    }

    fn consume(&mut self, len: usize) {
        self.encoder.consume(len);
    }
}

impl<R: Read> Read for CompressReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        read_buffered(self, buffer)
    }
}
