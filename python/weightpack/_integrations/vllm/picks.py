"""Spreading or sorting the tokens' picks of experts, and adding up the results, in one launch each.

The picks are a vector with the same number for each token in turn. A pick of -1 has no expert on this GPU.
"""

import torch
from vllm.triton_utils import tl, triton


@triton.jit  # type: ignore[untyped-decorator]
def _spread_picks(  # type: ignore[no-untyped-def]
    picks, rows, experts, expert_map, hidden, width, top_k: tl.constexpr, block: tl.constexpr
):
    number = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) == 0:
        pick = tl.load(experts + number).to(tl.int64)
        if expert_map is not None:
            pick = tl.load(expert_map + pick, mask=pick >= 0, other=-1).to(tl.int64)
        tl.store(picks + number, pick)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    row = tl.load(hidden + number // top_k * width + columns, mask=columns < width)
    tl.store(rows + number * width + columns, row, mask=columns < width)


def spread_picks(
    experts: torch.Tensor, expert_map: torch.Tensor | None, hidden: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the picks, given each token's experts and their places on this GPU, and each pick's token."""
    count, width = experts.numel(), hidden.shape[1]
    picks, rows = experts.new_empty(count, dtype=torch.int64), hidden.new_empty(count, width)
    operands = experts.contiguous(), expert_map, hidden.contiguous()
    _spread_picks[(count, triton.cdiv(width, 1024))](picks, rows, *operands, width, experts.shape[1], 1024)
    return picks, rows


@triton.jit  # type: ignore[untyped-decorator]
def _sort_picks(  # type: ignore[no-untyped-def]
    picks, places, tokens, ends, count, top_k, experts, block: tl.constexpr
):
    """Each program places the picks of one expert, and the last those of -1."""
    expert = tl.program_id(0)
    end = 0
    for start in range(0, count, block):
        keys = tl.load(
            picks + start + tl.arange(0, block), mask=start + tl.arange(0, block) < count, other=-1
        )
        end += tl.sum(((keys >= 0) & (keys < expert)).to(tl.int32), 0)
    for start in range(0, count, block):
        numbers = start + tl.arange(0, block)
        keys = tl.load(picks + numbers, mask=numbers < count, other=-1)
        is_own = (tl.where(keys < 0, experts, keys) == expert) & (numbers < count)
        place = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + numbers, place, mask=is_own)
        tl.store(tokens + place, numbers // top_k, mask=is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    tl.store(ends + expert, end)


def sort_picks(
    picks: torch.Tensor, experts: int, top_k: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns each pick's place in the order of the experts, each place's token, and each expert's end."""
    places, tokens = torch.empty_like(picks), torch.empty_like(picks)
    ends = picks.new_empty(experts + 1, dtype=torch.int32)
    _sort_picks[(experts + 1,)](picks, places, tokens, ends, len(picks), top_k, experts, 1024)
    return places, tokens, ends[:experts]


@triton.jit  # type: ignore[untyped-decorator]
def _sum_picks(  # type: ignore[no-untyped-def]
    out, results, picks, places, scales, biases, width, top_k: tl.constexpr, block: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for k in tl.static_range(top_k):
        pick = token * top_k + k
        place = pick
        if places is not None:
            place = tl.load(places + pick)
        # The result of an expert that is on another GPU has not been written.
        expert = tl.load(picks + pick)
        is_written = (columns < width) & (expert >= 0)
        result = tl.load(results + place * width + columns, mask=is_written, other=0.0).to(tl.float32)
        if biases is not None:
            result += tl.load(biases + expert * width + columns, mask=is_written, other=0.0).to(tl.float32)
        if scales is not None:
            result *= tl.load(scales + pick).to(tl.float32)
        total += result
    tl.store(out + token * width + columns, total.to(out.dtype.element_ty), mask=columns < width)


def sum_picks(
    out: torch.Tensor,
    results: torch.Tensor,
    picks: torch.Tensor,
    places: torch.Tensor | None,
    scales: torch.Tensor | None,
    biases: torch.Tensor | None,
) -> None:
    """Adds up each token's results in float32. They are at `places`, or else in the order of the picks."""
    tokens, width = out.shape
    grid = (tokens, triton.cdiv(width, 512))
    _sum_picks[grid](out, results, picks, places, scales, biases, width, len(picks) // tokens, 512)
