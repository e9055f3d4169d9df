//! The implementations, each with a context that is reused, and no checksum written.

use weightpack_zstd::{CompressOptions, Compressor, DecompressOptions, Decompressor, Dictionary};
use zstd_safe::{CCtx, CParameter, DCtx};

/// Replaces the content of the vector, which has room, by a frame.
pub type Encode = Box<dyn FnMut(&[u8], &mut Vec<u8>)>;
/// Fills the buffer, which has just the size of the content.
pub type Decode = Box<dyn FnMut(&[u8], &mut [u8])>;

pub struct Codec {
    pub name: &'static str,
    /// Each takes a dictionary, which may be empty.
    pub encoder: fn(i32, &[u8]) -> Encode,
    pub decoder: fn(&[u8]) -> Decode,
}

pub const LIBZSTD: Codec = Codec {
    name: "libzstd",
    encoder: |level, dictionary| {
        let mut context = CCtx::create();
        context.set_parameter(CParameter::CompressionLevel(level)).unwrap();
        context.load_dictionary(dictionary).unwrap();
        Box::new(move |content, frame| {
            context.compress2(frame, content).unwrap();
        })
    },
    decoder: |dictionary| {
        let mut context = DCtx::create();
        context.load_dictionary(dictionary).unwrap();
        Box::new(move |frame, content| assert_eq!(context.decompress(content, frame), Ok(content.len())))
    },
};

pub const OURS: Codec = Codec {
    name: "weightpack-zstd",
    encoder: |level, dictionary| {
        let mut options = CompressOptions::new(level);
        if !dictionary.is_empty() {
            options = options.dictionary(Dictionary::new(dictionary).unwrap());
        }
        let mut context = Compressor::with_options(options).unwrap();
        Box::new(move |content, frame| {
            frame.clear();
            context.compress_append(content, frame);
        })
    },
    decoder: |dictionary| {
        let mut options = DecompressOptions::new();
        if !dictionary.is_empty() {
            options = options.dictionary(Dictionary::new(dictionary).unwrap());
        }
        let mut context = Decompressor::with_options(options);
        Box::new(move |frame, content| assert_eq!(context.decompress_into(frame, content), Ok(content.len())))
    },
};

/// The other pure-Rust crates. They are not given dictionaries.
pub const PEERS: &[Codec] = &[
    // It has one level, and always writes a checksum.
    #[cfg(feature = "peers")]
    Codec {
        name: "ruzstd",
        encoder: |_, _| {
            Box::new(|content, frame| {
                frame.clear();
                ruzstd::encoding::compress(content, frame, ruzstd::encoding::CompressionLevel::Fastest);
            })
        },
        decoder: |_| {
            let mut context = ruzstd::decoding::FrameDecoder::new();
            Box::new(move |frame, content| {
                assert_eq!(context.decode_all(frame, content).unwrap(), content.len())
            })
        },
    },
    #[cfg(feature = "peers")]
    Codec {
        name: "structured-zstd",
        encoder: |level, _| {
            use structured_zstd::encoding::{CompressionLevel, FrameCompressor};
            let mut context: FrameCompressor = FrameCompressor::new(CompressionLevel::from_level(level));
            context.set_content_checksum(false);
            Box::new(move |content, frame| {
                frame.clear();
                context.compress_independent_frame_into(content, frame);
            })
        },
        decoder: |_| {
            let mut context = structured_zstd::decoding::FrameDecoder::new();
            Box::new(move |frame, content| {
                assert_eq!(context.decode_all(frame, content).unwrap(), content.len())
            })
        },
    },
];
