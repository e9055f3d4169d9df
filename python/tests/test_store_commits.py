"""A folder in a store appears whole, even if its writer is killed while its files are appearing."""

import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import weightpack
from stores import Server
from support import assert_same
from test_stores import COMMAND, PART, container, contents, keys, make_model, unfinished_uploads  # noqa: F401
from weightpack._core import Place, Prefix
from weightpack.torch import load_file

FIRST_SHARD, SECOND_SHARD = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
# The writer is killed at the first request that has this method, and these words in its address.
MOMENTS = {
    "marking": ("PUT", "sub/.weightpack-replacing"),
    "removing lists": ("DELETE", "config.json"),
    "completing": ("POST", SECOND_SHARD, "uploadId"),
    "removing shards": ("DELETE", "00003-of"),
    "adding lists": ("PUT", "index.json"),
    "unmarking": ("DELETE", "sub/.weightpack-replacing"),
}
# Shards are completed side by side, so at "completing" it is chance whether the first one has been.
BEFORE_ANY_SHARD = ("POST", "uploadId")


@contextmanager
def cut_off_at(moment, source, output, port, variable="AWS_ENDPOINT_URL", verb="decompress"):
    """Writes a folder through a relay to the store on this port, whose link is down from a request on, for as
    long as the block lasts. The block gets the writer, which has ended after it."""
    method, *words = moment
    down, up = threading.Event(), threading.Event()

    def answer(request):
        if request.method == method and all(word in request.path for word in words):
            down.set()
        return None if down.is_set() and not up.is_set() else request.send(port)

    with Server(answer) as relay:
        setting = os.environ[variable].replace(f":{port}", f":{relay.server_port}")
        arguments = [COMMAND, verb, source, "-o", output, "--force"]
        with subprocess.Popen(arguments, env=os.environ | {variable: setting}) as writer:
            try:
                assert down.wait(60)
                yield writer
            finally:
                up.set()


def killed_at(*arguments, **options):
    with cut_off_at(*arguments, **options) as writer:
        writer.kill()
        assert writer.wait() == -9


def test_the_next_reader_finishes_what_a_killed_writer_began(bucket, minio, container, azurite, tmp_path):  # noqa: F811
    """Each case waits for its writer's silence, so all run at once."""
    make_model(tmp_path / "old", seed=10, shards=3)
    tensors = make_model(tmp_path / "new", size=PART // 2 + 4096)
    expected = contents(tmp_path / "new")

    def assert_whole(folder):
        assert {name: Place(folder).read(name) for name, _, _ in Prefix(folder).tree()} == expected

    def remove_parts(key):
        uploads = minio.request("GET", f"{bucket}?prefix={key.replace('/', '%2F')}&uploads=").decode()
        upload = uploads.split("<UploadId>")[1].split("<")[0]
        minio.request("DELETE", f"{bucket}/{key}?uploadId={upload}")

    def replacing(name):
        weightpack.decompress(tmp_path / "old", folder := f"{bucket}/{name}")
        killed_at(MOMENTS[name], tmp_path / "new", folder, minio.port)
        assert_whole(folder)

    def new_folder_with_many_readers():
        killed_at(MOMENTS["completing"], tmp_path / "new", f"{bucket}/fresh", minio.port)
        with ThreadPoolExecutor(4) as readers:
            for loaded in readers.map(load_file, [f"{bucket}/fresh"] * 4):
                assert_same(loaded, tensors)

    def from_a_subfolder_in_azure():
        weightpack.decompress(tmp_path / "old", f"{container}/m")
        variable = "AZURE_STORAGE_CONNECTION_STRING"
        killed_at(MOMENTS["adding lists"], tmp_path / "new", f"{container}/m", azurite, variable)
        assert [entry.name for entry in Place(container).list("m/sub")] == ["empty.txt"]
        assert Place(container).exists("m/config.json")
        assert_whole(f"{container}/m")

    def with_its_parts_gone():
        """The earlier shard has the length and the header of the new one."""
        make_model(tmp_path / "alike", seed=20, size=PART // 2 + 4096)
        (tmp_path / "alike" / SECOND_SHARD).write_bytes(expected[SECOND_SHARD][:-1] + b"\xff")
        weightpack.decompress(tmp_path / "alike", f"{bucket}/lapsed")
        killed_at(BEFORE_ANY_SHARD, tmp_path / "new", f"{bucket}/lapsed", minio.port)
        remove_parts(f"lapsed/{SECOND_SHARD}")
        with pytest.raises(OSError, match="could not be finished"):
            load_file(f"{bucket}/lapsed")
        weightpack.decompress(tmp_path / "new", f"{bucket}/lapsed", force=True)
        assert_whole(f"{bucket}/lapsed")

    def after_a_change_by_hand():
        killed_at(MOMENTS["adding lists"], tmp_path / "new", f"{bucket}/edited", minio.port)
        minio.request("PUT", f"{bucket}/edited/config.json", b"mine")
        with pytest.raises(OSError, match=r"config\.json: it is not the file that was uploaded"):
            load_file(f"{bucket}/edited")
        assert minio.request("GET", f"{bucket}/edited/config.json") == b"mine"

    def after_a_change_that_keeps_length_and_header():
        killed_at(BEFORE_ANY_SHARD, tmp_path / "new", f"{bucket}/edited-alike", minio.port)
        newer = expected[SECOND_SHARD][:-1] + b"\xff"
        minio.request("PUT", f"{bucket}/edited-alike/{SECOND_SHARD}", newer)
        with pytest.raises(OSError, match=r"safetensors: it is not the file that was uploaded"):
            load_file(f"{bucket}/edited-alike")
        assert minio.request("GET", f"{bucket}/edited-alike/{SECOND_SHARD}") == newer
        for shard in FIRST_SHARD, SECOND_SHARD:
            remove_parts(f"edited-alike/{shard}")

    def with_its_writer_back_afterwards(name):
        weightpack.decompress(tmp_path / "old", folder := f"{bucket}/back from {name}")
        with cut_off_at(MOMENTS[name], tmp_path / "new", folder, minio.port) as writer:
            assert_whole(folder)
        assert writer.returncode == 0
        assert_whole(folder)

    others = [new_folder_with_many_readers, from_a_subfolder_in_azure, with_its_parts_gone]
    changes = [after_a_change_by_hand, after_a_change_that_keeps_length_and_header]
    with ThreadPoolExecutor(20) as cases:
        running = [cases.submit(replacing, name) for name in MOMENTS]
        running += [cases.submit(with_its_writer_back_afterwards, name) for name in MOMENTS]
        running += [cases.submit(case) for case in [*others, *changes]]
        for case in running:
            case.result()
    assert [key for key in keys(minio, bucket) if ".weightpack" in key and "edited" not in key] == []
    assert unfinished_uploads(minio, bucket) == 0


def test_a_write_after_a_killed_one_removes_the_old_models_settings(bucket, minio, tmp_path):
    make_model(tmp_path / "old", seed=10)
    for name in "generation_config.json", "chat_template.jinja":
        (tmp_path / "old" / name).write_text("{}")
    make_model(tmp_path / "new")
    weightpack.compress(tmp_path / "old", f"{bucket}/m")
    killed_at(("PUT", SECOND_SHARD), tmp_path / "new", f"{bucket}/m", minio.port, verb="compress")
    for name in "m", "fresh":
        weightpack.compress(tmp_path / "new", f"{bucket}/{name}", force=True)
    written = [{name for name, _, _ in Prefix(f"{bucket}/{folder}").tree()} for folder in ("m", "fresh")]
    assert written[0] == written[1]


def test_a_writer_that_comes_back_to_another_model_says_so(bucket, minio, tmp_path):
    """The two have the same files, lengths and headers."""
    make_model(tmp_path / "first", size=PART // 2 + 4096)
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    shard = tmp_path / "second" / SECOND_SHARD
    shard.write_bytes(shard.read_bytes()[:-1] + b"\xff")
    with cut_off_at(MOMENTS["adding lists"], tmp_path / "first", f"{bucket}/m", minio.port) as writer:
        weightpack.decompress(tmp_path / "second", f"{bucket}/m", force=True)
    assert writer.returncode == 1
    with pytest.raises(OSError, match="its files are being replaced"):
        load_file(f"{bucket}/m")


def test_a_reader_waits_for_a_writer_that_lives(bucket, minio, relay, tmp_path):
    tensors = make_model(tmp_path / "new")
    is_committing = threading.Event()

    def answer(request):
        if request.method == "PUT" and FIRST_SHARD in request.path:
            is_committing.set()
            time.sleep(6.5)
        return request.send(minio.port)

    relay.answer = answer
    with ThreadPoolExecutor(1) as writer:
        written = writer.submit(weightpack.decompress, tmp_path / "new", f"{bucket}/m")
        assert is_committing.wait(60)
        assert_same(load_file(f"{bucket}/m"), tensors)
        written.result()
    assert not [request for request in relay.requests if "claim" in request.path]
