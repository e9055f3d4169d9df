//! The public frames in `../shared`.

use std::fs;

use sha2::{Digest, Sha256};
use weightpack_zstd::{CompressOptions, DecompressOptions, Decompressor, Dictionary, decompress};

use crate::support::{assert_decodes, assert_round_trip, shared};

#[test]
fn every_frame_decodes_to_its_hash() {
    let Some(folder) = shared() else { return };
    let manifest = fs::read_to_string(folder.join("MANIFEST.tsv")).unwrap();
    let mut frames = 0;
    for line in manifest.lines() {
        let fields: Vec<_> = line.split('\t').collect();
        let [path, "frame", dictionary, _, size, hash, ..] = fields[..] else { continue };
        let mut options = DecompressOptions::new().max_window(1 << 28);
        if dictionary != "-" {
            options =
                options.dictionary(Dictionary::new(&fs::read(folder.join(dictionary)).unwrap()).unwrap());
        }
        let frame = fs::read(folder.join(path)).unwrap();
        let content = Decompressor::with_options(options.clone()).decompress(&frame, size.parse().unwrap());
        let content = content.unwrap_or_else(|error| panic!("{path}: {error}"));
        assert_eq!(format!("{:x}", Sha256::digest(&content)), hash, "{path}");
        assert_decodes(&frame, &options, &content);
        frames += 1;
    }
    assert!(frames > 290, "only {frames} frames are listed");
}

#[test]
fn generated_content_round_trips() {
    let Some(folder) = shared() else { return };
    let mut paths: Vec<_> =
        fs::read_dir(folder.join("decodecorpus")).unwrap().map(|e| e.unwrap().path()).collect();
    paths.sort();
    assert!(paths.len() > 70);
    for (path, first_level) in paths.iter().zip((-7..=-4).cycle()) {
        let content = decompress(&fs::read(path).unwrap(), usize::MAX).unwrap();
        for level in (first_level..=12).step_by(4) {
            assert_round_trip(&CompressOptions::new(level), &content);
        }
    }
}
