//! Packing from a web address downloads the file once.

use std::io::{self, Cursor};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use weightpack::{Options, Source};
use weightpack_testkit::matrices::{encode, weights};
use weightpack_testkit::samples::safetensors;
use weightpack_testkit::web::Server;

use crate::support::*;

#[test]
fn tied_and_rounded_weights_are_downloaded_once_and_pack_as_they_do_from_a_disk() {
    let shape = [1024, 1024];
    let [tied, plain, mut infinite] = [1, 2, 3].map(|seed| encode(&weights(1024, 1024, 0.5, seed), "BF16"));
    infinite[(2 << 20) - 2..].copy_from_slice(&0x7f80u16.to_le_bytes());
    let source = safetensors(&[
        ("embed", "BF16", &shape, &tied),
        ("up", "BF16", &shape, &plain),
        ("down", "BF16", &shape, &infinite),
        ("lm_head", "BF16", &shape, &tied),
    ]);
    let sent = Arc::new(AtomicUsize::new(0));
    let server = Server::start({
        let source = source.clone();
        let sent = sent.clone();
        move |request| {
            let reply = request.serve(&source);
            sent.fetch_add(reply.size(), Relaxed);
            reply
        }
    });
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("m.wpk");
    for (options, rounded) in [(Options::new(), None), (Options::new().bits(5.0), Some(1 << 20))] {
        let report = weightpack::compress(server.address("/m.safetensors"), &output, &options).unwrap();
        let requests = server.take_requests().len();
        let bytes = sent.swap(0, Relaxed);
        println!("{requests} requests for {bytes} bytes of a file of {}", source.len());
        // Each opening of the file reads its first 128 KiB.
        assert!(
            bytes <= source.len() + (512 << 10) && requests <= 7,
            "{requests} requests for {bytes} bytes"
        );
        assert_eq!(report.loss.map(|loss| loss.weights), rounded);

        let archive = std::fs::read(&output).unwrap();
        assert!(archive == pack_with(&source, &options));
        assert_eq!(open(archive).tensor("lm_head").unwrap().codecs()[0].codec, "duplicate");
        std::fs::remove_file(&output).unwrap();
    }
}

/// Bytes that pass for remote, and count what is read of them.
struct Counted<'a> {
    bytes: &'a [u8],
    read: AtomicUsize,
}

impl Source for Counted<'_> {
    fn size(&self) -> io::Result<u64> {
        self.bytes.size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read.fetch_add(buffer.len(), Relaxed);
        self.bytes.read_at(offset, buffer)
    }

    fn is_remote(&self) -> bool {
        true
    }
}

#[test]
fn a_source_that_is_rounded_in_several_segments_is_read_once() {
    let shape = [300, 300];
    let [first, last, mut infinite] = [1, 2, 3].map(|seed| encode(&weights(300, 300, 0.5, seed), "BF16"));
    infinite[..2].copy_from_slice(&0x7f80u16.to_le_bytes());
    // A segment ends after 256 MiB.
    let source = safetensors(&[
        ("first", "BF16", &shape, &first),
        ("zeros", "U8", &[256 << 20], &vec![0; 256 << 20]),
        ("infinite", "BF16", &shape, &infinite),
        ("last", "BF16", &shape, &last),
        ("twin", "BF16", &shape, &first),
    ]);
    let remote = Counted { bytes: &source, read: AtomicUsize::new(0) };
    let options = Options::new().bits(5.0);
    let mut archive = Cursor::new(Vec::new());
    let report = weightpack::pack("source", &remote, &mut archive, &options).unwrap();
    assert_eq!(report.loss.unwrap().weights, 3 * 300 * 300);
    // The header is read before the rest, and again with it.
    assert!(remote.read.into_inner() < source.len() + 1000);
    assert!(archive.into_inner() == pack_with(&source, &options));
}
