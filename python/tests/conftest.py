import subprocess
import sys

import pytest

from stores import azurite, bucket, fence, minio, relay  # noqa: F401
from support import ROOT, needs_gpu, weights
from weightpack.torch import save_file

fence()


@pytest.fixture(autouse=True, scope="session")
def state_home(tmp_path_factory):
    """Notes of distant differences stay out of the developer's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["model.safetensors.wpk", "model.safetensors"])
def either_path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors.wpk"


@pytest.fixture
def saved(path):
    """The tensors that are now in `path`."""
    tensors = {"big": weights(1024, 768), "bias": weights(768, seed=1).float(), "step": weights().long()}
    save_file(tensors, path, {"format": "pt"})
    return tensors


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Ordinary but awkward checkpoints, folders and bad downloads."""
    script = ROOT / "crates/weightpack-testkit/make_checkpoints.py"
    folder = tmp_path_factory.mktemp("corpus")
    subprocess.run([sys.executable, script, folder], check=True, capture_output=True)
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty mock of the Hub, and an empty cache."""
    import huggingface_hub.constants

    import mock_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    # transformers would ask a service to convert each repository that has only pickles.
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")
    with mock_hub.serving() as hub:
        yield hub
