"""Draw the manual's plots from the rows that `cpu.py`, `quality.py` and `serving.py` write with `--json`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

OURS, THEIRS = "#1f6fb4", "#c2552b"

Rows = list[dict[str, Any]]


def size_against_speed(rows: Rows) -> Any:
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
    for panel, way in zip(panels, ("encode", "decode"), strict=True):
        for row in rows:
            name = row["name"].removeprefix("weightpack, ")
            if "archive" not in name and name != row["name"]:
                continue
            place = row[way], 100 * row["size"]
            panel.plot(*place, "o", color=THEIRS if name == row["name"] else OURS)
            label, above = name.replace("whole archive", "weightpack"), not name.endswith("best")
            panel.annotate(
                label, place, xytext=(0, 6 if above else -13), textcoords="offset points", ha="center"
            )
        panel.set_xlabel(f"{way}, GB/s on one core")
        panel.margins(0.18, 0.12)
    panels[0].set_ylabel("size, % of the bf16 weights")
    return figure


def quality_against_bits(rows: Rows) -> Any:
    figure, panel = plt.subplots(figsize=(6, 3.8), layout="constrained")
    ours = [(row["bits"], row["kl"]) for row in rows if row["name"] == "weightpack"]
    panel.semilogy(*zip(*ours, strict=True), "o-", color=OURS, label="weightpack --bits")
    for row in rows:
        if row["name"] != "weightpack":
            panel.plot(row["bits"], row["kl"], "o", color=THEIRS)
            panel.annotate(
                row["name"], (row["bits"], row["kl"]), xytext=(0, 6), textcoords="offset points", ha="center"
            )
    panel.set(xlabel="bits for each weight", ylabel="KL divergence from the original")
    panel.legend(frameon=False)
    return figure


def throughput_against_latency(rows: Rows) -> Any:
    figure, panel = plt.subplots(figsize=(6, 3.8), layout="constrained")
    for name, label, color, rise in (
        ("tiles", "--quantization weightpack", OURS, 6),
        ("raw", "raw bf16", THEIRS, -13),
    ):
        points = {row["requests"]: (row["seconds"], row["tokens"]) for row in rows if row["name"] == name}
        panel.plot(*zip(*points.values(), strict=True), "o-", color=color, label=label)
        for requests, place in points.items():
            panel.annotate(
                requests, place, xytext=(-rise, rise), textcoords="offset points", ha="center", color=color
            )
    panel.set(xlabel="seconds until all of so many requests end", ylabel="tokens out a second", xscale="log")
    panel.set_xticks([2, 5, 10, 20], ["2", "5", "10", "20"])
    panel.minorticks_off()
    panel.margins(y=0.1)
    panel.legend(frameon=False, loc="lower right")
    return figure


def main() -> None:
    plots = {
        "cpu": size_against_speed,
        "quality": quality_against_bits,
        "serving": throughput_against_latency,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", choices=plots)
    parser.add_argument("rows", type=Path)
    parser.add_argument("output", type=Path, help="an .svg or .png file")
    args = parser.parse_args()
    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    )
    plots[args.plot](json.loads(args.rows.read_text())).savefig(args.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
