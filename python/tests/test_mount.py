"""Programs that map files or open them in native code, reading through `weightpack mount`."""

import mmap
import shutil
import subprocess
import sys
from contextlib import contextmanager

import gguf
import numpy as np
import onnx
import pytest
from safetensors.torch import load_file, save_file

import weightpack
from support import assert_same, damage, unavailable, weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can mount")


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    return tmp_path / "raw"


@contextmanager
def mounted(raw, spoil=lambda packed: None):
    packed, shown = raw.with_name("packed"), raw.with_name("shown")
    weightpack.compress(raw, packed)
    spoil(packed)
    command = [sys.executable, "-m", "weightpack", "mount", packed, shown]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as mount:
        if "mounted" not in mount.stdout.readline():
            message = mount.stderr.read()
            assert "FUSE cannot mount" in message
            pytest.skip(message)
        try:
            yield shown
        finally:
            mount.terminate()
    assert (mount.returncode, shown.exists()) == (0, False)


def random(*shape, seed):
    return np.random.default_rng(seed).normal(0, 0.2, shape).astype(np.float32)


def test_files_can_be_mapped(raw):
    tensors = {"w": weights(2000, 1000)}
    save_file(tensors, raw / "m.safetensors")
    with mounted(raw) as shown, open(shown / "m.safetensors", "rb") as file:
        for access in mmap.ACCESS_READ, mmap.ACCESS_COPY:
            with mmap.mmap(file.fileno(), 0, access=access) as mapped:
                assert mapped[::-1] == (raw / "m.safetensors").read_bytes()[::-1]
        assert_same(load_file(shown / "m.safetensors"), tensors)


def test_a_damaged_chunk_of_a_mapped_file_is_a_bus_error(raw):
    save_file({"w": weights(2000, 1000)}, raw / "m.safetensors")
    program = "import mmap, os, sys; mmap.mmap(os.open(sys.argv[1], 0), 0, prot=mmap.PROT_READ)[:]"
    with mounted(raw, lambda packed: damage(packed / "m.safetensors.wpk")) as shown:
        done = subprocess.run([sys.executable, "-c", program, shown / "m.safetensors"], cwd=raw, check=False)
    assert done.returncode == -7


def test_onnxruntime_gives_the_same_outputs(raw):
    import onnxruntime

    value = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMul", ["x", "w"], ["y"])],
        "product",
        [value("x", onnx.TensorProto.FLOAT, [1, 700])],
        [value("y", onnx.TensorProto.FLOAT, [1, 900])],
        [onnx.numpy_helper.from_array(random(700, 900, seed=0), "w")],
    )
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)])
    onnx.save(model, raw / "whole.onnx")
    onnx.save(model, raw / "split.onnx", save_as_external_data=True, location="split.onnx.data")

    def run(path):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return session.run(None, {"x": random(1, 700, seed=1)})[0]

    with mounted(raw) as shown:
        for name in "whole.onnx", "split.onnx":
            assert_same(run(shown / name), run(raw / name))


def write_llama(path, width=256):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(64)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3] + [6] * 256)
    matrices = {"token_embd": len(tokens), "output": len(tokens)}
    for name in "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down":
        matrices[f"blk.0.{name}"] = width
    for seed, (name, rows) in enumerate(matrices.items()):
        writer.add_tensor(f"{name}.weight", random(rows, width, seed=seed).astype(np.float16))
    for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_llama_cpp_computes_the_same(raw):
    if shutil.which("llama-completion") is None:
        unavailable("llama.cpp is not installed")
    write_llama(raw / "m.gguf")

    def complete(path, *flags):
        """The tokens and the attention cache. What it prints can lose its end when the machine is busy."""
        state = raw.with_name("state")
        state.unlink(missing_ok=True)
        options = [
            "-p",
            "to be",
            "-n",
            "16",
            "--temp",
            "0",
            "-t",
            "1",
            "--prompt-cache-all",
            "--prompt-cache",
        ]
        command = ["llama-completion", "-m", path, *options, state, *flags]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        return state.read_bytes()

    wanted = complete(raw / "m.gguf")
    assert len(set(wanted)) > 200
    with mounted(raw) as shown:
        assert complete(shown / "m.gguf") == complete(shown / "m.gguf", "--no-mmap") == wanted
