"""Time products from tiles beside cuBLAS on raw bf16, under CUDA graphs, and check each against float64."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from harness import Setup
from weightpack._native import Placer, ResidentTensor

Call = Callable[[], object]

# The merged matrices of one layer: queries, keys and values; the output; gate and up; down.
LAYERS = {
    "Llama 3 8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Qwen3 32B": [(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)],
    "Llama 3.2 1B": [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)],
    "Qwen2.5 1.5B": [(2048, 1536), (1536, 1536), (17920, 1536), (1536, 8960)],
}
TOKENS = [1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096, 8192]
# Qwen3 30B-A3B's experts: gate and up, then down.
EXPERTS, ACTIVE, EXPERT_SHAPES = 128, 8, [(1536, 2048), (2048, 768)]
# Of each layer. Any one copy is larger than the L2 cache already.
COPIES = 2
# Outputs that are compared with float64.
CHECKED_TOKENS = 256


class Matrix(NamedTuple):
    raw: torch.Tensor
    tiles: ResidentTensor


def span(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.nbytes


def stream() -> int:
    return torch.cuda.current_stream().cuda_stream


def matrices_of(setup: Setup, shapes: Sequence[Sequence[int]]) -> list[Matrix]:
    placer = Placer(torch.cuda.current_device())
    matrices = []
    for raw in setup.weights({str(n): shape for n, shape in enumerate(list(shapes) * COPIES)}).values():
        tiles = placer.tile(span(raw), raw.shape, stream())
        if tiles is None:
            raise RuntimeError("the sample has too many outliers for tiles")
        matrices.append(Matrix(raw, tiles))
    return matrices


def microseconds(variants: Sequence[Sequence[Call]], rounds: int) -> list[float]:
    """The median time of each list of calls, for one copy. The lists take turns, so they share the heat."""
    graphs = []
    for calls in variants:
        for call in calls:
            call()
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin()
        for call in calls:
            call()
        graphs[-1].capture_end()
    times: list[list[float]] = [[] for _ in graphs]
    for _ in range(rounds):
        for graph, found in zip(graphs, times, strict=True):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()
            start.record()
            graph.replay()
            graph.replay()
            end.record()
            end.synchronize()
            found.append(start.elapsed_time(end) * 1e3 / 2 / COPIES)
    return [statistics.median(found) for found in times]


def error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found[: len(exact)].double() - exact).norm() / exact.norm())


def operands(
    input: torch.Tensor, out: torch.Tensor
) -> tuple[tuple[int, int], None, tuple[int, int], tuple[int, int]]:
    return span(input), None, span(out), (0, 0)


def compare_layer(matrices: list[Matrix], tokens: int, rounds: int) -> None:
    cublas: list[Call] = []
    fused: list[Call] = []
    unpacking: list[Call] = []
    error_ratios = []
    # The calls hold only addresses.
    kept = []
    buffer = matrices[0].raw.new_empty(max(matrix.raw.numel() for matrix in matrices))
    for raw, tiles in matrices:
        input = torch.randn(tokens, raw.shape[1], dtype=raw.dtype, device=raw.device)
        out = input.new_empty(tokens, len(raw))
        unpacked = buffer[: raw.numel()].view_as(raw)
        kept.append((input, out))
        cublas.append(partial(torch.mm, input, raw.T, out=out))
        fused.append(partial(tiles.multiply, operands(input, out), stream()))
        unpacking.append(partial(tiles.decode, span(unpacked), stream()))
        unpacking.append(partial(torch.mm, input, unpacked.T, out=out))

        exact = input[:CHECKED_TOKENS].double() @ raw.double().T
        cublas[-1]()
        peer_error = error(out, exact)
        out.fill_(float("nan"))
        fused[-1]()
        error_ratios.append(error(out, exact) / peer_error)
        if not (error_ratios[-1] < 1.05 and out.isfinite().all()):
            raise RuntimeError(f"the product of {tuple(raw.shape)} with {tokens} tokens is wrong")

    # In a model another kernel runs between two products, which stops them from overlapping.
    other = partial(torch.ones(4096, device=buffer.device).mul_, 1.0)
    apart = [[call for product in calls for call in (product, other)] for calls in (cublas, fused)]
    peer, ours, unpacked_first, peer_apart, ours_apart = microseconds(
        [cublas, fused, unpacking, *apart], rounds
    )
    print(
        f"{tokens:6} {peer:9.1f} {ours:9.1f} {peer / ours:7.2f} {peer_apart / ours_apart:7.2f}"
        f" {peer / unpacked_first:9.2f} {max(error_ratios):8.4f}"
    )


def describe_tiles(setup: Setup, matrices: list[Matrix]) -> None:
    raw_len = sum(matrix.raw.nbytes for matrix in matrices)
    tiled_len = sum(matrix.tiles.tiled_len or 0 for matrix in matrices)
    outs = [torch.empty_like(matrix.raw) for matrix in matrices]
    pairs = list(zip(matrices, outs, strict=True))
    copies = [partial(out.copy_, matrix.raw) for matrix, out in pairs]
    unpacks = [partial(matrix.tiles.decode, span(out), stream()) for matrix, out in pairs]
    copying, unpacking = microseconds([copies, unpacks], setup.repeats)
    for (matrix, out), unpack in zip(pairs, unpacks, strict=True):
        out.zero_()
        unpack()
        if not torch.equal(out.view(torch.int16), matrix.raw.view(torch.int16)):
            raise RuntimeError("unpacked tiles differ from the weights")
    placer = Placer(torch.cuda.current_device())
    packing = setup.seconds(lambda: [placer.tile(span(raw), raw.shape, stream()) for raw, _ in matrices])
    rate = raw_len / COPIES / 1e3
    print(
        f"{tiled_len / raw_len:.2%} of bf16. GB/s: packing {raw_len / packing / 1e9:.0f},"
        f" unpacking {rate / unpacking:.0f}, a copy of the raw weights {rate / copying:.0f}"
    )


def compare_experts(stacks: list[Matrix], tokens: int, rounds: int) -> None:
    pytorch: list[Call] = []
    grouped: list[Call] = []
    picked: list[Call] = []
    kept = []
    for raw, tiles in stacks:
        picks = torch.rand(tokens, EXPERTS, device=raw.device).topk(ACTIVE).indices.flatten().sort().values
        ends = torch.bincount(picks, minlength=EXPERTS).cumsum(0).int()
        input = torch.randn(len(picks), raw.shape[2], dtype=raw.dtype, device=raw.device)
        out = input.new_empty(len(picks), raw.shape[1])
        kept.append((picks, ends, input, out))
        pytorch.append(partial(torch._grouped_mm, input, raw.mT, offs=ends))
        grouped.append(partial(tiles.multiply_grouped, span(ends), operands(input, out), stream()))
        picked.append(partial(tiles.multiply_picked, span(picks), operands(input, out), stream()))
        wanted = torch._grouped_mm(input, raw.mT, offs=ends).double()
        for call in grouped[-1], picked[-1]:
            out.fill_(float("nan"))
            call()
            if not error(out, wanted) < 2**-9:
                raise RuntimeError(f"the experts' product with {tokens} tokens is wrong")
    peer, ours, ours_picked = microseconds([pytorch, grouped, picked], rounds)
    print(f"{tokens:6} {peer:9.1f} {ours:9.1f} {peer / ours:7.2f} {peer / ours_picked:7.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a file of raw bf16 weights, a few MiB or more")
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    setup = Setup(arguments.sample, "cuda:0", 0, arguments.repeats)
    print(setup.describe())
    torch.cuda.set_stream(torch.cuda.Stream())
    for name, shapes in LAYERS.items():
        matrices = matrices_of(setup, shapes)
        print(f"\nA layer of {name}. ", end="")
        describe_tiles(setup, matrices)
        print("tokens cuBLAS us  tiles us   times   apart unpacking    error")
        for tokens in arguments.tokens:
            # The GPU slows down when it has drawn its full power, so each row starts rested.
            time.sleep(0.1)
            compare_layer(matrices, tokens, setup.repeats)
    stacks = matrices_of(setup, [(EXPERTS, *shape) for shape in EXPERT_SHAPES])
    print(f"\n{EXPERTS} experts, {ACTIVE} active\ntokens PyTorch us tiles us   times  picked")
    for tokens in 1, 32, 512, 4096:
        compare_experts(stacks, tokens, setup.repeats)


if __name__ == "__main__":
    main()
