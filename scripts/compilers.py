"""NVIDIA's compilers, from the wheels that requirements-kernels.txt pins. They need no GPU."""

import ctypes
import functools
import importlib.metadata
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

REQUIREMENTS = Path(__file__).resolve().parent / "requirements-kernels.txt"
VERSIONS = dict(line.split("==") for line in REQUIREMENTS.read_text().split())
NVRTC, PTXAS, FATBIN = "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvcc-cu12", "nvidia-nvfatbin-cu12"


def _in_wheel(name: str, path: str) -> Path:
    wheel = next(iter(importlib.metadata.distributions(name=name)), None)
    if wheel is None or wheel.version != VERSIONS[name]:
        sys.exit(f"{name} {VERSIONS[name]} is missing: pip install -r {REQUIREMENTS}")
    return Path(str(wheel.locate_file(path)))


def _c_strings(texts: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    """Open the compiler, after the built-ins library that it looks for by name."""
    folder = _in_wheel(NVRTC, "nvidia/cuda_nvrtc/lib")
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def compile_ptx(source: Path, flags: Sequence[str]) -> str:
    """Return the PTX of one .cu file, or exit if there is any warning."""
    nvrtc, program = _nvrtc(), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)

    def text(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.value.decode()

    options = _c_strings([*flags, f"-I{source.parent}"])
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0 or text("ProgramLog").strip():
        sys.exit(text("ProgramLog"))
    return text("PTX")


def _cubin(ptx: Path, architecture: str) -> bytes:
    ptxas = _in_wheel(PTXAS, "nvidia/cuda_nvcc/bin/ptxas")
    # It would warn that some launch bounds ask for more blocks than the smaller GPUs hold.
    options = [f"--gpu-name=sm_{architecture}", "--disable-warnings"]
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "cubin")
        subprocess.run([ptxas, *options, ptx, "-o", cubin], check=True)
        return cubin.read_bytes()


def assemble(ptx: Path, architectures: Sequence[str]) -> bytes:
    """Return a fatbin with the PTX's machine code for each architecture."""
    library = ctypes.CDLL(str(_in_wheel(FATBIN, "nvidia/nvfatbin/lib/libnvfatbin.so.12")))

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(library, function)(*arguments):
            sys.exit(f"{function} failed with status {status} for {ptx}")

    # The modes that compress more need a driver from CUDA 12.4 or later.
    options = _c_strings(["-compress-all", "-compress-mode=speed"])
    fatbin, size = ctypes.c_void_p(), ctypes.c_size_t()
    call("nvFatbinCreate", ctypes.byref(fatbin), options, ctypes.c_size_t(len(options)))
    for architecture in architectures:
        cubin = _cubin(ptx, architecture)
        names = architecture.encode(), ptx.stem.encode()
        call("nvFatbinAddCubin", fatbin, cubin, ctypes.c_size_t(len(cubin)), *names)
    call("nvFatbinSize", fatbin, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    call("nvFatbinGet", fatbin, buffer)
    return buffer.raw
