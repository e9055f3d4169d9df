//! The Hub's quota, address forms, pages, settings and cache, against a mock on a local port.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use weightpack_testkit::samples::{BF16, safetensors};
use weightpack_testkit::web::{Reply, Request, Server};

use crate::support::*;

const WEIGHTS: &str = "model.safetensors";

/// The command, with none of this machine's settings for the Hub.
fn with_hub(folder: &Folder, hub: &Server, line: &str) -> Command {
    let mut command = folder.shell(&format!("export HOME=$PWD; {line}"));
    for (name, _) in std::env::vars_os() {
        let prefixes = ["HF_", "HUGGING", "TRANSFORMERS_", "XDG_"];
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.env("HF_ENDPOINT", hub.address(""));
    command
}

/// Answers the calls that list any repository at the commit `c1`. Its weights are on the second page.
fn list(request: &Request, weights_len: usize) -> Option<Reply> {
    let json = |text: &str| Reply::status(200).body(text.as_bytes());
    if !request.path.starts_with("/api/") {
        None
    } else if request.path.contains("/revision/") {
        Some(json(r#"{"sha": "c1", "siblings": [{"rfilename": "config.json"}]}"#))
    } else if request.query == "cursor=2" {
        Some(json(&format!(r#"[{{"type": "file", "path": "{WEIGHTS}", "size": {weights_len}}}]"#)))
    } else {
        let page =
            r#"[{"type": "directory", "path": "sub"}, {"type": "file", "path": "config.json", "size": 2}]"#;
        Some(json(page).header("Link", &format!("<{}?cursor=2>; rel=\"next\"", request.path)))
    }
}

fn plain_hub() -> Server {
    let weights = model();
    Server::start(move |request| {
        let file = if request.path.ends_with(WEIGHTS) { &weights[..] } else { b"{}" };
        list(request, weights.len()).unwrap_or_else(|| request.serve(file))
    })
}

#[test]
fn a_file_is_resolved_once_and_again_when_its_address_lapses() {
    let weights = safetensors(&[("w", "BF16", &[9000, 1000], &BF16.values(9_000_000, 1))]);
    // Each signature serves this many requests. A quota refuses the first renewal.
    for (uses, resolver_calls) in [(usize::MAX, 1..=1), (5, 3..=4)] {
        let folder = Folder::new();
        let signature = Arc::new(AtomicUsize::new(0));
        let (served, current, count) = (weights.clone(), signature.clone(), AtomicUsize::new(0));
        let storage = Server::start(move |request| {
            if request.query != format!("signature={}", current.load(Relaxed)) {
                return Reply::status(403);
            }
            if count.fetch_add(1, Relaxed) + 1 == uses {
                current.fetch_add(1, Relaxed);
            }
            request.serve(&served).header("ETag", "\"1\"")
        });
        let (target, len, calls) = (storage.address("/blob?signature="), weights.len(), AtomicUsize::new(0));
        let hub = Server::start(move |request| match list(request, len) {
            Some(reply) => reply,
            None if !request.path.ends_with(WEIGHTS) => request.serve(b"{}"),
            None if calls.fetch_add(1, Relaxed) == 1 => {
                Reply::status(429).header("RateLimit", "\"resolvers\";r=0;t=1")
            }
            None => Reply::status(302).header("Location", &format!("{target}{}", signature.load(Relaxed))),
        });
        let line = "weightpack compress hf://o/n 2>&1; weightpack decompress n.wpk";
        let said = succeeds(&mut with_hub(&folder, &hub, line));
        assert!(folder.read("n/model.safetensors") == weights);
        assert_eq!(said.matches("trying again in 2 s").count(), usize::from(uses != usize::MAX), "{said}");
        let mut calls = hub.take_requests();
        calls.retain(|request| request.path.ends_with(WEIGHTS));
        assert!(resolver_calls.contains(&calls.len()), "{calls:?}");
        assert!(calls.iter().all(|request| !request.headers.contains_key("range")));
    }
}

#[test]
fn every_form_of_address_asks_for_the_right_repository() {
    let (folder, hub) = (Folder::new(), plain_hub());
    for (address, revision, repository) in [
        ("hf://models/o/n", "models/o/n/revision/main", "o/n"),
        ("HF://datasets/o/n@v1/model.safetensors", "datasets/o/n/revision/v1", "datasets/o/n"),
        ("hf://spaces/o/n@refs/pr/12", "spaces/o/n/revision/refs%2Fpr%2F12", "spaces/o/n"),
        ("hf://o/n@refs/convert/x/model.safetensors", "models/o/n/revision/refs%2Fconvert%2Fx", "o/n"),
        ("hf://o/n@a%2Fb/", "models/o/n/revision/a%2Fb", "o/n"),
        ("$HF_ENDPOINT/o/n/blob/v1/model.safetensors", "models/o/n/revision/v1", "o/n"),
    ] {
        let said = succeeds(&mut with_hub(&folder, &hub, &format!("weightpack info {address}")));
        assert!(said.contains("2 tensors"), "{said}");
        let paths: Vec<_> = hub.take_requests().into_iter().map(|request| request.path).collect();
        assert_eq!(paths[0], format!("/api/{revision}"));
        assert_eq!(paths.iter().filter(|&path| *path == paths[0]).count(), 1, "it is listed once: {paths:?}");
        assert!(paths.contains(&format!("/{repository}/resolve/c1/{WEIGHTS}")), "{paths:?}");
    }
}

#[test]
fn the_token_is_the_one_that_the_hubs_client_would_send() {
    let (folder, hub) = (Folder::new(), plain_hub());
    folder.ok(
        "mkdir -p .cache/huggingface other; echo saved >.cache/huggingface/token; echo other >other/token",
    );
    for (settings, token) in [
        ("", Some("saved")),
        ("HF_TOKEN=", Some("saved")),
        ("HF_TOKEN=new HUGGING_FACE_HUB_TOKEN=old", Some("new")),
        ("HF_TOKEN= HUGGING_FACE_HUB_TOKEN=old", Some("old")),
        ("HF_HOME='~/other'", Some("other")),
        ("HF_TOKEN_PATH='${HOME}/other/token'", Some("other")),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN=0", Some("saved")),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN=yes HF_TOKEN=new", None),
    ] {
        succeeds(&mut with_hub(&folder, &hub, &format!("{settings} weightpack info hf://o/n")));
        let wanted = token.map(|token| format!("Bearer {token}"));
        for request in hub.take_requests() {
            assert_eq!(request.headers.get("authorization"), wanted.as_ref(), "{settings}");
        }
    }
}

#[test]
fn the_cache_is_used_and_is_all_that_offline_mode_reads() {
    let (folder, hub) = (Folder::new(), plain_hub());
    let run =
        |line: &str| with_hub(&folder, &hub, &format!("cache=.cache/huggingface/hub/models--o--n; {line}"));
    for switch in ["HF_HUB_OFFLINE=1", "TRANSFORMERS_OFFLINE=True"] {
        fails(&mut run(&format!("{switch} weightpack info hf://o/n")), 1, &["hf://o/n", "HF_HUB_OFFLINE"]);
    }
    succeeds(&mut run(
        "mkdir -p $cache/refs $cache/blobs $cache/trees $cache/snapshots/c1; printf c1 >$cache/refs/main
        cp m.safetensors $cache/blobs/b; ln -s ../../blobs/b $cache/snapshots/c1/model.safetensors
        HF_HUB_OFFLINE=1 weightpack compress hf://o/n; weightpack decompress n.wpk",
    ));
    assert!(folder.read("n/model.safetensors") == model());
    // The cache now knows of a file that it lacks.
    let incomplete = r#"echo '{"files": {"config.json": {"size": 2}}}' >$cache/trees/c1.json
        HF_HUB_OFFLINE=1 weightpack compress hf://o/n@c1 -o partial"#;
    fails(&mut run(incomplete), 1, &["config.json", "not in the Hub's cache"]);
    assert!(hub.take_requests().is_empty());

    let fetches_weights = || hub.take_requests().iter().any(|request| request.path.ends_with(WEIGHTS));
    succeeds(&mut run("weightpack compress hf://o/n -o cached"));
    assert!(!fetches_weights());
    succeeds(&mut run("echo cut >$cache/blobs/b; weightpack info hf://o/n"));
    assert!(fetches_weights());
}

#[test]
fn a_url_in_the_wrong_place_keeps_its_secrets() {
    let folder = Folder::new();
    for (line, status) in [
        ("weightpack compress m.safetensors -o URL", 1),
        ("weightpack zstd URL", 1),
        ("weightpack info m.safetensors URL", 2),
        ("weightpack URL", 2),
        ("weightpack verify m.safetensors --threads=URL", 2),
    ] {
        let line = line.replace("URL", "'HTTP://me:SECRET@127.0.0.1:9/m?sig=SECRET'");
        let output = folder.shell(&line).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{message}");
        assert!(message.contains("127.0.0.1:9/m") && !message.contains("SECRET"), "{message}");
    }
}

/// A hub whose repositories have these files. Each holds the model if it is safetensors, and otherwise `{}`.
fn hub_of(files: &str) -> Server {
    let entry = |path| serde_json::json!({"type": "file", "path": path});
    let tree = serde_json::Value::from_iter(files.split_whitespace().map(entry)).to_string();
    Server::start(move |request| match &request.path {
        path if path.contains("/revision/") => Reply::status(200).body(br#"{"sha": "c1"}"#),
        path if path.starts_with("/api/") => Reply::status(200).body(tree.as_bytes()),
        path if path.ends_with(".safetensors") => request.serve(&model()),
        _ => request.serve(b"{}"),
    })
}

/// The files that compressing a repository of these files asks for, and what the command says.
fn fetched(files: &str, flags: &str) -> (BTreeSet<String>, String) {
    let (folder, hub) = (Folder::new(), hub_of(files));
    let line = format!("weightpack compress hf://o/n {flags} 2>&1; weightpack decompress -q n.wpk");
    let said = succeeds(&mut with_hub(&folder, &hub, &line));
    let mut paths = Vec::from_iter(hub.take_requests().into_iter().map(|request| request.path));
    // Each index is read, to see whether the source lacks shards.
    paths.retain(|path| !path.ends_with(".index.json"));
    let fetched: BTreeSet<_> =
        paths.iter().filter_map(|path| Some(path.strip_prefix("/o/n/resolve/c1/")?.to_owned())).collect();
    assert_eq!(words(&folder.ok("cd n; find . -type f | cut -c3-")), fetched);
    (fetched, said)
}

fn words(text: &str) -> BTreeSet<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

#[test]
fn a_model_is_fetched_in_one_format_and_nothing_else_is_left_out() {
    for (taken, spare) in [
        (
            "config.json model.safetensors model.fp16.safetensors training_args.bin head.pt onnx/config.json",
            "pytorch_model.bin tf_model.h5 flax_model.msgpack rust_model.ot model.onnx onnx/model_q4.onnx \
             original/consolidated.00.pth consolidated.safetensors",
        ),
        ("pytorch_model.bin vocoder.onnx", "tf_model.h5"),
        (
            "v1.safetensors unet/diffusion_pytorch_model.safetensors vae/diffusion_pytorch_model.bin",
            "v1.ckpt",
        ),
        ("model.safetensors", "pytorch_model-00001-of-00001.bin pytorch_model.bin.index.json"),
        ("onnx/model.onnx tf_model.h5 q4.gguf q8.gguf", ""),
    ] {
        let (found, said) = fetched(&format!("{taken} {spare}"), "");
        assert_eq!(found, words(taken));
        assert_eq!(said.contains("other formats are left out"), !spare.is_empty(), "{said}");
    }
}

#[test]
fn patterns_choose_the_files() {
    let files = "config.json model.safetensors pytorch_model.bin sub/config.json sub/notes.txt";
    for (flags, taken) in [
        ("--include '*'", files),
        ("--include '*.json' --include '*.bin'", "config.json sub/config.json pytorch_model.bin"),
        ("--include sub/ --exclude '*.txt'", "sub/config.json"),
        ("--exclude '*.safetensors' --exclude 's[tu]b/*'", "config.json pytorch_model.bin"),
    ] {
        assert_eq!(fetched(files, flags).0, words(taken), "{flags}");
    }
    let folder = Folder::new();
    folder.ok("mkdir -p m/sub; cp m.safetensors m; echo >m/sub/notes; weightpack compress m");
    let restored = folder.ok("weightpack decompress -q m.wpk -o out --include '*.safetensors'; ls -A out");
    assert_eq!(restored, "m.safetensors\n");
    folder.fails("weightpack compress m -o x --include '*.safetensor'", 1, &["no file in it matches"]);
    folder.fails("weightpack compress m -o x --exclude '*'", 1, &["none of its files"]);
    folder.fails("weightpack compress m -o x --exclude '['", 1, &["not a pattern"]);
    folder.fails("weightpack compress m.safetensors --include '*'", 1, &["not a folder"]);
}

#[test]
fn a_bucket_is_read_as_it_was_listed() {
    for (hash_now, is_read) in [("h1", true), ("h2", false)] {
        let hub = Server::start(move |request| match &*request.path {
            "/api/buckets/o/b/tree" => Reply::status(200)
                .body(br#"[{"type": "file", "path": "run/model.safetensors", "xetHash": "h1"}]"#),
            "/buckets/o/b/resolve/run%2Fmodel.safetensors" => {
                request.serve(&model()).header("X-Xet-Hash", hash_now).header("ETag", "\"1\"")
            }
            _ => Reply::status(404),
        });
        let folder = Folder::new();
        for address in ["hf://buckets/o/b/run", "$HF_ENDPOINT/buckets/o/b/tree/run/model.safetensors"] {
            let mut command = with_hub(&folder, &hub, &format!("weightpack info {address}"));
            match is_read {
                true => assert!(succeeds(&mut command).contains("2 tensors")),
                false => drop(fails(&mut command, 1, &["changed while being read"])),
            }
        }
    }
}

#[test]
fn short_lived_tokens_are_got_as_the_hubs_client_gets_them() {
    let weights = model();
    let hub =
        Server::start(move |request| match (&*request.path, &*String::from_utf8_lossy(&request.body)) {
            ("/identity", _) => Reply::status(200).body(br#"{"value": "job"}"#),
            ("/oauth/token", form) if form.contains("&refresh_token=first&") => Reply::status(200)
                .body(br#"{"access_token": "fresh", "refresh_token": "second", "expires_in": 999999}"#),
            ("/oauth/token", json) if json.contains(r#""subject_token":"job""#) => {
                Reply::status(200).body(br#"{"access_token": "exchanged"}"#)
            }
            ("/oauth/token", body) => Reply::status(400).body(body.as_bytes()),
            _ => list(request, weights.len()).unwrap_or_else(|| request.serve(&weights)),
        });
    let folder = Folder::new();
    let run = |settings: &str| {
        let line = format!("{settings} weightpack info hf://o/n/model.safetensors 2>&1");
        let said = succeeds(&mut with_hub(&folder, &hub, &line));
        let requests = hub.take_requests();
        let grants = requests.iter().filter(|request| request.path == "/oauth/token").count();
        (requests[requests.len() - 1].headers["authorization"].replace("Bearer ", ""), grants, said)
    };
    let log_in = |refresh_token: &str| {
        let stored = format!(
            "[other]\nhf_token = 1%\n[me]\nhf_token = old\nrefresh_token = {refresh_token}\nexpires_at = 1"
        );
        folder.write(".cache/huggingface/stored_tokens", stored.as_bytes());
        folder.write(".cache/huggingface/token", b"old");
    };
    log_in("revoked");
    let (token, _, said) = run("");
    assert!(token == "old" && said.contains("hf auth login") && !said.contains("revoked"), "{said}");
    log_in("first");
    assert!(matches!(run(""), (token, 1, _) if token == "fresh"));
    assert!(matches!(run(""), (token, 0, _) if token == "fresh"));
    let stored = folder.ok("cd .cache/huggingface; stat -c %a token stored_tokens; cat stored_tokens");
    assert!(
        stored.starts_with("600\n600\n") && stored.contains("=second") && stored.contains("=1%"),
        "{stored}"
    );

    let github = "ACTIONS_ID_TOKEN_REQUEST_URL=$HF_ENDPOINT/identity ACTIONS_ID_TOKEN_REQUEST_TOKEN=t";
    for identity in ["HF_OIDC_ID_TOKEN=job", github] {
        assert_eq!(run(&format!("HF_OIDC_RESOURCE=o/n {identity}")).0, "exchanged");
    }
}
