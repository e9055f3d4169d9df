"""Write small files of other programs' formats, as seeds for the targets that read such."""

import io
import json
import tarfile
from pathlib import Path

import gguf
import numpy as np
import onnx
import torch

CORPUS = Path(__file__).parent / "corpus"
FOLDER = CORPUS / "file"
# The target supplies the pickles of the magic number and the version.
LEGACY_START = 21


def save(target: str, name: str, content: bytes) -> None:
    (CORPUS / target).mkdir(parents=True, exist_ok=True)
    (CORPUS / target / name).write_bytes(content)


def external_onnx() -> bytes:
    """A model with two tensors in the file `data`."""
    tensors = [onnx.numpy_helper.from_array(np.ones((2, 3), np.float32), name) for name in "ab"]
    for offset, tensor in zip((0, 64), tensors, strict=True):
        onnx.external_data_helper.set_external_data(tensor, "./data", offset, 24)
        tensor.ClearField("raw_data")
    return bytes(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], tensors)).SerializeToString())


def write_legacy_files() -> None:
    weight = torch.arange(24.0).view(4, 6)
    values = {
        "module": torch.nn.Linear(3, 2),
        "views": [weight.T, weight[1:, ::2]],
        "array": {"a": weight.numpy()},
    }
    for name, value in values.items():
        file = io.BytesIO()
        torch.save(value, file, _use_new_zipfile_serialization=False)
        save("legacy_torch", name, file.getvalue()[LEGACY_START:])


def tar(members: dict[str, bytes], form: int) -> bytes:
    file = io.BytesIO()
    archive = tarfile.open(fileobj=file, mode="w", format=form)  # noqa: SIM115
    for name, content in members.items():
        member = tarfile.TarInfo(name)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    # Closing it would pad it to 10 KiB.
    return file.getvalue() + bytes(512)


def write_tar_files() -> None:
    header = b'{"w":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}'
    plain = len(header).to_bytes(8, "little") + header + b"ab"
    members = {name: (FOLDER / name).read_bytes() for name in ("nested.pt", "rows.npy", "model.gguf")}
    save("tar", "several", tar(members, tarfile.USTAR_FORMAT))
    save("tar", "long", tar({"folder/" * 20 + "m.safetensors": plain}, tarfile.GNU_FORMAT))
    save("tar", "onnx", tar({"\u00e9/m.onnx": external_onnx(), "\u00e9/data": bytes(99)}, tarfile.PAX_FORMAT))
    save("tar", "nested", tar({"m.nemo": tar({"w": plain}, tarfile.GNU_FORMAT)}, tarfile.GNU_FORMAT))


def write_lists_of_files() -> None:
    """The first byte says what each is, and the names are those in the target's folder."""
    index = {"metadata": {}, "weight_map": {"a": "a.safetensors", "b": "./sub/b.safetensors", "c": "data"}}
    digest = {"size": 9, "hash": "0" * 32, "mode": 420}
    entries = [
        {"name": "a.safetensors", "kind": "archive", **digest},
        {"name": [100, 97, 116, 97], "kind": "copy", **digest},
        {"name": "sub", "kind": "folder", "hash": "0" * 32},
        {"name": "link", "kind": "link", "target": "../x"},
    ]
    save("folder", "index", b"\0" + json.dumps(index).encode())
    save("folder", "onnx", b"\1" + external_onnx())
    for count in 0, len(entries):
        manifest = {"mode": 493, "base": ["sub/b.safetensors.wpk"], "entries": entries[:count]}
        save("folder", f"manifest-{count}", b"\2" + json.dumps(manifest).encode())


def write_containers() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2))
    weight = torch.arange(24.0).view(4, 6)
    torch.save(model.state_dict(), FOLDER / "checked.pt")
    # With its checksum, a changed pickle would be refused before it is parsed.
    torch.serialization.set_crc32_options(False)
    torch.save(model, FOLDER / "module.pt")
    torch.save({"model": model.state_dict(), "views": [weight.T, weight[1:, ::2]]}, FOLDER / "nested.pt")
    torch.onnx.export(model, (torch.ones(1, 4),), FOLDER / "model.onnx", dynamo=False)

    np.save(FOLDER / "rows.npy", weight.numpy())
    np.savez(FOLDER / "stored.npz", a=weight.numpy().T, b=np.arange(5))
    np.savez(FOLDER / "many.npz", *weight.numpy().reshape(8, 3))
    np.savez_compressed(FOLDER / "deflated.npz", a=weight.numpy())

    writer = gguf.GGUFWriter(FOLDER / "model.gguf", "llama")
    writer.add_array("words", ["a", "b"])
    writer.add_tensor("plain", weight.numpy())
    kind = gguf.GGMLQuantizationType.Q4_0
    writer.add_tensor("blocks", gguf.quantize(np.ones((2, 32), np.float32), kind), raw_dtype=kind)
    writer.add_tensor("either", np.ones((8, 40), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write_containers()
    write_legacy_files()
    write_tar_files()
    write_lists_of_files()
