"""Write small PyTorch, NumPy, GGUF and ONNX files as seeds for the target `file`."""

from pathlib import Path

import gguf
import numpy as np
import torch

FOLDER = Path(__file__).parent / "corpus/file"


def main() -> None:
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
    np.savez_compressed(FOLDER / "deflated.npz", a=weight.numpy())

    writer = gguf.GGUFWriter(FOLDER / "model.gguf", "llama")
    writer.add_array("words", ["a", "b"])
    writer.add_tensor("plain", weight.numpy())
    kind = gguf.GGMLQuantizationType.Q4_0
    writer.add_tensor("blocks", gguf.quantize(np.ones((2, 32), np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
