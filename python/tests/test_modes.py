"""The best mode, differences from a base, and lossy archives, from Python and the command line."""

import pytest
import torch

import weightpack
from support import command
from weightpack.torch import apply_file, load_file, save_file


def model(moved=0.0):
    generator = torch.Generator().manual_seed(1)
    weights = {}
    for layer in range(2):
        weight = torch.randn(700, 512, generator=generator) * torch.linspace(0.01, 0.05, 512)
        weights[f"layers.{layer}.weight"] = (
            weight + moved * torch.randn(700, 512, generator=generator)
        ).bfloat16()
    return weights


def same(found, expected):
    return found.keys() == expected.keys() and all(
        torch.equal(found[n].cpu(), expected[n].cpu()) for n in found
    )


def test_the_best_mode_is_smaller_and_exact(tmp_path, device):
    weights = {name: weight.to(device) for name, weight in model().items()}
    default = save_file(weights, tmp_path / "default.wpk")
    assert save_file(weights, tmp_path / "best.wpk", best=True).stored_bytes < 0.99 * default.stored_bytes
    assert same(load_file(tmp_path / "best.wpk", device), weights)
    with pytest.raises(weightpack.ArgumentError, match="need a packed file"):
        save_file(weights, tmp_path / "plain.safetensors", best=True)


def test_a_fine_tune_loads_over_its_base(tmp_path, device):
    base, path, tuned = tmp_path / "base.wpk", tmp_path / "tuned.wpk", model(0.001)
    save_file(model(), base)
    with pytest.raises(weightpack.ArgumentError, match="the output is the base"):
        save_file(tuned, base, base=base)
    report = save_file(tuned, path, base=base)
    assert report.stored_bytes < 0.45 * report.bytes
    assert report.bytes_from_base == 4 * 700 * 512
    assert same(load_file(path, device, base=base), tuned)
    with weightpack.safe_open(path, "pt", device, base=base) as file:
        assert torch.equal(file.get_slice("layers.1.weight")[5:9].cpu(), tuned["layers.1.weight"][5:9])
    assert same(load_file(path, device), tuned)
    with pytest.raises(weightpack.WrongBaseError, match=r"base\.wpk.*no base was given"):
        load_file(path.read_bytes(), device)

    held = load_file(base, device)
    held["layers.0.weight"] = held["layers.0.weight"].T.contiguous().T
    apply_file(held, path)
    assert same(held, tuned)
    with pytest.raises(weightpack.WrongBaseError, match="differs"):
        apply_file(held, path)
    assert same(held, tuned)


def test_a_lossy_archive_says_so(tmp_path, device):
    path, weights = tmp_path / "lossy.wpk", model()
    report = save_file(weights, path, bits=5)
    assert (report.loss.bits, report.loss.weights) == (5, 2 * 700 * 512)
    assert report.stored_bytes / report.bytes == pytest.approx(5 / 16, rel=0.01)
    with weightpack.safe_open(path, "pt", device) as file:
        assert "relative error" in file.metadata()["weightpack.lossy"]
        rounded = file.get_tensors()
    assert same(rounded, load_file(path))
    exact, found = (torch.cat([part[name].cpu().double() for name in weights]) for part in (weights, rounded))
    assert ((found - exact).norm() / exact.norm()).item() == pytest.approx(
        report.loss.relative_error, rel=1e-3
    )


def test_the_command_line_has_every_mode(tmp_path):
    base, tuned, packed, out = (
        tmp_path / name for name in ("base", "tuned.safetensors", "packed.wpk", "out")
    )
    base.mkdir()
    for number, (name, weight) in enumerate(model().items()):
        save_file({f"model.{name}": weight}, base / f"shard-{number}.safetensors")
    save_file(model(0.001), tuned)

    command("compress", tuned, "-o", packed, "--base", base, "--best")
    listing = command("info", packed).output
    assert "needs the base model" in listing
    assert "█ difference" in listing
    assert "█" * 40 in listing.partition("layers.*.weight")[0].splitlines()[-1]
    assert f"needs {base.resolve() / 'shard-0.safetensors'}" in listing
    base = base.rename(tmp_path / "moved")
    assert "shard-0.safetensors is missing" in command("info", packed).output
    refusal = command("decompress", packed, "-o", out, status=1)
    assert not out.exists()
    assert "no base was given" in refusal.errors
    command("verify", packed, "--base", base)
    command("decompress", packed, "-o", out, "--base", base)
    assert out.read_bytes() == tuned.read_bytes()

    done = command("compress", tuned, "-fo", packed, "--bits", 4)
    assert "relative error" in done.output + done.errors
    assert "lossy" in command("info", packed).output
    assert command("info", packed, "--json").json["files"][0]["loss"]["bits"] == 4
    done = command("decompress", packed, "-fo", out)
    assert "lossy" in done.output + done.errors
