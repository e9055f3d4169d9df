//! What a batch is made of.

use std::fmt;
use std::ops::Range;

use crate::DeviceSlice;

/// How the inputs of a batch are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Zstandard frames. One input may hold several, and skippable ones.
    Zstd,
    /// One bare LZ4 block, with no header, of under 2 GiB.
    Lz4Block,
    /// LZ4 frames, with linked or independent blocks or in the legacy format. One input may hold several.
    Lz4Frame,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Zstd => "Zstandard frame",
            Self::Lz4Block => "LZ4 block",
            Self::Lz4Frame => "LZ4 frame",
        })
    }
}

/// Bytes to read.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Input<'a> {
    /// In host memory. Page-locked memory is copied faster.
    Host(&'a [u8]),
    /// In the GPU's memory.
    Device(DeviceSlice<'a>),
}

/// Room to write to.
#[derive(Debug)]
#[non_exhaustive]
pub enum Output<'a> {
    /// In host memory.
    Host(&'a mut [u8]),
    /// In the GPU's memory. It must not overlap any other input or output of its batch.
    Device(DeviceSlice<'a>),
}

/// An input, and the room for its result.
#[derive(Debug)]
pub struct Item<'a> {
    pub(super) input: Input<'a>,
    pub(super) output: Output<'a>,
}

impl<'a> Item<'a> {
    /// Each side is a host slice or a [`DeviceSlice`].
    pub fn new(input: impl Into<Input<'a>>, output: impl Into<Output<'a>>) -> Self {
        Self { input: input.into(), output: output.into() }
    }
}

impl<'a> Input<'a> {
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(slice) => slice.len(),
        }
    }

    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(&bytes[range]),
            Self::Device(slice) => Self::Device(slice.slice(range)),
        }
    }

    pub(super) fn on_device(self) -> Option<DeviceSlice<'a>> {
        if let Self::Device(slice) = self { Some(slice) } else { None }
    }

    /// The bytes that it takes in scratch.
    pub(super) fn staged_len(self) -> usize {
        if let Self::Host(bytes) = self { bytes.len() } else { 0 }
    }
}

impl<'a> Output<'a> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(slice) => slice.len(),
        }
    }

    pub(crate) fn slice(&mut self, range: Range<usize>) -> Output<'_> {
        match self {
            Self::Host(bytes) => Output::Host(&mut bytes[range]),
            Self::Device(slice) => Output::Device(slice.slice(range)),
        }
    }

    pub(super) fn on_device(&self) -> Option<DeviceSlice<'a>> {
        if let Self::Device(slice) = self { Some(*slice) } else { None }
    }

    /// The bytes that it takes in scratch.
    pub(super) fn staged_len(&self) -> usize {
        if let Self::Host(bytes) = self { bytes.len() } else { 0 }
    }
}

impl<'a> From<&'a [u8]> for Input<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self::Host(bytes)
    }
}

impl<'a> From<DeviceSlice<'a>> for Input<'a> {
    fn from(slice: DeviceSlice<'a>) -> Self {
        Self::Device(slice)
    }
}

impl<'a> From<&'a mut [u8]> for Output<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self::Host(bytes)
    }
}

impl<'a> From<DeviceSlice<'a>> for Output<'a> {
    fn from(slice: DeviceSlice<'a>) -> Self {
        Self::Device(slice)
    }
}
