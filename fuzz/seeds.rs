//! Writes the seeds that Rust can make into `corpus/`. `seeds.py` adds other programs' containers.

use std::io::{Cursor, Write};
use std::{error, fs};

use weightpack::cuda::blob;
use weightpack::{Checkpoint, Codec, Options};
use weightpack_dct::hct::{self, WriteOptions};
use weightpack_rans::filter::{FilterEncoder, Grid, Number, Records};
use weightpack_rans::{Encoder, Isa};
use weightpack_testkit::matrices::{encode, weights};
use weightpack_testkit::samples::{BF16, KINDS, safetensors};

type Result = std::result::Result<(), Box<dyn error::Error>>;

fn save(target: &str, bytes: &[u8]) -> Result {
    let folder = format!("{}/corpus/{target}", env!("CARGO_MANIFEST_DIR"));
    fs::create_dir_all(&folder)?;
    Ok(fs::write(format!("{folder}/seed-{}", fs::read_dir(&folder)?.count()), bytes)?)
}

fn payloads() -> Result {
    let (mut plain, mut filters) = (Encoder::new(Isa::best()), FilterEncoder::new(Isa::best()));
    let save = |len: usize, codec: u8, payload: Option<&[u8]>| {
        payload.map_or(Ok(()), |payload| {
            save("payload", &[&(len as u16).to_le_bytes()[..], &[codec], payload].concat())
        })
    };
    for kind in &KINDS {
        save(2100 * kind.1, 0, plain.encode(&kind.values(2100, 1), kind.1))?;
    }
    for (dtype, number) in [
        ("BF16", Number::BF16),
        ("F16", Number::F16),
        ("F32", Number::F32),
        ("F8_E4M3", Number::E4M3),
        ("I8", Number::integer(1)),
    ] {
        for rows in [2, 17] {
            let (data, grid) =
                (encode(&weights(rows, 64, 1.0, 1), dtype), Grid::new(number, 64, 5..5 + 64 * rows as u64));
            save(data.len(), 1, Some(filters.offsets(&data, grid)))?;
            save(data.len(), 1, filters.lossy(&data, grid, data.len() / 2))?;
            save(data.len(), 1, filters.records(&data, &Records { len: 16, scales: 2..4 }))?;
            save(
                data.len(),
                2,
                Some(filters.difference(&data, &BF16.values(data.len(), 1)[..data.len()], grid)),
            )?;
        }
    }
    Ok(())
}

fn files() -> Result {
    let small =
        safetensors(&[("w", "BF16", &[10, 103], &BF16.values(1030, 1)), ("zeros", "F32", &[99], &[0; 396])]);
    let large =
        safetensors(&[("w", "BF16", &[256, 256], &encode(&weights(1, 256, 0.0, 1).repeat(256), "BF16"))]);
    let over_itself = Options::new().base(Checkpoint::from_source("base", large.clone())?);
    let codecs = [Codec::Auto, Codec::Zstd, Codec::Lz4].map(|codec| (&small, Options::new().codec(codec)));
    for (source, options) in
        codecs.into_iter().chain([(&large, over_itself), (&large, Options::new().best(true))])
    {
        let mut archive = Cursor::new(Vec::new());
        weightpack::pack("seed", source, &mut archive, &options)?;
        save("archive", archive.get_ref())?;
    }
    let tiny = safetensors(&[("a", "I16", &[2, 30], &[7; 120]), ("b", "U8", &[], &[1])]);
    let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
    lz4.write_all(&tiny)?;
    for file in
        [small, weightpack_zstd::compress(&tiny, 3), lz4.finish()?, blob::encode(&[3; 60], 6, 10, 3)?, tiny]
    {
        save("file", &file)?;
    }
    Ok(())
}

fn main() -> Result {
    payloads()?;
    files()?;
    for level in [-1, 3, 9, 19] {
        for content in [&include_bytes!("seeds.rs")[..], &BF16.values(600, 1), &[0; 300]] {
            save("zstd_frames", &zstd::bulk::compress(content, level)?)?;
        }
    }
    for (rows, columns) in [(1, 9), (8, 8), (13, 20)] {
        let stream = hct::encode(
            &weights(rows, columns, 1.0, 1),
            &[rows, columns],
            &WriteOptions::new(0.7).fragments(2),
        )?
        .bytes;
        save("hct", &weightpack_zstd::compress(&stream, 1))?;
        save("hct", &stream)?;
    }
    Ok(())
}
