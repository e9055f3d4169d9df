//! `hf://` against a mock hub, and `s3://` against a real server, both on local ports.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use weightpack_testkit::samples::{BF16, safetensors};
use weightpack_testkit::web::{Reply, Server};

use crate::support::*;

const TOKEN: &str = "hf_secret0123456789";

/// A hub that sends its weights from another host, which is returned too.
fn hub() -> (Server, Server) {
    let storage = Server::start(|request| request.serve(&model()));
    let signed = storage.address("/blob?signature=abc");
    let hub = Server::start(move |request| {
        match &*request.path {
        "/api/models/o/n/revision/main" | "/api/models/o/n/revision/v2" => Reply::status(200).body(
            br#"{"sha": "c1", "siblings": [{"rfilename": "model.safetensors"}, {"rfilename": "sub/empty.py"}, {"rfilename": "config.json"}]}"#,
        ),
        "/api/models/o/gated/revision/main" => Reply::status(200).body(br#"{"sha": "c2", "siblings": [{"rfilename": "model.safetensors"}]}"#),
        "/api/models/o/sly/revision/main" => Reply::status(200).body(br#"{"sha": "c3", "siblings": [{"rfilename": "../up"}]}"#),
        "/api/models/o/vast/revision/main" => Reply::status(200).body(&vec![b' '; 65 << 20]),
        "/o/n/resolve/c1/model.safetensors" => Reply::status(302).header("Location", &signed),
        "/o/n/resolve/c1/config.json" => request.serve(b"{}"),
        "/o/n/resolve/c1/sub/empty.py" => request.serve(b""),
        _ => Reply::status(401).body(format!("{} is refused", request.headers["authorization"]).as_bytes()),
    }
    });
    (hub, storage)
}

fn with_hub(folder: &Folder, hub: &Server, line: &str) -> Command {
    let mut command = folder.shell(line);
    command.env("HF_ENDPOINT", hub.address("")).env("HF_TOKEN", TOKEN);
    command
}

#[test]
fn a_repository_packs_and_its_token_stays_with_the_hub() {
    let (folder, (hub, storage)) = (Folder::new(), hub());
    succeeds(&mut with_hub(&folder, &hub, "weightpack compress hf://o/n@v2; weightpack decompress n.wpk"));
    assert!(folder.read("n/model.safetensors") == model() && folder.read("n/sub/empty.py").is_empty());
    assert!(
        succeeds(&mut with_hub(&folder, &hub, "weightpack bench hf://o/n --device cpu"))
            .contains("identical")
    );
    assert!(
        succeeds(&mut with_hub(&folder, &hub, "weightpack info hf://o/n/model.safetensors"))
            .contains("2 tensors")
    );
    assert!(
        hub.take_requests()
            .iter()
            .all(|request| request.headers["authorization"] == format!("Bearer {TOKEN}"))
    );
    let elsewhere = storage.take_requests();
    assert!(!elsewhere.is_empty() && !format!("{elsewhere:?}").contains(TOKEN));
}

#[test]
fn a_hubs_refusals_are_explained_without_the_token() {
    let (folder, (hub, _storage)) = (Folder::new(), hub());
    for (address, cause) in [
        ("hf://o/absent", "HF_TOKEN"),
        ("hf://o/gated", "401"),
        ("hf://o/sly", "outside"),
        ("hf://o/vast", "over the limit"),
        ("hf://o", "owner/name"),
    ] {
        let message = fails(
            &mut with_hub(&folder, &hub, &format!("weightpack compress {address}")),
            1,
            &[address, cause],
        );
        assert!(!message.contains(TOKEN), "{message}");
    }
    assert_eq!(folder.names(), ["m.safetensors"]);
}

#[test]
fn a_repository_resumes_only_while_its_entity_tags_stand() {
    for (before, after, resumed) in [("\"1\"", "\"1\"", 1), ("\"1\"", "\"2\"", 0), ("W/\"1\"", "W/\"1\"", 0)]
    {
        let (folder, is_mended) = (Folder::new(), Arc::new(AtomicBool::new(false)));
        let file = safetensors(&[("w", "BF16", &[600, 1000], &BF16.values(600_000, 1))]);
        let (served, is_whole) = (file.clone(), is_mended.clone());
        let hub = Server::start(move |request| {
            match (&*request.path, is_whole.load(Relaxed)) {
            ("/api/models/o/n/revision/main", _) => Reply::status(200).body(
                br#"{"sha": "c", "siblings": [{"rfilename": "a.safetensors"}, {"rfilename": "b.safetensors"}]}"#,
            ),
            ("/api/models/o/n/tree/c", _) => Reply::status(404),
            // The second file opens, and then fails.
            ("/o/n/resolve/c/b.safetensors", false) if request.headers.get("range").is_some_and(|range| range != "bytes=0-131071") => {
                Reply::status(403)
            }
            (_, is_whole) => request.serve(&served).header("ETag", if is_whole { after } else { before }),
        }
        });
        let compress = || with_hub(&folder, &hub, "weightpack compress hf://o/n --json");
        fails(&mut compress(), 1, &["b.safetensors", "403"]);
        is_mended.store(true, Relaxed);
        let report: serde_json::Value = serde_json::from_str(&succeeds(&mut compress())).unwrap();
        assert_eq!(report["files_resumed"], resumed, "{before} and then {after}");
        folder.ok("weightpack decompress n.wpk");
        assert!(folder.read("n/a.safetensors") == file && folder.read("n/b.safetensors") == file);
        assert_eq!(folder.names(), ["m.safetensors", "n", "n.wpk"]);
    }
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_bucket_is_read_from_a_real_server() {
    let folder = Folder::new();
    if !folder.shell("command -v minio").output().unwrap().status.success() {
        return weightpack_testkit::skip("minio is not installed; scripts/test installs it");
    }
    let host = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut server =
        folder.shell(&format!("exec minio server --quiet --address {host} --certs-dir certs data"));
    let settings =
        [("ROOT_USER", "tester"), ("ROOT_PASSWORD", "right-secret"), ("BROWSER", "off"), ("UPDATE", "off")];
    server
        .envs(settings.map(|(name, value)| (format!("MINIO_{name}"), value)))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut server = Running(server.spawn().unwrap());
    while TcpStream::connect(host).is_err() {
        assert!(server.0.try_wait().unwrap().is_none(), "the server stopped");
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    folder.ok(&format!(
        "weightpack compress m.safetensors
        put() {{ curl -fsS --retry 20 --retry-delay 1 -X PUT --aws-sigv4 aws:amz:us-east-1:s3 -u tester:right-secret \\
            -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' \"$@\"; }}
        put http://{host}/models; put -T m.safetensors.wpk http://{host}/models/tiny/model.safetensors.wpk"
    ));
    let with_s3 = |line: &str, secret: &str| {
        let mut command = folder.shell(line);
        command
            .env("AWS_ACCESS_KEY_ID", "tester")
            .env("AWS_SECRET_ACCESS_KEY", secret)
            .env_remove("AWS_SESSION_TOKEN");
        command
            .env("AWS_ENDPOINT_URL", format!("http://{host}"))
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env_remove("AWS_PROFILE")
            .env("AWS_REGION", "us-east-1");
        command
    };
    succeeds(&mut with_s3(
        "weightpack decompress s3://models/tiny -o out; weightpack verify s3://models/tiny/model.safetensors.wpk",
        "right-secret",
    ));
    assert!(folder.read("out/model.safetensors") == model());
    fails(
        &mut with_s3("weightpack info s3://models/absent", "right-secret"),
        1,
        &["s3://models/absent", "no such file"],
    );
    let message = fails(
        &mut with_s3("weightpack info s3://models/tiny", "wrong-secret"),
        1,
        &["s3://models/tiny", "403"],
    );
    assert!(!message.contains("wrong-secret"), "{message}");
}
