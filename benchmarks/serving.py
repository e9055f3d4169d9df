"""vLLM with `--quantization weightpack`, beside the same vLLM on raw bf16, both with their default settings.

Each engine has a process of its own. They import vLLM side by side, and then have the GPU in turn.
"""

import argparse
import fcntl
import json
import os
import shutil
import subprocess
import sys
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

PROMPT_LEN, REPLY_LEN = 1024, 256
# `loader` is `--load-format weightpack`. It stops once it has loaded, since it then runs as `raw` does.
ENGINES = ("raw", "tiles", "loader")
PARTS = ("decoding", "requests", "sleep", "profile", "updates")

Results = dict[str, dict[str, float]]


def model_for(engine: str, arguments: argparse.Namespace) -> Path:
    is_plain = engine == "raw" and not arguments.packed_only
    return Path(
        arguments.folder, f"{arguments.shape}-{arguments.layers or 'all'}-{'plain' if is_plain else 'packed'}"
    )


def as_engine(arguments: argparse.Namespace) -> None:
    import serving_engine

    # The line is where to write the figures. There is none if the run has been given up.
    if not (output := sys.stdin.readline().strip()):
        return
    figures, status = serving_engine.Figures(), 0
    try:
        serving_engine.measure(arguments.engine, model_for(arguments.engine, arguments), arguments, figures)
    except Exception:
        traceback.print_exc()
        status = 1
    Path(output).write_text(json.dumps(figures))
    sys.stdout.flush()
    # vLLM's own shutdown would keep the next engine waiting.
    os._exit(status)


def print_table(shape: str, results: Results) -> None:
    """Each figure is followed by its ratio to raw."""
    print(f"| {shape} | {' | '.join(results)} |\n|{'---|' * (len(results) + 1)}")
    raw = results.get("raw", {})
    for name in {name: None for figures in results.values() for name in figures}:
        cells = [name]
        for figures in results.values():
            cell = f"{figures[name]:.3f}" if name in figures else ""
            is_compared = cell and figures is not raw and raw.get(name)
            cells.append(f"{cell} ({figures[name] / raw[name]:.3f})" if is_compared else cell)
        print(f"| {' | '.join(cells)} |")


def rows_to_plot(results: Results, counts: list[int]) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for engine, figures in results.items():
        for count in counts:
            if rate := figures.get(f"{count} at once, requests/s"):
                rows.append(
                    {"name": engine, "requests": count, "seconds": count / rate, "tokens": rate * REPLY_LEN}
                )
    return rows


def compare(arguments: argparse.Namespace, cleanup: ExitStack) -> None:
    processes = {}
    for engine in arguments.engines:
        command = [sys.executable, *sys.argv, "--engine", engine]
        processes[engine] = cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, text=True))
    from serving_models import config_of, write_model

    if arguments.lock:
        fcntl.flock(cleanup.enter_context(arguments.lock.open("a")), fcntl.LOCK_EX)
    for model in {model_for(engine, arguments) for engine in arguments.engines}:
        # That file is written last.
        if not (model / "config.json").exists():
            cleanup.callback(shutil.rmtree, model, ignore_errors=True)
            config = config_of(arguments.shape, arguments.layers)
            write_model(config, arguments.sample, model, is_packed=model.name.endswith("packed"))

    results: Results = {}
    for engine, process in processes.items():
        print(f"ENGINE {arguments.shape}, {engine}", flush=True)
        output = arguments.folder / f"figures-{process.pid}.json"
        process.communicate(f"{output}\n")
        with suppress(FileNotFoundError):
            results[engine] = json.loads(output.read_text())
            output.unlink()
    print_table(arguments.shape, results)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows_to_plot(results, arguments.requests)))
    if failed := [engine for engine, process in processes.items() if process.returncode]:
        sys.exit(f"These engines failed: {', '.join(failed)}")


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("sample", type=Path)
    options.add_argument("folder", type=Path, help="where the model is written, unless it is there already")
    options.add_argument("--shape", choices=["llama3-8b", "qwen3-32b", "qwen3-30b-a3b"], default="llama3-8b")
    options.add_argument("--layers", type=int, help="fewer than the shape has")
    options.add_argument(
        "--packed-only", action="store_true", help="raw too loads the packed model, to save room"
    )
    options.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    options.add_argument(
        "--parts", nargs="*", choices=PARTS, default=PARTS[:3], help="none stops after the load"
    )
    options.add_argument("--steps", type=int, default=64, help="the decoding steps to time")
    options.add_argument(
        "--requests", type=int, nargs="+", default=[1, 8, 32, 128, 512], help="how many at once"
    )
    options.add_argument("--lock", type=Path, help="a file by which several runs take turns")
    options.add_argument("--json", type=Path, help="where to write the rows for plot.py")
    options.add_argument("--engine", choices=ENGINES, help=argparse.SUPPRESS)
    return options


def main() -> None:
    arguments = parser().parse_args()
    if arguments.engine:
        as_engine(arguments)
    else:
        with ExitStack() as cleanup:
            compare(arguments, cleanup)


if __name__ == "__main__":
    main()
