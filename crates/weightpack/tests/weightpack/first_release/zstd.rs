//! zstd.md.

use std::io::{Read, Write};

use weightpack_zstd::format::{BlockHeader, Frame};
use weightpack_zstd::{
    CompressOptions, CompressReader, CompressWriter, Compressor, DecompressOptions, DecompressReader,
    DecompressWriter, Decompressor, Dictionary, Error,
};

use super::Outcome;

fn at_once(content: &[u8], target: &mut [u8]) -> Result<(), Error> {
    let frame: Vec<u8> = weightpack_zstd::compress(content, weightpack_zstd::effective_level(19));
    assert_eq!(weightpack_zstd::decompress(&frame, 1 << 30)?, content);
    let _: usize = weightpack_zstd::decompress_into(&frame, target)?;

    let frame: Vec<u8> = Compressor::new(3).compress(content);
    let _: Vec<u8> = Decompressor::new().decompress(&frame, 1 << 30)?;
    let _: usize = Decompressor::new().decompress_into(&frame, target)?;
    Ok(())
}

fn streams_with_options(content: &[u8]) -> Outcome {
    let dictionary = Dictionary::new(content)?;
    let compress = CompressOptions::new(3)
        .window_log(20)
        .long_matches(true)
        .dictionary(dictionary.clone())
        .checksum(true)
        .declare_size(false)
        .threads(2);
    let decompress = DecompressOptions::new()
        .dictionary(dictionary)
        .max_window(1 << 20)
        .max_output(1 << 30)
        .verify_checksums(false);
    Compressor::with_options(compress.clone())?;
    Decompressor::with_options(decompress.clone());

    let mut writer = CompressWriter::new(DecompressWriter::new(Vec::new()), compress.clone(), None)?;
    writer.write_all(content)?;
    let mut copy: Vec<u8> = writer.finish()?.finish()?;
    DecompressReader::new(CompressReader::new(content, compress, None)?).read_to_end(&mut copy)?;
    DecompressReader::with_options(content, decompress.clone());
    DecompressWriter::with_options(copy, decompress).finish()?;
    Ok(())
}

fn walking_a_frame(bytes: &[u8]) -> Outcome {
    if let Frame::Data(header) = Frame::parse(bytes)? {
        let block = BlockHeader::parse(&bytes[header.header_len..], header.max_block_size())?;
        let _: (bool, usize) = (block.last, block.stored_size());
    }
    Ok(())
}

fn bad_input(error: Error) -> bool {
    matches!(
        error,
        Error::UnknownMagic
            | Error::Truncated
            | Error::Corrupt(_)
            | Error::ChecksumMismatch { .. }
            | Error::MissingDictionary { .. }
            | Error::WrongDictionary { .. }
            | Error::BadDictionary(_)
            | Error::WindowTooLarge { .. }
            | Error::OutputTooLarge { .. }
    )
}
