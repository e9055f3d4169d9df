//! Timing one case with both libraries, and checking what each wrote.

use std::time::Instant;

use weightpack::cuda::standard::{Codec, Format, Item, compress_bound};
use weightpack::cuda::{DeviceBuffer, DeviceSlice, Stream};

use crate::Result;
use crate::nvcomp::{Algorithm, Nvcomp, Way};

const RUNS: usize = 7;
const PATIENCE_SECONDS: f64 = 0.25;

/// One library's result on one case.
pub struct Figures {
    pub seconds: f64,
    pub scratch: usize,
    pub stored: usize,
}

/// The median wall time of up to seven runs, after one that warms up.
pub fn seconds(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let mut times = Vec::new();
    while times.len() < RUNS && times.iter().sum::<f64>() < PATIENCE_SECONDS {
        let start = Instant::now();
        work()?;
        times.push(start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

pub struct Bench {
    pub codec: Codec,
    pub nvcomp: Option<Nvcomp>,
    pub stream: Stream,
}

impl Bench {
    /// At least `len` bytes of copies of `period`.
    fn tiled(&self, period: &[u8], len: usize) -> Result<DeviceBuffer> {
        let (one, all) = (
            self.codec.gpu().upload(period)?,
            self.codec.gpu().allocate(len.next_multiple_of(period.len()))?,
        );
        for start in (0..all.len()).step_by(period.len()) {
            self.stream.copy(one.slice(..), all.slice(start..start + period.len()))?;
        }
        self.stream.synchronize()?;
        Ok(all)
    }

    /// Checks that `decoded` is copies of `period`, and then spoils it for the next library.
    fn check(&self, decoded: DeviceSlice<'_>, period: &[u8]) -> Result<()> {
        let mut bytes = vec![0; period.len()];
        for start in (0..decoded.len()).step_by(period.len()) {
            let len = period.len().min(decoded.len() - start);
            decoded.slice(start..start + len).read(&mut bytes[..len])?;
            if bytes[..len] != period[..len] {
                return Err("the decoded bytes differ".into());
            }
        }
        Ok(self.stream.fill(decoded, 0xa5)?)
    }

    /// Times our call, with all its work on the host. Returns the figures and each item's length.
    fn ours(
        &self,
        format: Option<Format>,
        pairs: &[[DeviceSlice<'_>; 2]],
    ) -> Result<(f64, usize, Vec<usize>)> {
        let mut items: Vec<_> = pairs.iter().map(|&[input, output]| Item::new(input, output)).collect();
        let mut results = Vec::new();
        self.codec.release_scratch();
        let seconds = seconds(|| {
            results = match format {
                Some(format) => self.codec.decompress(format, &mut items, &self.stream)?,
                None => self.codec.compress(&mut items, &self.stream)?,
            };
            Ok(())
        })?;
        Ok((seconds, self.codec.scratch_len(), results.into_iter().collect::<std::result::Result<_, _>>()?))
    }

    /// Decodes `frames`, which hold `content` in equal chunks, repeated to `len` bytes.
    pub fn decode(
        &self,
        format: Format,
        frames: &[Vec<u8>],
        content: &[u8],
        len: usize,
    ) -> Result<(Figures, Option<Figures>)> {
        let (chunk, mut padded, mut starts) = (content.len() / frames.len(), Vec::new(), Vec::new());
        for frame in frames {
            starts.push(padded.len());
            padded.extend(frame);
            padded.resize(padded.len().next_multiple_of(16), 0);
        }
        let (input, output) = (
            self.tiled(&padded, len.div_ceil(content.len()) * padded.len())?,
            self.codec.gpu().allocate(len)?,
        );
        let pair = |index: usize| {
            let (start, frame) = (
                index / frames.len() * padded.len() + starts[index % frames.len()],
                &frames[index % frames.len()],
            );
            [input.slice(start..start + frame.len()), output.slice(index * chunk..(index + 1) * chunk)]
        };
        let pairs: Vec<_> = (0..len / chunk).map(pair).collect();
        let stored = pairs.iter().map(|pair| pair[0].len()).sum();

        self.stream.fill(output.slice(..), 0xa5)?;
        let (time, scratch, _) = self.ours(Some(format), &pairs)?;
        self.check(output.slice(..), content)?;
        let ours = Figures { seconds: time, scratch, stored };
        // nvCOMP's batches take no LZ4 frames, and verify no checksum.
        let has_checksum = format == Format::Zstd && frames[0][4] & 4 != 0;
        let Some(nvcomp) = self.nvcomp.as_ref().filter(|_| format != Format::Lz4Frame && !has_checksum)
        else {
            return Ok((ours, None));
        };
        let algorithm = if format == Format::Zstd { Algorithm::ZSTD } else { Algorithm::LZ4 };
        let batch = nvcomp.batch(algorithm, Way::Decompress, &pairs, &self.stream)?;
        let theirs = Figures { seconds: seconds(|| batch.run())?, scratch: batch.scratch_len, stored };
        self.check(output.slice(..), content)?;
        Ok((ours, Some(theirs)))
    }

    /// Times the decoding of a frame in ordinary host memory, with its transfer.
    pub fn decode_from_host(&self, frame: &[u8], content: &[u8]) -> Result<Figures> {
        let output = self.codec.gpu().allocate(content.len())?;
        self.stream.fill(output.slice(..), 0xa5)?;
        self.codec.release_scratch();
        let mut items = [Item::new(frame, output.slice(..))];
        let seconds =
            seconds(|| Ok(self.codec.decompress(Format::Zstd, &mut items, &self.stream)?[0].map(drop)?))?;
        self.check(output.slice(..), content)?;
        Ok(Figures { seconds, scratch: self.codec.scratch_len(), stored: frame.len() })
    }

    /// Encodes `content`, repeated to `len` bytes, in chunks. libzstd checks the frames of its first and last copy.
    pub fn encode(&self, content: &[u8], chunk: usize, len: usize) -> Result<(Figures, Option<Figures>)> {
        let bound = self.nvcomp.as_ref().map_or(Ok(0), |nvcomp| nvcomp.bound(Algorithm::ZSTD, chunk))?;
        let (stride, count) = (bound.max(compress_bound(chunk)).next_multiple_of(256), len / chunk);
        let (input, output) = (self.tiled(content, len)?, self.codec.gpu().allocate(count * stride)?);
        let pair = |index: usize| {
            [input.slice(index * chunk..).slice(..chunk), output.slice(index * stride..).slice(..stride)]
        };
        let pairs: Vec<_> = (0..count).map(pair).collect();
        let check = |lens: Vec<usize>| -> Result<usize> {
            let period = content.len() / chunk;
            for index in (0..count).filter(|index| *index < period || index + period >= count) {
                let frame = pairs[index][1].slice(..lens[index]).to_vec()?;
                if zstd::bulk::decompress(&frame, chunk)? != content[index % period * chunk..][..chunk] {
                    return Err("a frame does not hold its content".into());
                }
            }
            self.stream.fill(output.slice(..), 0xa5)?;
            Ok(lens.iter().sum())
        };

        let (time, scratch, lens) = self.ours(None, &pairs)?;
        let ours = Figures { seconds: time, scratch, stored: check(lens)? };
        let Some(nvcomp) = &self.nvcomp else { return Ok((ours, None)) };
        let batch = nvcomp.batch(Algorithm::ZSTD, Way::Compress, &pairs, &self.stream)?;
        let time = seconds(|| batch.run())?;
        Ok((ours, Some(Figures { seconds: time, scratch: batch.scratch_len, stored: check(batch.lens()?)? })))
    }
}
