//! Web addresses, served on a local port by servers that misbehave in the usual ways.

use std::collections::HashSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use weightpack::{Checkpoint, ErrorKind, GpuLoader, Options, Progress};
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
            "/a%20b/x.safetensors.wpk" => request.serve(&packed).header("ETag", "\"1\""),
            "/plain" => request.serve(&plain).header("ETag", "\"2\""),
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
        assert!(server.take_requests().len() >= 7);
    }
}

#[test]
fn a_server_that_cannot_be_trusted_is_reported() {
    let (old, new, count) = (one_tensor(500_000, 1), one_tensor(500_000, 2), AtomicUsize::new(0));
    let server = Server::start(move |request| match &*request.path {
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

/// Serves `old` until `switch` requests have been answered, and then `new`, with the same headers.
fn replaced_after(switch: usize, old: &[u8], new: &[u8], headers: &'static [(&str, &str)]) -> Server {
    let (old, new, count) = (old.to_vec(), new.to_vec(), AtomicUsize::new(0));
    Server::start(move |request| {
        let number = count.fetch_add(1, Relaxed);
        let mut reply = request.serve(if number < switch { &old } else { &new });
        for (name, value) in headers {
            reply = reply.header(name, value);
        }
        if number == 1 { reply.cut_short() } else { reply }
    })
}

const LONG_AGO: &str = "Tue, 01 Dec 2020 00:00:00 GMT";
const LATER: &str = "Wed, 02 Dec 2020 00:00:00 GMT";

#[test]
fn a_file_that_changes_with_no_sign_of_it_is_old_or_new_or_an_error() {
    let old = one_tensor(5_000_000, 1);
    let len = old.len();
    // The new version differs everywhere, only near its end, or both there and within what is sent first.
    let changed_at = |places: &[usize]| {
        let mut new = old.clone();
        places.iter().for_each(|&place| new[place] ^= 1);
        new
    };
    let versions = [one_tensor(5_000_000, 2), changed_at(&[len - 1]), changed_at(&[len / 4, len - 1])];
    let unrevealing: [&[_]; 3] = [
        &[],
        &[("ETag", "W/\"1\""), ("Last-Modified", LONG_AGO), ("Date", LATER)],
        &[("Last-Modified", LATER), ("Date", LATER)],
    ];
    for (new, headers) in versions.iter().zip(unrevealing).chain(versions.iter().rev().zip(unrevealing)) {
        for switch in 1..=3 {
            let server = replaced_after(switch, &old, new, headers);
            match load_from(&server.address("/m")) {
                Ok(loaded) if switch == 3 => assert!(loaded == oracle(&old)),
                Ok(loaded) => assert!(loaded == oracle(new)),
                refused => {
                    assert!(switch < 3);
                    assert_says(refused, &["changed while being read"]);
                }
            }
        }
    }
}

#[test]
fn shards_that_change_past_their_first_bytes_give_no_mixture() {
    let shard = |name: &str, version: u8| {
        let mut values = vec![0; 200_000];
        values[199_999] = version;
        weightpack_testkit::samples::safetensors(&[(name, "U8", &[200_000][..], &values[..])])
    };
    // The dates of the two versions, on a server whose entity tags are weak.
    for dates in [None, Some([LATER, LATER]), Some(["Mon, 30 Nov 2020 00:00:00 GMT", LONG_AGO])] {
        for switch in 0.. {
            let count = AtomicUsize::new(0);
            let server = Server::start(move |request| {
                let version = u8::from(count.fetch_add(1, Relaxed) >= switch);
                let reply = match &request.path[..] {
                    "/model.safetensors.index.json" => {
                        return request
                            .serve(br#"{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}"#);
                    }
                    "/a.safetensors" => request.serve(&shard("a", version)),
                    "/b.safetensors" => request.serve(&shard("b", version)),
                    _ => return Reply::status(404),
                };
                let reply = reply.header("ETag", "W/\"1\"").header("Date", LATER);
                match dates {
                    Some(dates) => reply.header("Last-Modified", dates[usize::from(version)]),
                    None => reply,
                }
            });
            let loaded = load_from(&server.address("/"));
            let has_changed = switch > 0 && server.take_requests().len() > switch;
            match loaded {
                Ok(loaded) => assert!(loaded["a"].2 == loaded["b"].2, "{dates:?} {switch}"),
                refused => {
                    assert!(has_changed);
                    assert_says(refused, &["changed while"]);
                }
            }
            if switch > 0 && !has_changed {
                break;
            }
        }
    }
}

#[test]
fn an_old_date_allows_ranges_and_must_not_change() {
    let (source, count) = (one_tensor(5_000_000, 1), AtomicUsize::new(0));
    let server = Server::start(move |request| {
        let modified = if count.fetch_add(1, Relaxed) < 2 { LONG_AGO } else { LATER };
        request.serve(&source).header("Last-Modified", modified).header("Date", LATER)
    });
    assert_says(load_from(&server.address("/m")), &["changed while being read"]);
    assert!(
        server.take_requests()[1..].iter().any(|request| !request.headers["range"].starts_with("bytes=0-"))
    );
}

#[test]
fn a_server_that_ignores_ranges_sends_its_file_once() {
    let source = one_tensor(3_000_000, 1);
    let packed = pack(&source);
    let server = Server::start(move |_| Reply::status(200).body(&packed).header("ETag", "\"1\""));
    let folder = tempfile::tempdir().unwrap();
    weightpack::decompress(server.address("/m.wpk"), folder.path().join("m"), &Options::new()).unwrap();
    assert!(std::fs::read(folder.path().join("m")).unwrap() == source);
    // Opening drops its reply after the file's start.
    let requests = server.take_requests();
    assert_eq!(requests.iter().filter(|request| request.headers["range"] != "bytes=0-131071").count(), 1);
}

#[test]
fn a_redirect_is_followed_once_and_again_when_it_lapses_and_gets_no_password() {
    let source = one_tensor(8_000_000, 1);
    let valid = Arc::new(AtomicUsize::new(1));
    let (served, accepted, issued) = (source.clone(), valid.clone(), valid.clone());
    let storage = Server::start(move |request| {
        if request.query == format!("signature={}", accepted.load(Relaxed)) {
            request.serve(&served).header("ETag", "\"1\"")
        } else {
            Reply::status(403)
        }
    });
    let target = storage.address("/blob?signature=");
    let front = Server::start(move |_| {
        Reply::status(302).header("Location", &format!("{target}{}", issued.load(Relaxed)))
    });
    let checkpoint = Checkpoint::open(front.address("/m").replace("://", "://me:pass@")).unwrap();
    assert!(load_all(None, &checkpoint).unwrap() == oracle(&source));
    let asked = front.take_requests();
    assert_eq!((asked.len(), &*asked[0].headers["authorization"]), (1, "Basic bWU6cGFzcw=="));
    valid.store(2, Relaxed);
    assert!(load_all(None, &checkpoint).unwrap() == oracle(&source));
    for request in storage.take_requests() {
        assert!(!request.headers.contains_key("authorization") && !request.headers.contains_key("referer"));
    }
}

#[test]
fn a_stated_wait_is_sat_out_unless_it_is_too_long() {
    let source = one_tensor(1000, 1);
    let (served, first_request) = (source.clone(), OnceLock::new());
    let server = Server::start(move |request| match &*request.path {
        "/tomorrow" => Reply::status(429).header("Retry-After", "86400"),
        "/dated" => Reply::status(503).header("Retry-After", LATER).header("Date", LONG_AGO),
        _ if first_request.get_or_init(Instant::now).elapsed() < Duration::from_secs(1) => {
            Reply::status(429).header("Retry-After", "1")
        }
        _ => request.serve(&served),
    });
    assert!(load_from(&server.address("/m")).unwrap() == oracle(&source));
    assert_eq!(server.take_requests().len(), 2);
    for (path, status) in [("/tomorrow", 429), ("/dated", 503)] {
        let error = load_from(&server.address(path)).unwrap_err();
        assert_eq!(error.http_status(), Some(status));
        assert!(error.to_string().contains("again in 86400 s"), "{error}");
    }
}

#[test]
fn a_cancel_ends_a_stalled_request_and_a_stated_wait() {
    for is_stalled in [true, false] {
        let (source, progress) = (one_tensor(3_000_000, 1), Progress::default());
        let options = Options::new().progress(&progress);
        let server = Server::start(move |request| {
            if request.headers["range"] == "bytes=0-131071" {
                return request.serve(&source).header("ETag", "\"1\"");
            }
            let progress = progress.clone();
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(100));
                progress.cancel();
            });
            if is_stalled {
                std::thread::sleep(Duration::from_secs(600));
            }
            Reply::status(429).header("Retry-After", "599")
        });
        let checkpoint = Checkpoint::open(server.address("/m")).unwrap();
        assert_eq!(
            weightpack::load(checkpoint.tensors(), &options).unwrap_err().kind(),
            ErrorKind::Cancelled
        );
        // A request that had been left to time out would have been made again.
        let ranges: Vec<_> =
            server.take_requests().into_iter().map(|request| request.headers["range"].clone()).collect();
        assert_eq!(ranges.iter().collect::<HashSet<_>>().len(), ranges.len());
    }
}

#[test]
fn reading_an_address_leaves_the_choice_of_cryptography_to_the_program() {
    let server = Server::start(|request| request.serve(&one_tensor(10, 1)));
    load_from(&server.address("/m")).unwrap();
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}
