//! Web addresses, served on a local port by servers that misbehave in the usual ways.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use weightpack::{Checkpoint, GpuLoader, Options};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::web::{Reply, Server};

use crate::support::*;

fn load_from(address: &str) -> weightpack::Result<Tensors> {
    load_all(None, &Checkpoint::open(address)?)
}

#[test]
fn files_and_folders_load_by_few_large_ranges() {
    on_gpu(|| {
        let source = one_tensor(5_000_000, 1);
        let (plain, packed) = (source.clone(), pack(&source));
        let server = Server::start(move |request| match &*request.path {
            "/a%20b/model.safetensors.index.json" => {
                request.serve(br#"{"weight_map": {"w": "x.safetensors"}}"#)
            }
            "/a%20b/x.safetensors.wpk" => request.serve(&packed),
            "/plain" => request.serve(&plain),
            _ => Reply::status(404),
        });
        for (gpu, path) in
            [(false, "/a b/"), (true, "/a b/x.safetensors.wpk"), (false, "/plain"), (true, "/plain")]
        {
            let checkpoint = Checkpoint::open(server.address(path)).unwrap();
            server.take_requests();
            assert!(
                load_all(gpu.then(|| GpuLoader::new(0).unwrap()).as_ref(), &checkpoint).unwrap()
                    == oracle(&source)
            );
            assert!((2..=3).contains(&server.take_requests().len()));
        }
        let folder = tempfile::tempdir().unwrap();
        weightpack::decompress(
            server.address("/a b/x.safetensors.wpk"),
            folder.path().join("x"),
            &Options::new(),
        )
        .unwrap();
        assert!(std::fs::read(folder.path().join("x")).unwrap() == source);
    });
}

#[test]
fn dropped_connections_and_passing_errors_are_retried() {
    let source = one_tensor(3_000_000, 1);
    for has_tag in [true, false] {
        let (served, count) = (source.clone(), AtomicUsize::new(0));
        let server = Server::start(move |request| {
            let reply =
                if has_tag { request.serve(&served).header("ETag", "\"1\"") } else { request.serve(&served) };
            match count.fetch_add(1, Relaxed) {
                1 | 5 => Reply::status(503),
                0 | 3 | 4 => reply.cut_short(),
                _ => reply,
            }
        });
        assert!(load_from(&server.address("/m")).unwrap() == oracle(&source));
        assert!(server.take_requests().len() >= 8);
    }
}

#[test]
fn a_server_that_cannot_be_trusted_is_reported() {
    let (old, new, count) = (one_tensor(500_000, 1), one_tensor(500_000, 2), AtomicUsize::new(0));
    let server = Server::start(move |request| match &*request.path {
        "/whole" => Reply::status(200).body(&old),
        "/changing" if count.fetch_add(1, Relaxed) == 0 => request.serve(&old).header("ETag", "\"old\""),
        "/changing" => request.serve(&new).header("ETag", "\"new\""),
        "/shifted" => {
            Reply::status(206).header("Content-Range", &format!("bytes 1-10/{}", old.len())).body(&old[1..11])
        }
        // Reading this to its end would find a broken connection, and try again.
        "/overrun" => request.serve(&old).body(&old).cut_short(),
        "/underrun" => request.serve(&old).body(&old[..1000]),
        "/empty" => request.serve(b""),
        _ => Reply::status(404),
    });
    for (path, cause) in [
        ("/whole", "ignores range requests"),
        ("/changing", "changed while being read"),
        ("/shifted", "1..11"),
        ("/overrun", "more than the range of 131072 bytes"),
        ("/underrun", "1000 bytes of a range of 131072"),
        ("/empty", "it is empty"),
        ("/absent", "no such file"),
    ] {
        assert_says(load_from(&server.address(path)), &[path, cause]);
    }
}

#[test]
fn secrets_in_an_address_stay_out_of_errors() {
    let server = Server::start(|request| {
        Reply::status(403).body(format!("denied: {}", request.query.replace('=', " ")).as_bytes())
    });
    let address = server.address("/m?signature=0123456789abcdef").replace("://", "://someone:hunter22@");
    let error = load_from(&address).unwrap_err();
    assert_eq!(server.take_requests()[0].query, "signature=0123456789abcdef");
    let text = format!("{error} {error:?}");
    assert!(text.contains("403") && !text.contains("0123456789") && !text.contains("hunter22"), "{text}");
}
