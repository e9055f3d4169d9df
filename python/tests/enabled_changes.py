"""Under `weightpack run`, a program that changes a packed folder sees what it would see in the raw one."""

import os
import shutil
import stat
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest
import safetensors.torch
import torch

import weightpack
from support import assert_same, command, weights
from weightpack._integrations.view import hidden
from weightpack.torch import load_file, save, save_file

NEW = {"w": weights(9, 9, seed=9)}
LINKS = {
    "best.pt": "1.pt",
    "last.pt": "best.pt",
    "deep.pt": "sub/3.pt",
    "sub/up.pt": "../2.pt",
    "latest.safetensors": "model.safetensors",
}


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    root = tmp_path_factory.mktemp("forms")
    (folder := root / "raw/m").joinpath("sub").mkdir(parents=True)
    for seed, name in enumerate(["1.pt", "2.pt", "sub/3.pt", "ckpt-1"]):
        torch.save({"w": weights(9, 9, seed=seed)}, folder / name)
    save_file({"w": weights(9, 9)}, folder / "model.safetensors")
    for name in "1.pt", "model.safetensors":
        (folder / name).chmod(0o640)
    for name, target in LINKS.items():
        (folder / name).symlink_to(target)
    (root / "raw/outside.pt").symlink_to("m/1.pt")
    shutil.copytree(root / "raw", root / "packed", symlinks=True)
    command("compress", "--in-place", root / "packed/m")
    return root


def copy_of(source, target):
    with hidden():
        return shutil.copytree(source, target, symlinks=True)


def seen(folder):
    """All that a program can learn of each file."""
    found = {}
    for entry in os.scandir(folder):
        path = Path(entry)
        if entry.is_dir():
            found |= seen(path)
            continue
        facts = [entry.is_symlink(), entry.is_file(), entry.is_file(follow_symlinks=False), path.exists()]
        facts += [path.lstat().st_mode, path.lstat().st_size, os.path.relpath(path.resolve())]
        facts += [path.is_symlink() and os.readlink(path)]
        if path.exists():
            facts += [entry.stat().st_mode, entry.stat().st_size, os.access(path, os.W_OK), path.read_bytes()]
        found[str(path)] = facts
    return found


def outcome(program):
    try:
        return program()
    except (OSError, AttributeError) as error:
        return type(error), getattr(error, "errno", None)


def keep_the_best():
    for path in Path().glob("?.pt"):
        if path.resolve() != Path("last.pt").resolve():
            path.unlink()


def write_by_descriptor(flags):
    with open(os.open("best.pt", flags), "wb") as file:
        file.write(b"new")


def append():
    with open("last.pt", "ab") as file:
        file.write(b"more")


def in_turn(*steps):
    return lambda: [outcome(step) for step in steps]


PROGRAMS = {
    "look": lambda: (os.readlink(b"best.pt"), outcome(lambda: os.readlink("1.pt"))),
    "keep the best": keep_the_best,
    "save through links": lambda: torch.save(NEW, "last.pt"),
    "save from outside": lambda: torch.save(NEW, "../outside.pt"),
    "save over targets": in_turn(lambda: torch.save(NEW, "sub/3.pt"), lambda: torch.save(NEW, "1.pt")),
    "save after a failure": in_turn(lambda: torch.save(lambda: 1, "1.pt"), lambda: torch.save(NEW, "1.pt")),
    "append": append,
    "remove a link": lambda: os.remove("best.pt"),
    "point a link elsewhere": in_turn(
        lambda: os.symlink("2.pt", "best.pt"),
        lambda: os.remove("best.pt"),
        lambda: os.symlink("2.pt", "best.pt"),
    ),
    "rename a link": lambda: os.rename("best.pt", "first.pt"),
    "rename a target": lambda: os.rename("1.pt", "sub/1.pt"),
    "rename over a link": lambda: os.replace("2.pt", "best.pt"),
    "rename over a target": lambda: os.replace("2.pt", "1.pt"),
    "remove a target's folder": lambda: shutil.rmtree("sub"),
    "make a target's folder again": in_turn(
        lambda: shutil.rmtree("sub"),
        lambda: os.mkdir("sub"),
        lambda: torch.save(NEW, "sub/3.pt"),
        lambda: torch.load("deep.pt")["w"].tolist(),
    ),
    "copy with links": lambda: shutil.copytree(".", "../copy", symlinks=True),
    "chmod": lambda: os.chmod("last.pt", 0o600),
    "dates": in_turn(lambda: os.utime("best.pt", (5, 7)), lambda: os.path.getmtime("1.pt")),
    "touch": in_turn(Path("1.pt").touch, lambda: Path("2.pt").touch(exist_ok=False)),
    "hard link": in_turn(
        lambda: os.link("1.pt", "2.pt"),
        lambda: os.link("1.pt", "kept.pt"),
        lambda: os.path.samefile("1.pt", "kept.pt"),
    ),
    "truncate": lambda: os.truncate("best.pt", 10),
    "write at the start": lambda: write_by_descriptor(os.O_WRONLY),
    "write anew": lambda: write_by_descriptor(os.O_WRONLY | os.O_TRUNC),
    "follow no link": lambda: write_by_descriptor(os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW),
    "safetensors": lambda: safetensors.torch.save_file(NEW, "model.safetensors"),
    "our save": lambda: save_file(NEW, "model.safetensors").bytes,
    "our save over a link": lambda: save_file(NEW, "latest.safetensors").bytes,
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_leaves_what_it_would_in_the_raw_folder(forms, tmp_path, program):
    found = {}
    for form in "raw", "packed":
        with chdir(copy_of(forms / form, tmp_path / form) / "m"):
            found[form] = outcome(PROGRAMS[program]), seen("..")
    assert found["packed"] == found["raw"]


@pytest.fixture
def packed(forms, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(forms / "packed/m", tmp_path / "m"))


def test_links_lead_to_a_new_file_without_the_view(packed):
    for name in "sub/3.pt", "1.pt":
        torch.save(NEW, name)
    with hidden():
        for name in "deep.pt", "last.pt":
            assert_same(torch.load(name), NEW)
            assert not os.path.lexists(f"{name}.wpk")


@pytest.mark.filterwarnings("ignore::weightpack.WeightpackWarning")
def test_a_folder_verifies_and_restores_after_a_save_into_a_subfolder(tmp_path):
    (raw := tmp_path / "raw").joinpath("sub").mkdir(parents=True)
    for name in "sub/a.pt", "b.pt":
        torch.save({"w": weights(9, 9)}, raw / name)
    weightpack.compress(raw, folder := raw.with_name("packed"))
    torch.save(NEW, folder / "sub/a.pt")
    weightpack.verify(folder)
    weightpack.decompress(folder, restored := raw.with_name("restored"))
    assert_same(torch.load(restored / "sub/a.pt"), NEW)
    assert (restored / "b.pt").read_bytes() == (raw / "b.pt").read_bytes()


def test_what_writes_nothing_leaves_the_folder_packed(packed):
    with hidden():
        before = sorted(os.listdir())
    Path("best.pt").touch()
    os.chmod("1.pt", 0o600)
    with pytest.raises(ValueError, match="mode"), Path("best.pt").open("wr"):
        pass
    with pytest.raises(weightpack.ArgumentError):
        save_file(NEW, "model.safetensors", {"key": 1})
    with hidden():
        assert sorted(os.listdir()) == before
        assert stat.S_IMODE(os.stat("1.pt.wpk").st_mode) == 0o600


@contextmanager
def as_a_user():
    """Root may write any file."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_a_write_protected_original_stays(forms):
    # Only its owner can reach pytest's own folder.
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        folder = copy_of(forms / "packed/m", Path(root, "m"))
        folder.chmod(0o777)
        (file := folder / "1.pt").chmod(0o444)
        for write in lambda: file.open("wb"), lambda: file.open("r+b"), lambda: torch.save(NEW, file):
            with as_a_user(), pytest.raises(PermissionError):
                write()
        assert file.read_bytes() == (forms / "raw/m/1.pt").read_bytes()


def test_our_own_loaders_see_originals(packed):
    old = {"w": weights(9, 9)}
    for name in "model.safetensors", "latest.safetensors", "last.pt":
        assert_same(load_file(name), old)
        assert weightpack.safe_open(name, "pt").keys() == ["w"]
    assert_same(load_file(save(NEW, base="model.safetensors"), base="model.safetensors"), NEW)
