"""Runs each fenced block of Python or shell in the manual, alone in an empty folder.

- When a block fails for want of a file that it names, that file is made up, and the block starts again.
- Python may use `weightpack` and a small `model` without making them.
- A made-up folder stands for a model at `hf://`, and the CPU for a GPU that is not there.
- An option in brackets is given, unless its value is a placeholder in capitals.
- Commands that build, install, test or measure the project itself are left out.
"""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch

import made_up
import weightpack
from support import ROOT
from weightpack._integrations import transformers, view

FENCE = re.compile(r"^( *)```(python|py|sh|bash|shell|console)\b.*\n((?s:.*?))^\1```", re.MULTILINE)
ABOUT_THE_PROJECT = re.compile(
    r"(\w+=\S* +)*(cargo|git|maturin|pip|pytest|rustup|sudo|uv|python3? -m (pip|venv)|cd weightpack)( |$)"
    r"|(\w+=\S* +)*(python3? |cd |\./)?(benchmarks|crates|fuzz|python|scripts|target)/"
)
CANNOT_RUN = {r"\b(https?|s3|gs|az)://": "it needs a network", r"\bvllm\b": "it starts vLLM"}
ONLY_ON_A_GPU = re.compile(r"weightpack\.batch|cupy|fused=|gpu_budget=|\.cuda\b")


def commands(language, text):
    text = re.sub(r"\[(-[^]]*)]", lambda option: "" if re.search(" [A-Z]", option[1]) else option[1], text)
    lines = text.replace("\\\n", " ").splitlines()
    if language == "console":
        lines = [line[2:] for line in lines if line.startswith("$ ")]
    return "\n".join(
        line
        for line in lines
        if line.strip() and not line.startswith("#") and not ABOUT_THE_PROJECT.match(line)
    )


def blocks(page):
    text = page.read_text()
    for found in FENCE.finditer(text):
        is_python, code = found[2].startswith("py"), textwrap.dedent(found[3])
        line = text.count("\n", 0, found.start()) + 1
        if code := code if is_python else commands(found[2], code):
            yield pytest.param(run_python if is_python else run_shell, code, id=f"{page.name}:{line}")


def run_python(code):
    """Returns the complaint about a missing file, if there is one. So does `run_shell`."""
    try:
        with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
            # The real one would last into other tests.
            transformers.hooks.install()
            patch.setattr(weightpack, "enable", lambda: stack.enter_context(view.showing()))
            exec(compile(code, "<example>", "exec"), {"weightpack": weightpack, "model": made_up.model()})
    except OSError as error:
        return str(error)
    return None


def run_shell(code):
    start = f'set -e -o pipefail; weightpack() {{ {shlex.quote(sys.executable)} -m weightpack "$@"; }}\n'
    done = subprocess.run(
        ["bash", "-c", start + code],
        env=os.environ | {"HOME": os.getcwd()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    assert done.returncode == 0 or "No such file" in done.stderr, done.stderr
    return done.stderr if done.returncode else None


def for_this_machine(code):
    for pattern, reason in CANNOT_RUN.items():
        if re.search(pattern, re.sub(r"#.*", "", code)):
            pytest.skip(reason)
    gpus = torch.cuda.device_count()
    if not gpus:
        if ONLY_ON_A_GPU.search(code):
            pytest.skip("it needs a GPU")
        code = re.sub(r'resident="\w+"', 'resident="cpu"', code)
    code = re.sub(
        r"(?<![.\w])cuda(?::(\d+))?\b", lambda gpu: gpu[0] if int(gpu[1] or 0) < gpus else "cpu", code
    )
    return code.replace("hf://", "hub/")


def run_example(run, code, folder, monkeypatch):
    code, needed = for_this_machine(code), []
    words = {word.rstrip("/") for word in re.findall(r"\w[\w./@-]*", re.sub(r"#.*", "", code))}
    # A model that is no folder here is made up, and not fetched.
    monkeypatch.setattr("weightpack._integrations.pretrained._check_hub_id", lambda name, _: os.stat(name))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    while True:
        (attempt := folder / str(len(needed))).mkdir()
        monkeypatch.chdir(attempt)
        for name in needed:
            made_up.make(Path(name), has_base="base" in words)
        if (complaint := run(code)) is None:
            return
        named = [
            word
            for word in words - {*needed}
            if re.search(rf"""(^|[ '"]){re.escape(word)}/?['":]""", complaint) and not os.path.exists(word)
        ]
        assert named, complaint
        needed.append(max(named, key=lambda word: (word != "weightpack", len(word))))


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(("run", "code"), [block for page in PAGES for block in blocks(page)])
def test_example(run, code, tmp_path, monkeypatch):
    run_example(run, code, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("language", "code", "complaint"),
    [
        ("python", 'weightpack.verify("a.safetensors.wpk", quick=True)', "quick"),
        ("sh", "cargo build\nweightpack verify --quick a.safetensors.wpk\ntrue", "quick"),
        ("console", "$ weightpack compress a.safetensors -o a.safetensors\ndone", "is the source"),
    ],
)
def test_a_wrong_example_fails(language, code, complaint, tmp_path, monkeypatch):
    (page := tmp_path / "page.md").write_text(textwrap.indent(f"```{language}\n{code}\n```\n", "  "))
    (block,) = blocks(page)
    with pytest.raises((AssertionError, TypeError), match=complaint):
        run_example(*block.values, tmp_path, monkeypatch)
