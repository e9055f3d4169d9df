"""A bf16 weight in the tile layout: products with it, and decoding only the parts that are needed.

Nothing here makes the host wait, and all memory comes from PyTorch's allocator, so a CUDA graph can capture
it all.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import linear, pad

from .._native import ResidentTensor
from .internals import current_stream, grouped_mm

# A slice of rows starts at a multiple of this, which suits both our tiles and those of cuBLAS.
_SLICE_ROWS = 256
# PyTorch's grouped product changes its kernel when the groups have more tokens than this on average.
_SMALL_GROUP = 128
# Up to this many tokens, sorting them by expert costs more than it saves.
_MAX_UNSORTED = 512
_NO_MEMORY = (0, 0)


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The address and length of a contiguous tensor."""
    return tensor.data_ptr(), tensor.nbytes


def divide_up(count: int, step: int) -> int:
    return -(-count // step)


class Tiling(NamedTuple):
    """The view of a weight's memory that its tiles hold: a matrix, or a stack of them."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    # Whether products may come straight from the tiles, and so round differently from the raw model's.
    is_fused: bool


class Tiles:
    def __init__(self, tensor: ResidentTensor, tiling: Tiling, numbers: torch.Tensor, slice_len: int) -> None:
        """`numbers` counts from zero on the GPU. `slice_len` is about the most bytes to decode for one
        product."""
        self.tiling = tiling
        self._tensor = tensor
        self._device = numbers.device
        self._rows, self._columns = tiling.shape[-2:]
        self._item_shape = tiling.shape[1:]
        self._is_stack_on_host = len(tiling.shape) == 3 and tensor.on_host
        self._is_contiguous = tiling.stride[-2:] == (self._columns, 1)
        self._numbers = numbers[: tiling.shape[0]]
        self._slice_len = slice_len

    def _empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self._device)

    def decode(self) -> torch.Tensor:
        """A new vector of its values, in the order of the raw weight's memory."""
        values = self._empty(*self.tiling.shape)
        self._tensor.decode(span(values), current_stream(self._device))
        return self._in_memory_order(values)

    def decode_matrices(self, start: int, stop: int) -> torch.Tensor:
        """As `decode`, for a range of a stack's matrices."""
        values = self._empty(stop - start, self._rows, self._columns)
        numbers = self._numbers[start:stop]
        self._tensor.gather(span(numbers), span(values), current_stream(self._device))
        return self._in_memory_order(values)

    def _in_memory_order(self, values: torch.Tensor) -> torch.Tensor:
        return values.view(-1) if self._is_contiguous else values.mT.reshape(-1)

    def checked(self, indices: torch.Tensor) -> torch.Tensor:
        """A copy as `int64`, none negative. PyTorch does the lookup, so a bad index fails in its own way."""
        # `take` costs less than indexing, but accepts less.
        if indices.dtype is torch.int64 and indices.device == self._device:
            return self._numbers.take(indices)
        return self._numbers[indices]

    def look_up(self, indices: torch.Tensor, counts_back: bool) -> torch.Tensor:
        """The rows of a matrix, or the matrices of a stack. With `counts_back`, an index may be negative."""
        if indices.device != self._device:
            indices = (
                self.checked(indices)
                if counts_back
                else torch.embedding(self._numbers[:, None], indices)[..., 0]
            )
        if indices.dtype is not torch.int64:
            indices = indices.long()
        if self._is_stack_on_host and indices.numel() > len(self._numbers):
            # Some are wanted several times, and each should cross the bus once.
            is_wanted = torch.zeros_like(self._numbers).index_fill_(0, self.checked(indices).reshape(-1), 1)
            stack = self._decode_routed(is_wanted.cumsum(0, dtype=torch.int32))
            return stack[indices] if counts_back else stack.index_select(0, indices)
        indices = indices.contiguous()
        out = indices.new_empty((*indices.shape, *self._item_shape), dtype=torch.bfloat16)
        self._tensor.look_up(span(indices), counts_back, span(out), current_stream(self._device))
        return out

    def multiply(self, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """`input @ matrix.T + bias`, for an input of any number of axes."""
        input = input.contiguous()
        if bias is not None:
            bias = bias.contiguous()
        out = input.new_empty((*input.shape[:-1], self._rows))
        if not self._fuse(input, out, bias):
            self._multiply_in_slices(input.view(-1, self._columns), bias, out.view(-1, self._rows))
        return out

    def _fuse(
        self,
        input: torch.Tensor,
        out: torch.Tensor,
        bias: torch.Tensor | None = None,
        ends: torch.Tensor | None = None,
        picks: torch.Tensor | None = None,
    ) -> bool:
        """Queues the fused product and returns true, unless it is better to decode first."""
        input_span = span(input)
        scratch_len = self._tensor.fused_scratch_len(input_span, input.numel() // self._columns)
        if scratch_len is None:
            return False
        scratch = input.new_empty((scratch_len,), dtype=torch.uint8) if scratch_len else None
        operands = (
            input_span,
            None if bias is None else span(bias),
            span(out),
            _NO_MEMORY if scratch is None else span(scratch),
        )
        stream = current_stream(self._device)
        if ends is not None:
            self._tensor.multiply_grouped(span(ends), operands, stream)
        elif picks is not None:
            self._tensor.multiply_picked(span(picks), operands, stream)
        else:
            self._tensor.multiply(operands, stream)
        return True

    def _multiply_in_slices(self, input: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        slices = divide_up(2 * self._rows * self._columns, self._slice_len)
        step = divide_up(self._rows, slices * _SLICE_ROWS) * _SLICE_ROWS
        buffer = self._empty(min(step, self._rows), self._columns)
        stream = current_stream(self._device)
        for start in range(0, self._rows, step):
            stop = min(start + step, self._rows)
            rows = buffer[: stop - start]
            self._tensor.decode_rows(start, stop, span(rows), stream)
            if bias is None:
                torch.mm(input, rows.t(), out=out[:, start:stop])
            else:
                torch.addmm(bias[start:stop], input, rows.t(), out=out[:, start:stop])

    def multiply_picked(self, input: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
        """Each row of the input times the transpose of its own matrix. The picks have been `checked`."""
        out = input.new_empty((len(input), self._rows))
        if len(picks) > _MAX_UNSORTED:
            picks, order = picks.sort(stable=True)
            ends = torch.searchsorted(picks, self._numbers, right=True, out_int32=True)
            out[order] = self.multiply_grouped(input[order], ends, transposes=True)
            return out
        if self._fuse(input.contiguous(), out, picks=picks.contiguous()):
            return out
        return torch.bmm(self.look_up(picks, counts_back=False), input.unsqueeze(-1)).squeeze(-1)

    def multiply_one(self, number: int, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """As `multiply`, with one matrix of a stack."""
        input = input.contiguous()
        out = input.new_empty((*input.shape[:-1], self._rows))
        ends = self._numbers.new_zeros(len(self._numbers), dtype=torch.int32)
        ends[number:].fill_(input.numel() // self._columns)
        biases = None if bias is None else bias.expand(len(ends), -1).contiguous()
        if self._fuse(input, out, biases, ends=ends):
            return out
        return linear(input, self.look_up(self._numbers[number], counts_back=False), bias)

    def multiply_grouped(self, input: torch.Tensor, ends: torch.Tensor, transposes: bool) -> torch.Tensor:
        """PyTorch's `grouped_mm` with the stack or, if `transposes`, with the transposes of its matrices."""
        ends = ends.contiguous()
        tokens = len(input)
        if self.tiling.is_fused and transposes:
            out = input.new_empty((tokens, self._rows))
            if self._fuse(input.contiguous(), out, ends=ends):
                return out
        # A slice gets enough matrices for PyTorch to choose the kernel that it would for the whole stack.
        step = max(self._slice_len // (2 * self._rows * self._columns), tokens // _SMALL_GROUP + 1)
        if step < len(ends):
            return self._multiply_grouped_in_slices(input, ends, transposes, step).contiguous()
        stack = self._decode_routed(ends)
        return grouped_mm(input, stack.mT if transposes else stack, ends).contiguous()

    def _decode_routed(self, ends: torch.Tensor) -> torch.Tensor:
        """The stack, in which only the matrices that have tokens are filled in."""
        stack = self._empty(*self.tiling.shape)
        self._tensor.decode_routed(span(ends), span(stack), current_stream(self._device))
        return stack

    def _multiply_grouped_in_slices(
        self, input: torch.Tensor, ends: torch.Tensor, transposes: bool, step: int
    ) -> torch.Tensor:
        """Decodes the matrices that have tokens, `step` at a time."""
        matrices = len(ends)
        slices = max(1, divide_up(min(len(input), matrices), step))
        # The numbers of those matrices. The places that are left over get a number that the kernel skips.
        routed_so_far = (ends > pad(ends[:-1], (1, 0))).cumsum(0)
        routed = torch.searchsorted(routed_so_far, torch.arange(1, slices * step + 1, device=self._device))
        bounds = pad(ends[routed.clamp(max=matrices - 1)], (1, 0))
        token_numbers = torch.arange(len(input), dtype=torch.int32, device=self._device)[:, None]
        are_earlier = (token_numbers < bounds[:-1:step, None, None]).unbind()

        # The first group always starts at token 0, so a spare matrix takes the tokens of earlier slices.
        buffer = self._empty(1 + step, self._rows, self._columns)
        stack = buffer.mT if transposes else buffer
        target = span(buffer[1:])
        stream = current_stream(self._device)
        out = None
        slice_ends = bounds.unfold(0, 1 + step, step).unbind()
        for numbers, group_ends, is_earlier in zip(routed.split(step), slice_ends, are_earlier, strict=True):
            self._tensor.gather(span(numbers), target, stream)
            product = grouped_mm(input, stack, group_ends)
            out = product if out is None else torch.where(is_earlier, out, product)
        assert out is not None
        return out
