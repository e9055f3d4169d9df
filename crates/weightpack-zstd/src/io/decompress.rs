//! Decompressing streams.

use std::io::{self, BufRead, Read, Write};

use super::{read_buffered, wrapper, write_some};
use crate::DecompressOptions;
use crate::decode::StreamDecoder;

/// Reads the content of all the frames that another reader holds.
///
/// Memory grows with the content, up to the frame's window and about 600 KiB. Input that is empty or ends
/// inside a frame is an error. A checksum is verified after its frame's content has been handed out.
///
/// ```
/// let packed = weightpack_zstd::compress(b"some content", 3);
/// let content = std::io::read_to_string(weightpack_zstd::DecompressReader::new(&packed[..]))?;
/// assert_eq!(content, "some content");
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct DecompressReader<R> {
    inner: R,
    decoder: StreamDecoder,
}

wrapper!(DecompressReader);

impl<R: Read> DecompressReader<R> {
    /// A reader with the default options. `inner` needs no buffer of its own.
    pub fn new(inner: R) -> Self {
        Self::with_options(inner, DecompressOptions::new())
    }

    /// A reader with the given options.
    pub fn with_options(inner: R, options: DecompressOptions) -> Self {
        Self { inner, decoder: StreamDecoder::new(options) }
    }

    /// The reader underneath. Input that was read ahead is lost.
    pub fn into_inner(self) -> R {
        self.inner
    }
}

impl<R: Read> BufRead for DecompressReader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while !self.decoder.advance()? {
            match self.inner.read(self.decoder.space())? {
                0 => {
                    self.decoder.check_end()?;
                    break;
                }
                len => self.decoder.filled(len),
            }
        }
        Ok(self.decoder.pending())
    }

    fn consume(&mut self, len: usize) {
        self.decoder.consume(len);
    }
}

impl<R: Read> Read for DecompressReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        read_buffered(self, buffer)
    }
}

/// Takes frames, and writes their content to another writer.
///
/// Call [`Self::finish`]: only it writes the last content and can tell that the input was cut short.
#[must_use]
pub struct DecompressWriter<W> {
    inner: W,
    decoder: StreamDecoder,
}

wrapper!(DecompressWriter);

impl<W: Write> DecompressWriter<W> {
    /// A writer with the default options.
    pub fn new(inner: W) -> Self {
        Self::with_options(inner, DecompressOptions::new())
    }

    /// A writer with the given options.
    pub fn with_options(inner: W, options: DecompressOptions) -> Self {
        Self { inner, decoder: StreamDecoder::new(options) }
    }

    /// Flushes, checks that the input ended with a frame, and returns the writer underneath.
    pub fn finish(mut self) -> io::Result<W> {
        self.flush()?;
        self.decoder.check_end()?;
        Ok(self.inner)
    }

    fn drain(&mut self) -> io::Result<()> {
        while self.decoder.advance()? {
            let len = write_some(&mut self.inner, self.decoder.pending())?;
            self.decoder.consume(len);
        }
        Ok(())
    }
}

impl<W: Write> Write for DecompressWriter<W> {
    fn write(&mut self, mut bytes: &[u8]) -> io::Result<usize> {
        self.drain()?;
        let len = bytes.read(self.decoder.space())?;
        self.decoder.filled(len);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.drain()?;
        self.inner.flush()
    }
}
