//! The bytes of archives, against the document's reference decoder.

use std::collections::BTreeSet;

use weightpack::{Checkpoint, ErrorKind, GpuLoader, Isa, Options};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::reference::{self, reseal};

use crate::support::*;

fn decode(archive: &[u8]) -> Option<Vec<u8>> {
    reference::archive(archive, standard_chunk)
}

fn field(archive: &[u8], at: usize) -> usize {
    u64::from_le_bytes(*archive[at..].first_chunk().unwrap()) as usize
}

#[test]
fn the_reference_decoder_reads_every_codec() {
    let (source, mut codecs) = (model(), BTreeSet::new());
    for codec in CODECS {
        let archive = pack_with(&source, &Options::new().codec(codec));
        assert!(decode(&archive).as_ref() == Some(&source), "{codec:?}");
        codecs
            .extend(open(archive).tensors().iter().flat_map(|tensor| tensor.codecs()).map(|used| used.codec));
    }
    assert_eq!(Vec::from_iter(codecs), ["duplicate", "lz4", "rans", "stored", "zstd"]);
    assert_eq!(decode(&pack(b"")), Some(Vec::new()));
}

#[test]
fn the_bytes_do_not_depend_on_the_processor_or_the_threads() {
    let source = model();
    let expected = pack_with(&source, &Options::new().threads(1));
    for (isa, threads) in Isa::available().zip([2, 7, 3]) {
        assert!(pack_with(&source, &Options::new().isa(isa).threads(threads)) == expected, "{isa}");
    }
}

#[test]
fn what_a_later_version_adds_is_too_new_or_passed_over() {
    let (source, kind) = (one_tensor(5000, 1), |bytes| {
        Checkpoint::from_source("x", reseal(bytes)).map_err(|error| error.kind())
    });
    let archive = pack(&source);
    let edit = |at: usize, byte: u8| [&archive[..at], &[byte], &archive[at + 1..]].concat();
    let with_section = |tag: &[u8]| [&archive, tag, &3u64.to_le_bytes(), b"abc"].concat();
    for later in [edit(4, 2), edit(field(&archive, 16) + 12, 9), with_section(b"ZZZZ")] {
        assert_eq!(kind(later).err(), Some(ErrorKind::TooNew));
    }
    assert!(load_all(None, &kind(with_section(b"note")).unwrap()).unwrap() == oracle(&source));
}

#[test]
fn an_index_with_good_checksums_is_still_checked() {
    let archive = pack(&one_tensor(3000, 1));
    let folder = tempfile::tempdir().unwrap();
    for bit in (8 * 24..8 * 48).chain(8 * (field(&archive, 16) + 12)..8 * archive.len()) {
        let mut edited = archive.clone();
        edited[bit / 8] ^= 1 << (bit % 8);
        let edited = reseal(edited);
        std::fs::write(folder.path().join("x"), &edited).unwrap();
        assert_eq!(
            weightpack::verify(folder.path().join("x"), &Options::new()).is_ok(),
            edited == archive,
            "bit {bit}"
        );
    }
}

#[test]
fn a_bad_stream_behind_good_checksums_is_refused_by_both_decoders() {
    on_gpu(|| {
        let (source, gpu) = (one_tensor(1_500_000, 1), GpuLoader::new(0).unwrap());
        let mut archive = pack(&source);
        archive[1000] ^= 0x80;
        let damaged = open(reseal(archive));
        for gpu in [None, Some(&gpu)] {
            assert_says(load_all(gpu, &damaged), &["model.wpk", "tensor \"w\"", "stream does not match"]);
        }
        assert!(load_all(Some(&gpu), &open(pack(&source))).unwrap() == oracle(&source));
    });
}
