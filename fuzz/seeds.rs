//! Writes the seeds that Rust can make into `corpus/`. `seeds.py` adds other programs' containers.

use std::io::{Cursor, Write};
use std::{error, fs};

use lz4_flex::frame::{BlockMode, FrameEncoder, FrameInfo};
use weightpack::{Checkpoint, Codec, Options};
use weightpack_cuda::blob;
use weightpack_dct::hct::{self, WriteOptions};
use weightpack_fuzz::{lz4, payload};
use weightpack_rans::filter::{FilterEncoder, Grid, Number, Records};
use weightpack_rans::sparse::{Layout, SparseEncoder};
use weightpack_rans::{Encoder, Isa};
use weightpack_testkit::matrices::{encode, weights};
use weightpack_testkit::samples::{BF16, KINDS, NOISE, safetensors, stepped};

type Result<T = ()> = std::result::Result<T, Box<dyn error::Error>>;

/// A seed is named by its hash, so writing it again changes nothing.
fn save(targets: &[&str], bytes: &[u8]) -> Result {
    for target in targets {
        let folder = format!("{}/corpus/{target}", env!("CARGO_MANIFEST_DIR"));
        fs::create_dir_all(&folder)?;
        fs::write(format!("{folder}/seed-{:08x}", twox_hash::XxHash32::oneshot(0, bytes)), bytes)?;
    }
    Ok(())
}

fn words(values: &[usize]) -> Vec<u8> {
    values.iter().flat_map(|&value| (value as u32).to_le_bytes()).collect()
}

fn payloads() -> Result {
    let (mut plain, mut filters) = (Encoder::new(Isa::best()), FilterEncoder::new(Isa::best()));
    let save = |len: usize, flags: u8, payload: Option<&[u8]>| {
        payload.map_or(Ok(()), |payload| {
            save(&["payload", "gpu_payload"], &[&(len as u16).to_le_bytes()[..], &[flags], payload].concat())
        })
    };
    for kind in &KINDS {
        save(2100 * kind.1, 0, plain.encode(&kind.values(2100, 1), kind.1))?;
    }
    // Several blocks, in few bytes.
    let sparse =
        Vec::from_iter((0..20_000u32).flat_map(|i| (0x3c00 + 128 * u16::from(i * i % 37 < 5)).to_le_bytes()));
    save(sparse.len(), 0, plain.encode(&sparse, 2))?;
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
            save(data.len(), 3, Some(filters.difference(&data, payload::base(data.len()), grid)))?;
        }
    }
    Ok(())
}

fn changes() -> Result {
    for layout in Layout::ALL {
        for (len, rarity) in [(400, 1), (4000, 10), (40_000, 300)] {
            let old = payload::base(len);
            let mut seed = (len as u16).to_le_bytes().to_vec();
            SparseEncoder::new(Isa::best()).encode(
                layout,
                old,
                &stepped(old, layout.width(), rarity, 1),
                &mut seed,
            );
            save(&["sparse"], &seed)?;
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
        save(&["archive"], archive.get_ref())?;
    }
    save(&["archive"], include_bytes!("../crates/weightpack/tests/format-1/headers.npz.wpk"))?;
    let tiny = safetensors(&[("a", "I16", &[2, 30], &[7; 120]), ("b", "U8", &[], &[1])]);
    let frames = lz4_frames(&tiny)?.into_iter().chain(blobs()?);
    for file in frames.chain([small, weightpack_zstd::compress(&tiny, 3), tiny]) {
        save(&["file"], &file)?;
    }
    Ok(())
}

/// The content in frames of each form, most of them of several blocks.
fn lz4_frames(content: &[u8]) -> Result<Vec<Vec<u8>>> {
    let (block, skippable) = (lz4_flex::block::compress(content), words(&[0x184d_2a53, 4, 0]));
    let mut files = vec![[&lz4::LEGACY_MAGIC[..], &words(&[block.len()]), &block, &skippable].concat()];
    let (linked, sized) = (FrameInfo::new().block_mode(BlockMode::Linked), Some(content.len() as u64));
    let checked = FrameInfo::new().block_checksums(true).content_checksum(true).content_size(sized);
    for info in [linked.clone(), linked.content_checksum(true), checked] {
        let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
        content
            .chunks(content.len() / 6)
            .try_for_each(|part| encoder.write_all(part).and(encoder.flush()))?;
        files.push(encoder.finish()?);
    }
    Ok(files)
}

fn blobs() -> Result<[Vec<u8>; 2]> {
    let short = blob::encode(&encode(&weights(6, 40, 0.0, 1), "I8"), 6, 40, 3)?;
    let long = [b"DTSZ", &words(&[1])[..], &short[4..20], &[0; 24], &short[21..]].concat();
    Ok([short, long])
}

fn frames() -> Result {
    let text = include_bytes!("seeds.py");
    let for_gpu = |kind: u8, data: &[u8]| save(&["gpu_frames"], &[&[kind, data.len() as u8], data].concat());
    let few = Vec::from_iter(NOISE.values(900, 1).iter().map(|byte| byte.leading_zeros() as u8));
    let echoes = [&NOISE.values(40, 2)[..], &[0; 1000]].concat().repeat(9);
    for content in [&text[..], &BF16.values(600, 1), &[0; 300], &few, &echoes] {
        for level in [-1, 3, 9, 19] {
            // Small blocks pass on their tables and offsets.
            let mut encoder = zstd::Encoder::new(Vec::new(), level)?;
            encoder.include_checksum(level > 3)?;
            content
                .chunks(content.len() / 6)
                .try_for_each(|part| encoder.write_all(part).and(encoder.flush()))?;
            for frame in [zstd::bulk::compress(content, level)?, encoder.finish()?] {
                save(&["zstd_frames"], &frame).and(for_gpu(0, &frame))?;
            }
        }
        for_gpu(1, &lz4_flex::block::compress(content))?;
        lz4_frames(content)?.iter().try_for_each(|frames| for_gpu(2, frames))?;
    }
    // Random changes seldom hit one bit of a header, though each changes how all that follows is read.
    let lz4 = lz4_frames(&text[..600])?.into_iter().map(|frames| (2, frames));
    for (kind, frames) in lz4.chain([(0, zstd::bulk::compress(&text[..600], 3)?)]) {
        for bit in 32..64 {
            let mut flipped = frames.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            save(&["gpu_frames"], &[&[kind, 0], &flipped[..]].concat())?;
        }
    }
    let trained = zstd::dict::from_samples(&Vec::from_iter(text.windows(150).step_by(9)), 500)?;
    for dictionary in [&trained[..], &text[..300]] {
        let frame = zstd::bulk::Compressor::with_dictionary(5, dictionary)?.compress(&text[200..900])?;
        for_gpu(8, &[&(dictionary.len() as u16).to_le_bytes(), dictionary, &frame].concat())?;
    }
    blobs()?.iter().try_for_each(|blob| for_gpu(3, blob))
}

/// A matrix of 3 by 4 in each layout that is read and not written. The targets mend the checksums.
fn older_hct() -> Vec<Vec<u8>> {
    let (values, bitmap) = (encode(&weights(3, 4, 1.0, 1), "F32"), [0b0100_1011, 0b1010]);
    let checksum = |number| NOISE.values(8, number as u64);
    let envelope = |payloads: [Vec<u8>; 2]| {
        let fragment =
            |n: usize| [words(&[n]), checksum(n), words(&[payloads[n].len()]), payloads[n].clone()].concat();
        [vec![2, 0], fragment(0), fragment(1)].concat()
    };
    let later = [&words(&[1 | 2 << 16, 4]), &values[8..24]].concat();
    let v1 = [&words(&[6, 2, 4, 4, 3]), &values[..8], &words(&[11, 9, 6, 3, 1, 0])].concat();
    let v2 = [b"2TCH", &words(&[4, 3, 6, 2, 4])[..], &bitmap, &values[..8]].concat();
    let v3b = [&words(&[6])[..], &bitmap, &[0x31; 12]].concat();
    let mut files = Vec::from([[v1, later.clone()], [v2, later], [v3b.clone(), v3b]].map(envelope));

    for (dtype, len) in [(0, 48), (2, 24), (3, 12), (4, 8)] {
        let content = &values[..len];
        for (codec, block) in
            [lz4_flex::block::compress(content), weightpack_zstd::compress(content, 1)].iter().enumerate()
        {
            let sizes = words(&[2, codec | dtype << 8 | 7 << 16, len, 0, block.len(), 0, len, 1]);
            let header = [b"HCTN", &sizes[..], &[2], &words(&[3, 0, 4, 0]), &[0; 3], &checksum(2)].concat();
            let quantisation = vec![1, 0, 0, 0x38, 1, 32, 0, 0];
            files.push([header, quantisation, words(&[0, block.len()]), checksum(3), block.clone()].concat());
        }
    }
    let lane = |start: usize| [b"SV03", &words(&[12, 2, start, 6])[..], &values[24 * start..][..24]].concat();
    let (bare, wrapped) = (lane(0), weightpack_zstd::compress(&lane(1), 1));
    let header =
        [b"HTNS", &words(&[1, 3 << 16, 2])[..], &[0; 17], &[2], &words(&[3, 0, 4, 0]), &[0; 38]].concat();
    let index =
        [words(&[0, 0, 44, 44]), checksum(4), words(&[1 | 1 << 16, 44, wrapped.len(), 44]), checksum(5)];
    files.push([header, checksum(6), index.concat(), bare, wrapped].concat());
    files
}

fn hct_files() -> Result {
    let save = |start: [u8; 3], file: &[u8]| save(&["hct", "gpu_hct"], &[&start, file].concat());
    for (rows, cols) in [(1, 9), (8, 8), (13, 20), (2, 67), (1, 254), (36, 3), (40, 48)] {
        let options = WriteOptions::new(if rows < 40 { 0.7 } else { 0.05 }).fragments(2).zstd(false);
        let stream = hct::encode(&weights(rows, cols, 1.0, 1), &[rows, cols], &options)?.bytes;
        save([0, 0, (cols as u8) << 4], &stream).and(save([0; 3], &weightpack_zstd::compress(&stream, 1)))?;
        save([0; 3], &safetensors(&[("w", hct::V3_DTYPE, &[rows as u64, cols as u64], &stream)]))?;
    }
    for file in older_hct() {
        let case = weightpack_fuzz::hct::Case::new(&[&[3, 4, 0], &file[..]].concat(), 12)
            .expect("it is long enough");
        hct::parse(&case.file, &case.options)?;
        save([3, 4, 0], &file)?;
    }
    Ok(())
}

fn replies() -> Result {
    let part =
        |range: &str, bytes: &str| format!("--B\r\nContent-Range: bytes {range}/99\r\n\r\n{bytes}\r\n");
    save(&["remote"], format!("{}{}--B--\r\n", part("0-4", "first"), part("95-98", "last")).as_bytes())?;
    let small = r#"{"relative":"in/a","is_list":true,"len":3,"start_len":3,"parts":null}"#;
    let large = r#"{"relative":"b","is_list":false,"len":50,"start_len":2,"parts":{"id":"7","parts":["e"]}}"#;
    let line =
        format!(r#"{{"folders":["","in"],"files":[{small},{large}],"stale":["./c"],"earlier":{{"c":"1"}}}}"#);
    save(&["remote"], format!("{line}\naaabb").as_bytes())
}

fn main() -> Result {
    payloads().and(changes()).and(files()).and(frames()).and(hct_files()).and(replies())
}
