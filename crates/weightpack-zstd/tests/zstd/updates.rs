//! Frames for content that changes: patches against a reference, and frames that rsync can reuse.

use std::io::Read;

use weightpack_zstd::{CompressOptions, CompressReader, DecompressOptions, Dictionary};

use crate::support::{Random, assert_decodes, oracle, sample};

/// Compresses as a stream, and checks that threads change nothing.
fn stream(content: &[u8], options: &CompressOptions, len: Option<u64>) -> Vec<u8> {
    let [alone, shared] = [1, 3].map(|threads| {
        let mut frame = Vec::new();
        let mut reader = CompressReader::new(content, options.clone().threads(threads), len).unwrap();
        reader.read_to_end(&mut frame).unwrap();
        frame
    });
    assert!(alone == shared, "threads changed the frame");
    alone
}

#[test]
fn a_patch_reaches_all_of_its_reference() {
    let reference = Random(1).bytes(3 << 20);
    let dictionary = Dictionary::raw(reference.clone());
    let edited = [&reference[1 << 20..], b"new", &reference[..1 << 20]].concat();
    for level in [1, 3, 4, 9] {
        let options = CompressOptions::new(level).patch_from(reference.clone());
        for content in [&edited[..], &reference[..5000], b"x", b""] {
            for len in [Some(content.len() as u64), None] {
                let frame = stream(content, &options, len);
                assert!(frame.len() < 1000, "{} bytes at level {level}", frame.len());
                assert!(oracle(&frame, &reference).unwrap() == content);
                assert_decodes(&frame, &DecompressOptions::new().dictionary(dictionary.clone()), content);
            }
        }
    }
}

#[test]
fn an_optimal_patch_reaches_past_its_trees() {
    // Runs are quick to enter. They put the noise beyond the 4 MiB that the level reaches by itself.
    let mut content = Random(1).bytes(200_000);
    let reference = [&content[..], &vec![0; 5 << 20]].concat();
    content.iter_mut().step_by(5000).for_each(|byte| *byte ^= 1);
    let frame = stream(&content, &CompressOptions::new(13).patch_from(reference.clone()), None);
    assert!(frame.len() < 300, "{} bytes", frame.len());
    assert!(oracle(&frame, &reference).unwrap() == content);
}

#[test]
fn a_patch_keeps_within_a_window_that_is_shorter_than_its_reference() {
    let reference = sample(1, 600_000);
    let content = [&reference[400_000..], &reference[..]].concat();
    for window_log in [10, 14, 18, 19] {
        let options = CompressOptions::new(3).patch_from(reference.clone()).window_log(window_log);
        let frame = stream(&content, &options, None);
        assert!(oracle(&frame, &reference).unwrap() == content);
    }
}

#[test]
fn an_rsyncable_frame_recovers_from_an_insertion() {
    let mut random = Random(2);
    let old: Vec<u8> = (0..12 << 20).map(|_| random.scaled(7) as u8).collect();
    let new = [&old[..1000], b"inserted", &old[1000..]].concat();
    let shared_end = |options: CompressOptions| {
        let frames = [&old, &new].map(|content| stream(content, &options, None));
        assert!(oracle(&frames[1], &[]).unwrap() == new);
        let same = frames[0].iter().rev().zip(frames[1].iter().rev()).take_while(|(a, b)| a == b).count();
        100 * same / frames[0].len()
    };
    assert_eq!(shared_end(CompressOptions::new(1)), 0);
    let percent = shared_end(CompressOptions::new(1).rsyncable(true));
    assert!(percent > 60, "{percent}% is shared");
}
