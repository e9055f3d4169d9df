//! Valid Zstandard frames.

use std::collections::BTreeMap;
use std::fs;

use sha2::{Digest, Sha256};
use weightpack_cuda::standard::{Dictionary, Format::Zstd, Input, Item, ItemError};
use weightpack_testkit::gpu::{is_real, on_gpu};
use weightpack_testkit::samples::{BF16, KINDS, NOISE, Rng};

use crate::support::*;

#[test]
fn public_frames_decode_singly_and_as_a_batch() {
    let Some(folder) = weightpack_testkit::shared("testdata/zstd") else { return };
    on_gpu(|| {
        let manifest = fs::read_to_string(folder.join("MANIFEST.tsv")).unwrap();
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for line in manifest.lines() {
            let [path, "frame", dictionary, _, len, hash, ..] = line.split('\t').collect::<Vec<_>>()[..]
            else {
                continue;
            };
            groups.entry(dictionary).or_default().push((
                path,
                fs::read(folder.join(path)).unwrap(),
                len.parse().unwrap(),
                hash,
            ));
        }
        assert!(groups.len() == 3 && groups["-"].len() > 80, "frames are missing from the manifest");
        for (dictionary, frames) in groups {
            let codec = match dictionary {
                "-" => codec(),
                path => codec()
                    .dictionary(&Dictionary::new(&fs::read(folder.join(path)).unwrap()).unwrap())
                    .unwrap(),
            };
            let cases: Vec<_> = frames.iter().map(|(_, frame, len, _)| (&frame[..], *len)).collect();
            for (decoded, (path, frame, len, hash)) in
                decode_all(&codec, Zstd, &cases).into_iter().zip(&frames)
            {
                let content = decoded.unwrap_or_else(|error| panic!("{path}: {error}"));
                assert_eq!(format!("{:x}", Sha256::digest(&content)), *hash, "{path}");
                if *len < scaled(100_000, usize::MAX) {
                    assert!(decode(&codec, Zstd, frame, *len) == Ok(content), "{path} alone");
                }
            }
        }
    });
}

#[test]
fn every_level_of_libzstd_decodes() {
    on_gpu(|| {
        let pair = |level: i32| {
            let content = mixture(level as u64, scaled(150_000, 600_000));
            (zstd_frame(&content, level, level % 2 == 0), content)
        };
        assert_decodes(&codec(), Zstd, &(-7..=22).map(pair).collect::<Vec<_>>());
    });
}

#[test]
fn every_kind_and_length_of_literals_decodes() {
    on_gpu(|| {
        let mut contents: Vec<_> = KINDS.iter().map(|kind| kind.values(70_000 / kind.1, 1)).collect();
        // Codes of one length, and of nearly one, fall into step slowly or never.
        for values in [2, 8, 64, 65, 127, 129] {
            contents.push(NOISE.values(40_000, 2).iter().map(|byte| byte % values).collect());
        }
        contents.extend((0..40).chain([255, 256, 1023, 1024, 1025]).map(|len| prose(3, len)));
        let pairs: Vec<_> =
            contents.into_iter().map(|content| (zstd_frame(&content, 1, true), content)).collect();
        assert_decodes(&codec(), Zstd, &pairs);
    });
}

#[test]
fn lengths_around_sixteen_bits_decode() {
    on_gpu(|| {
        let mut pairs = Vec::new();
        for len in [65_535, 65_536, 65_538, 65_539, 65_540, 100_000] {
            let noise = NOISE.values(len, 1);
            for content in [
                [&noise[..], &noise[..99]].concat(),
                [&noise[..100], &vec![7; len + 1], &noise[..99]].concat(),
            ] {
                pairs.push((zstd_frame(&content, 16, false), content));
            }
        }
        assert_decodes(&codec(), Zstd, &pairs);
    });
}

#[test]
fn a_long_frame_decodes_alone_and_beside_short_ones() {
    on_gpu(|| {
        let (len, codec) = (scaled(1 << 20, 24 << 20), codec());
        let short = (zstd_frame(&prose(2, 3000), 3, false), prose(2, 3000));
        for content in [prose(1, len), mixture(1, len), BF16.values(len / 2, 1), b"abc".repeat(len / 3)] {
            let long = (zstd_frame(&content, 5, true), content);
            assert_decodes(&codec, Zstd, &[short.clone(), long.clone(), short.clone(), long]);
        }
    });
}

#[test]
fn joined_and_skippable_frames_decode() {
    on_gpu(|| {
        let (mut rng, mut joined, mut all) = (Rng(1), skippable(3), Vec::new());
        for index in 0..100 {
            let content = prose(index, spread(&mut rng, 14));
            joined.extend(zstd_small_blocks(&content, 7, 2000, index % 2 == 0));
            joined.extend(if index % 3 == 0 { skippable(spread(&mut rng, 8)) } else { Vec::new() });
            all.extend(content);
        }
        let (codec, pair) = (codec(), (joined, all));
        assert_decodes(
            &codec,
            Zstd,
            &[pair.clone(), (skippable(0), vec![]), (zstd_frame(&[], 3, true), vec![])],
        );
        assert_decodes(&codec.scratch_limit(4 << 20), Zstd, &[pair]);
    });
}

#[test]
fn dictionaries_are_used_and_asked_for() {
    on_gpu(|| {
        let text = prose(1, 300_000);
        let trained = zstd::dict::from_samples(&text.chunks(500).collect::<Vec<_>>(), 8000).unwrap();
        for dictionary in [&trained[..], &text[..5000]] {
            // The first content runs on from the dictionary's end, so a match crosses from there into the frame.
            let contents =
                [dictionary[dictionary.len() - 300..].repeat(3), text[9000..9400].to_vec(), text.repeat(2)];
            let mut compressor = zstd::bulk::Compressor::with_dictionary(5, dictionary).unwrap();
            let pairs = contents.map(|content| (compressor.compress(&content).unwrap(), content));
            assert_decodes(&codec().dictionary(&Dictionary::new(dictionary).unwrap()).unwrap(), Zstd, &pairs);

            let expected = match zstd::zstd_safe::get_dict_id_from_dict(dictionary) {
                Some(id) => ItemError::MissingDictionary { needed: id.get() },
                None => ItemError::Corrupt(Zstd, "a match starts before the content, or needs a dictionary"),
            };
            assert_eq!(decode(&codec(), Zstd, &pairs[0].0, 900), Err(expected));
        }
        assert!(Dictionary::new(&trained[..40]).is_err());
    });
}

#[test]
fn zeros_with_no_declared_size_are_measured_and_decoded() {
    on_gpu(|| {
        let (len, codec) = (scaled(16 << 20, 1 << 30), codec());
        let frame = zstd::encode_all(std::io::Read::take(std::io::repeat(0), len as u64), 1).unwrap();
        let (stream, out) = (codec.gpu().new_stream().unwrap(), codec.gpu().allocate(len).unwrap());
        assert_eq!(codec.decompressed_lens(Zstd, &[Input::Host(&frame)], &stream).unwrap(), [Ok(len)]);
        stream.fill(out.slice(..), 1).unwrap();
        let mut items = [Item::new(&frame[..], out.slice(..)), Item::new(&frame[..], out.slice(..0))];
        let results = codec.decompress(Zstd, &mut items, &stream).unwrap();
        assert_eq!(results, [Ok(len), Err(ItemError::OutputTooLarge { limit: 0 })]);
        assert!(out.to_vec().unwrap().chunks(1 << 16).all(|chunk| chunk == [0; 1 << 16]));
    });
}

#[test]
fn a_frame_of_over_four_gib_round_trips() {
    if !is_real() {
        return weightpack_testkit::skip_for_hardware("it needs a real GPU");
    }
    // The period is no power of two, so a position that wraps shows.
    let period = [NOISE.values(900_001, 1), prose(1, 100_000)].concat();
    let (codec, len) = (codec(), 4700 * period.len());
    let (gpu, stream) = (codec.gpu(), codec.gpu().new_stream().unwrap());
    let [content, frame, decoded] = [len; 3].map(|len| gpu.allocate(len).unwrap());
    let source = gpu.upload(&period).unwrap();
    for start in (0..len).step_by(period.len()) {
        stream.copy(source.slice(..), content.slice(start..start + period.len())).unwrap();
    }
    let stored =
        codec.compress(&mut [Item::new(content.slice(..), frame.slice(..))], &stream).unwrap()[0].unwrap();
    assert!(stored > 1 << 32);
    let mut items = [Item::new(frame.slice(..stored), decoded.slice(..))];
    assert_eq!(codec.decompress(Zstd, &mut items, &stream).unwrap(), [Ok(len)]);
    for copy in (0..4700).step_by(100).chain(4290..4300).chain([4699]) {
        assert!(
            decoded.slice(copy * period.len()..).slice(..period.len()).to_vec().unwrap() == period,
            "copy {copy}"
        );
    }
}
