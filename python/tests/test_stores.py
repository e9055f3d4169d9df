"""Reading and writing object stores, against real servers."""

import base64
import hashlib
import hmac
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path
from urllib.parse import urlencode

import pytest
import torch

import weightpack
from stores import SECRET, Request, Server
from support import assert_same, weights
from weightpack._core import Place
from weightpack.torch import load_file, save_file

PART = 8 << 20
COMMAND = Path(sys.executable).with_name("weightpack")


def noise(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {"w": torch.randint(0, 1 << 62, (size // 8,), generator=generator).view(torch.uint8)}


def make_model(folder, seed=0, shards=2, size=4096):
    """Writes a plain model, and returns its tensors."""
    (folder / "sub").mkdir(parents=True)
    (folder / "sub/empty.txt").touch()
    (folder / "config.json").write_text(json.dumps({"seed": seed}))
    tensors, places = {}, {}
    for number in range(1, shards + 1):
        name, file = f"w{number}", f"model-{number:05}-of-{shards:05}.safetensors"
        tensors[name], places[name] = noise(size, seed + number)["w"], file
        save_file({name: tensors[name]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return tensors


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def keys(minio, bucket):
    return re.findall("<Key>(.*?)</Key>", minio.request("GET", f"{bucket}?list-type=2").decode())


def unfinished_uploads(minio, bucket):
    return minio.request("GET", f"{bucket}?uploads=").count(b"<Upload>")


def refusal(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>{SECRET}</Message></Error>".encode()


def is_completion(request):
    return request.method == "POST" and "uploadId" in request.path


def ask_azure(port, method, path, **query):
    """The status and body of a signed request, made without weightpack. The query must be in order."""
    date = formatdate(usegmt=True)
    signed = method + "\n" * 12 + f"x-ms-date:{date}\nx-ms-version:2021-08-06\n/tester/tester/{path}"
    signed += "".join(f"\n{name}:{value}" for name, value in query.items())
    signature = base64.b64encode(hmac.digest(b"secret", signed.encode(), hashlib.sha256)).decode()
    headers = {
        "x-ms-date": date,
        "x-ms-version": "2021-08-06",
        "Authorization": f"SharedKey tester:{signature}",
    }
    status, _, body = Request(method, f"/tester/{path}?{urlencode(query)}", headers, b"").send(port)
    return status, body.decode()


@pytest.fixture
def container(azurite, monkeypatch):
    name = f"c{uuid.uuid4().hex[:12]}"
    assert ask_azure(azurite, "PUT", name, restype="container")[0] == 201
    endpoint = f"http://127.0.0.1:{azurite}/tester"
    string = f"AccountName=tester;AccountKey=c2VjcmV0;BlobEndpoint={endpoint};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", string)
    return f"az://{name}"


@pytest.fixture
def google_bucket(bucket, minio, monkeypatch, tmp_path):
    """Google's XML API is S3's with other credentials and conditions, which a relay translates."""
    name = bucket.removeprefix("s3://")
    anyone = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": f"arn:aws:s3:::{name}*"}
    minio.request(
        "PUT", f"{name}?policy=", json.dumps({"Version": "2012-10-17", "Statement": [anyone]}).encode()
    )

    def answer(request):
        if request.path.startswith("/computeMetadata/"):
            return 200, {}, b'{"access_token": "of-the-machine", "expires_in": 3600}'
        if request.headers["Authorization"] != "Bearer of-the-machine":
            return refusal(401, "AuthenticationRequired")
        del request.headers["Authorization"]
        if request.headers["x-goog-if-generation-match"] == "0":
            request.headers["If-None-Match"] = "*"
        return request.send(minio.port)

    with Server(answer) as server:
        monkeypatch.delenv("STORAGE_EMULATOR_HOST")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("GOOGLE_BASE_URL", server.url)
        monkeypatch.setenv("GCE_METADATA_HOST", server.url.removeprefix("http://"))
        yield f"gs://{name}"


@pytest.fixture(params=["bucket", "container", "google_bucket"])
def store(request):
    return request.getfixturevalue(request.param)


def test_files_go_to_a_store_and_back(store, tmp_path):
    tensors = noise(2 * PART) | {"small": weights(64, 64)}
    save_file(tensors, tmp_path / "m.safetensors")
    weightpack.compress(tmp_path / "m.safetensors", tmp_path / "local.wpk")
    weightpack.compress(tmp_path / "m.safetensors", f"{store}/a b+é/m.safetensors.wpk")
    assert Place(store).read("a b+é/m.safetensors.wpk") == (tmp_path / "local.wpk").read_bytes()
    weightpack.decompress(f"{store}/a b+é/m.safetensors.wpk", f"{store}/plain.safetensors")
    assert Place(store).read("plain.safetensors") == (tmp_path / "m.safetensors").read_bytes()
    with pytest.raises(FileExistsError, match="force=True"):
        weightpack.compress(tmp_path / "m.safetensors", f"{store}/a b+é/m.safetensors.wpk")
    small = {"small": tensors["small"]}
    save_file(small, f"{store}/plain.safetensors")
    assert_same(load_file(f"{store}/plain.safetensors"), small)


@pytest.mark.filterwarnings("ignore:.*notes.txt")
def test_folders_go_to_a_store_and_back(store, tmp_path):
    make_model(tmp_path / "old", seed=10, shards=3)
    tensors = make_model(tmp_path / "new")
    weightpack.compress(tmp_path / "old", f"{store}/m")
    Place(store).write("m/notes.txt", b"mine")
    with pytest.raises(FileExistsError):
        weightpack.compress(tmp_path / "new", f"{store}/m")
    weightpack.compress(tmp_path / "new", f"{store}/m/", force=True)
    assert_same(load_file(f"{store}/m"), tensors)
    weightpack.decompress(f"{store}/m", f"{store}/plain")
    weightpack.decompress(f"{store}/plain", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(tmp_path / "new") | {"notes.txt": b"mine"}


@pytest.mark.parametrize("kind", ["tmp_path", "bucket", "container", "google_bucket"])
def test_a_place_is_alike_everywhere(kind, request):
    place = pickle.loads(pickle.dumps(Place(f"{request.getfixturevalue(kind)}/run")))
    assert (place.list(), place.exists("a")) == ([], False)
    with ThreadPoolExecutor(4) as threads:
        won = list(threads.map(lambda number: place.create("a", bytes([number])), range(4)))
    assert won.count(True) == 1
    assert place.read("a") == bytes([won.index(True)])
    place.write("a", b"again")
    place.write("in/b", b"")
    assert [(entry.name, entry.size) for entry in place.list() + place.list("in")] == [("a", 5), ("b", 0)]
    place.delete("a")
    place.delete("a")
    with pytest.raises(FileNotFoundError):
        place.read("a")


@pytest.mark.parametrize("size", [PART - 8, PART, PART + 8, 2 * PART])
@pytest.mark.filterwarnings("ignore:.*plain bytes")
def test_an_object_may_end_anywhere_in_a_part(size, bucket, minio, tmp_path):
    data = noise(size)["w"].numpy().tobytes()
    (tmp_path / "f").write_bytes(data)
    weightpack.compress(tmp_path / "f", tmp_path / "f.wpk")
    weightpack.decompress(tmp_path / "f.wpk", f"{bucket}/f")
    assert minio.request("GET", f"{bucket}/f") == data


def test_each_command_writes_to_a_store_what_it_writes_to_the_disk(bucket, tmp_path):
    (tmp_path / "m").mkdir()
    save_file({"w": weights(256, 256)}, tmp_path / "m/model.safetensors")
    script = """
        w() { "$PYTHON" -m weightpack "$@" -q; }
        for to in out "$BUCKET"; do
            w compress - -o $to/piped.wpk <m/model.safetensors
            w decompress - -o $to/piped.safetensors <out/piped.wpk
            w convert m -o $to/converted.safetensors
            w compress m --codec hct -o $to/hct
        done
    """
    (tmp_path / "out").mkdir()
    environment = os.environ | {"PYTHON": sys.executable, "BUCKET": bucket}
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, check=True)
    written = contents(tmp_path / "out")
    assert len(written) == 5
    assert {name: Place(bucket).read(name) for name in written} == written


def test_commands_read_from_a_store_what_they_read_from_the_disk(store, tmp_path):
    make_model(tmp_path / "m", size=1 << 16)
    torch.save({"w1": weights(64, 64).T, "w2": weights(8)}, tmp_path / "m.pt")
    script = """
        w() { "$WEIGHTPACK" "$@" -q; }
        w compress m -o $AT/packed
        w compress m.pt -o - | w decompress - -o $AT/m.pt
        cat m.pt | w compress - -o $AT/blob
        w decompress $AT/blob -o - | cmp - m.pt
        w compress $AT/m.pt -o - | w decompress - | cmp - m.pt
        w convert $AT/packed -o $AT/one.safetensors.wpk --only 'w[12]'
        w convert $AT/blob -o - >$TO/piped.safetensors
        w convert $AT/one.safetensors.wpk -o $TO/one.safetensors
        w diff m $AT/packed
        w diff $AT/packed $AT/one.safetensors.wpk
        w diff $AT/blob $TO/piped.safetensors
        "$WEIGHTPACK" diff $AT/m.pt $AT/packed --json >$TO/diff.json || echo $? >$TO/status
        w diff m $AT/absent || echo $? >>$TO/status
        if w convert m.pt -o $AT/one.safetensors.wpk; then exit 1; fi
        if w convert $AT/one.safetensors.wpk -o $AT/one.safetensors.wpk --force; then exit 1; fi
    """
    for at, to in ("local", "from-disk"), (store, "from-store"):
        (tmp_path / to).mkdir()
        (tmp_path / "local").mkdir(exist_ok=True)
        environment = os.environ | {"WEIGHTPACK": COMMAND, "AT": at, "TO": to}
        subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=environment, check=True)
    assert contents(tmp_path / "from-store") == contents(tmp_path / "from-disk")
    assert (tmp_path / "from-store/status").read_text() == "1\n2\n"


def test_a_name_that_no_key_can_have_is_refused(bucket, minio, tmp_path):
    make_model(tmp_path / "m")
    (tmp_path / "m" / os.fsdecode(b"caf\xe9.txt")).touch()
    with pytest.raises(weightpack.ArgumentError, match="not UTF-8"):
        weightpack.compress(tmp_path / "m", f"{bucket}/m")
    assert keys(minio, bucket) == []


def test_folder_markers_are_not_files(bucket, minio, tmp_path):
    make_model(tmp_path / "m")
    weightpack.decompress(tmp_path / "m", f"{bucket}/m")
    for marker in "m/", "m/sub/", "m/hollow/", "m/sub_%24folder%24":
        minio.request("PUT", f"{bucket}/{marker}")
    weightpack.decompress(f"{bucket}/m", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(tmp_path / "m")


def test_an_output_never_replaces_its_source_or_base(bucket, tmp_path):
    tensors = make_model(tmp_path / "m")
    weightpack.compress(tmp_path / "m", f"{bucket}/m")
    save_file(tensors, f"{bucket}/base.wpk")
    for call, cause in [
        (
            lambda: weightpack.compress(f"{bucket}/base.wpk", f"{bucket}/base.wpk", force=True),
            "is the source",
        ),
        (lambda: weightpack.decompress(f"{bucket}/m", f"{bucket}/m/in", force=True), "is the source"),
        (lambda: save_file(tensors, f"{bucket}/base.wpk", base=f"{bucket}/base.wpk"), "is the base"),
        (lambda: weightpack.compress(tmp_path / "m", f"{bucket}/m", base=f"{bucket}/m", force=True), "base"),
        (lambda: save_file(tensors, f"{bucket}/m"), "is a folder"),
        (
            lambda: weightpack.compress(tmp_path / "m", f"{bucket}/base.wpk", force=True),
            "a file and a folder",
        ),
    ]:
        with pytest.raises(weightpack.ArgumentError, match=cause):
            call()
    assert_same(load_file(f"{bucket}/m"), load_file(f"{bucket}/base.wpk"))


def test_an_output_never_replaces_a_counterpart_in_its_base(bucket, tmp_path):
    for name in "unet", "vae":
        (tmp_path / "pipe" / name).mkdir(parents=True)
        save_file({name: weights(64, 64)}, tmp_path / "pipe" / name / "model.safetensors")
    weightpack.compress(tmp_path / "pipe", base := f"{bucket}/pipe")
    weightpack.decompress(base, plain := f"{bucket}/plain")
    for source, output, over in [
        ("pipe", base, base),
        ("pipe/unet", f"{base}/unet", base),
        ("pipe/unet/model.safetensors", f"{base}/unet/model.safetensors.wpk", base),
        ("pipe/unet", f"{plain}/unet", plain),
    ]:
        with pytest.raises(weightpack.ArgumentError, match="the output is the base"):
            weightpack.compress(tmp_path / source, output, base=over, force=True)
    for folder in base, plain:
        assert_same(load_file(f"{folder}/unet"), {"unet": weights(64, 64)})


def test_parts_are_sent_together_and_tried_again(bucket, minio, relay):
    together, seen = threading.Barrier(3, timeout=30), set()

    def answer(request):
        is_first = request.path not in seen
        seen.add(request.path)
        if is_first and "partNumber" in request.path:
            return [None, refusal(503, "SlowDown"), refusal(400, "RequestTimeout")][together.wait()]
        if is_first and is_completion(request):
            return refusal(200, "InternalError")
        return request.send(minio.port)

    relay.answer = answer
    save_file(tensors := noise(2 * PART), f"{bucket}/m.safetensors")
    assert_same(load_file(f"{bucket}/m.safetensors"), tensors)


def test_a_write_whose_answer_is_lost_still_counts(bucket, minio, relay, tmp_path):
    seen = set()

    def answer(request):
        reply, is_first = request.send(minio.port), (request.method, request.path) not in seen
        seen.add((request.method, request.path))
        return None if is_first and request.headers["If-None-Match"] else reply

    relay.answer = answer
    assert Place(bucket).create("lock", b"ours")
    save_file(tensors := noise(PART), tmp_path / "m.safetensors")
    weightpack.compress(tmp_path / "m.safetensors", tmp_path / "m.wpk")
    weightpack.decompress(tmp_path / "m.wpk", f"{bucket}/m.safetensors")
    assert_same(load_file(f"{bucket}/m.safetensors"), tensors)


def test_an_object_that_comes_meanwhile_is_not_replaced(bucket, minio, relay, tmp_path):
    def answer(request):
        if is_completion(request):
            minio.request("PUT", f"{bucket}/m.safetensors", b"theirs")
        return request.send(minio.port)

    relay.answer = answer
    save_file(noise(PART), tmp_path / "m.wpk")
    with pytest.raises(FileExistsError):
        weightpack.decompress(tmp_path / "m.wpk", f"{bucket}/m.safetensors")
    assert minio.request("GET", f"{bucket}/m.safetensors") == b"theirs"
    assert unfinished_uploads(minio, bucket) == 0


@pytest.mark.parametrize("is_folder", [False, True])
@pytest.mark.parametrize("end", ["refused", signal.SIGINT, signal.SIGKILL])
def test_a_stopped_upload_leaves_what_was_there(end, is_folder, bucket, minio, relay, tmp_path):
    make_model(tmp_path / "old", seed=10)
    make_model(tmp_path / "new", size=PART + (1 << 20))
    name = "" if is_folder else "model-00002-of-00002.safetensors"
    weightpack.compress(tmp_path / "old" / name, f"{bucket}/m")
    before = keys(minio, bucket), load_file(f"{bucket}/m")
    stopped = threading.Event()

    def answer(request):
        if "partNumber=2" not in request.path or "model-00001" in request.path:
            return request.send(minio.port)
        if end != "refused":
            command.send_signal(end)
            stopped.wait(30)
        return refusal(403, "AccessDenied")

    relay.answer = answer
    arguments = ["compress", tmp_path / "new" / name, "-o", f"{bucket}/m", "--force"]
    command = subprocess.Popen(
        [sys.executable, "-m", "weightpack", *arguments], stderr=subprocess.PIPE, text=True
    )
    message = command.communicate()[1]
    stopped.set()
    assert command.returncode == {"refused": 1, signal.SIGINT: 130, signal.SIGKILL: -9}[end]
    assert keys(minio, bucket) == before[0]
    assert_same(load_file(f"{bucket}/m"), before[1])
    assert (unfinished_uploads(minio, bucket) > 0) == (end == signal.SIGKILL)
    if end == "refused":
        assert re.fullmatch(f"weightpack: {bucket}/m.*AccessDenied\n", message)
        assert SECRET not in message


@pytest.mark.parametrize("has_earlier", [False, True])
def test_a_failed_upload_to_azure_takes_back_its_blocks(has_earlier, container, azurite, monkeypatch):
    name = f"{container}/m.safetensors"
    if has_earlier:
        save_file(earlier := noise(64), name)

    def answer(request):
        return refusal(403, "No") if "comp=blocklist" in request.path else request.send(azurite)

    with Server(answer) as server:
        string = os.environ["AZURE_STORAGE_CONNECTION_STRING"].replace(str(azurite), str(server.server_port))
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", string)
        with pytest.raises(PermissionError):
            save_file(noise(PART), name)
        status, blocks = ask_azure(azurite, "GET", name[5:], blocklisttype="uncommitted", comp="blocklist")
        if has_earlier:
            assert re.findall("<Size>(.*?)</Size>", blocks) == ["1", "1"]
            assert_same(load_file(name), earlier)
        else:
            assert status == 404


def test_a_half_replaced_folder_is_refused_until_it_is_written_again(bucket, minio, relay, tmp_path):
    make_model(tmp_path / "old", seed=10)
    tensors = make_model(tmp_path / "new")
    weightpack.decompress(tmp_path / "old", f"{bucket}/m")
    passing = relay.answer
    relay.answer = lambda r: refusal(403, "No") if r.method == "PUT" and "00002-of" in r.path else passing(r)
    with pytest.raises(PermissionError, match="marked as unfinished"):
        weightpack.decompress(tmp_path / "new", f"{bucket}/m", force=True)
    with pytest.raises(OSError, match="being replaced"):
        load_file(f"{bucket}/m")
    assert not [key for key in keys(minio, bucket) if key.endswith(".json")]
    relay.answer = passing
    weightpack.decompress(tmp_path / "new", f"{bucket}/m", force=True)
    assert_same(load_file(f"{bucket}/m"), tensors)


def test_a_reader_notices_a_replacement_that_begins_after_its_listing(bucket, minio, relay, tmp_path):
    make_model(tmp_path / "old", seed=10)
    make_model(tmp_path / "new")
    weightpack.decompress(tmp_path / "old", f"{bucket}/m")
    shard = "model-00002-of-00002.safetensors"

    def answer(request):
        if request.path.endswith("index.json"):
            minio.request("PUT", f"{bucket}/m/.weightpack-replacing", b"theirs")
            minio.request("PUT", f"{bucket}/m/{shard}", (tmp_path / "new" / shard).read_bytes())
        return request.send(minio.port)

    relay.answer = answer
    with pytest.raises(OSError, match="being replaced"):
        load_file(f"{bucket}/m")


def test_writers_that_overlap_leave_no_mixture_to_be_read(bucket, minio, relay, tmp_path):
    make_model(tmp_path / "first", seed=10)
    make_model(tmp_path / "second")
    once = threading.Lock()

    def answer(request):
        if request.method == "PUT" and "00002-of" in request.path and once.acquire(blocking=False):
            weightpack.decompress(tmp_path / "second", f"{bucket}/m", force=True)
        return request.send(minio.port)

    relay.answer = answer
    with pytest.raises(OSError, match="at the same time"):
        weightpack.decompress(tmp_path / "first", f"{bucket}/m")
    with pytest.raises(OSError, match="being replaced"):
        load_file(f"{bucket}/m")


def test_one_who_may_only_put_can_write_a_file_but_no_folder(bucket, minio, relay, tmp_path):
    tensors = make_model(tmp_path / "m")
    passing = relay.answer
    relay.answer = lambda request: passing(request) if request.method == "PUT" else refusal(403, "No")
    save_file(tensors, f"{bucket}/m.wpk")
    relay.answer = lambda request: passing(request) if request.method != "DELETE" else refusal(403, "No")
    with pytest.raises(PermissionError, match="right to delete"):
        weightpack.compress(tmp_path / "m", f"{bucket}/m")
    assert [key for key in keys(minio, bucket) if not key.endswith(".partial")] == ["m.wpk"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_place_serves_a_forked_child(bucket):
    place = Place(bucket)
    place.write("parent", b"1")
    if (child := os.fork()) == 0:
        try:
            place.write("child", place.read("parent"))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert place.read("child") == b"1"
