"""The top-p cutoff on a GPU. Each pass tests three limits, which divides the search interval by four."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE, WARP_COUNT = 8192, 16


def find_cutoffs(weights: Tensor, top_p: Tensor) -> Tensor:
    """Return the minimum weight in each row's nucleus, [batch]. `weights` is float32, [batch, vocab_size]."""
    cutoffs = weights.new_empty(len(weights))
    with torch.cuda.device_of(weights):
        _find_cutoffs[(len(weights),)](weights, top_p, cutoffs, weights.shape[1], BLOCK_SIZE, num_warps=WARP_COUNT)
    return cutoffs


@triton.jit
def _sum_up_to(weights, vocab_size, first_limit, second_limit, third_limit, BLOCK: tl.constexpr):
    """Return the mass of the weights whose bit patterns are at most each limit."""
    first, second, third = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < vocab_size:
        offsets = start + tl.arange(0, BLOCK)
        values = tl.load(weights + offsets, offsets < vocab_size, 0.0)
        bits = values.to(tl.int32, bitcast=True)
        first += tl.where(bits <= first_limit, values, 0.0)
        second += tl.where(bits <= second_limit, values, 0.0)
        third += tl.where(bits <= third_limit, values, 0.0)
        start += BLOCK
    return tl.sum(first), tl.sum(second), tl.sum(third)


@triton.jit
def _find_cutoffs(weights, top_p, cutoffs, vocab_size, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    weights += row.to(tl.int64) * vocab_size
    total_mass, _, _ = _sum_up_to(weights, vocab_size, 0x7F800000, 0, 0, BLOCK)
    tail_mass = total_mass * (1 - tl.load(top_p + row))
    low = (tail_mass / (2 * vocab_size)).to(tl.int32, bitcast=True)
    high = total_mass.to(tl.int32, bitcast=True)
    while low < high:
        second = low + (high - low) // 2
        first, third = low + (second - low) // 2, second + (high - second) // 2
        first_mass, second_mass, third_mass = _sum_up_to(weights, vocab_size, first, second, third, BLOCK)
        # The comparison with `total_mass` retains the top token.
        if (first_mass > tail_mass) | (first_mass >= total_mass):
            high = first
        elif (second_mass > tail_mass) | (second_mass >= total_mass):
            low, high = first + 1, second
        elif (third_mass > tail_mass) | (third_mass >= total_mass):
            low, high = second + 1, third
        else:
            low = third + 1
    tl.store(cutoffs + row, low.to(tl.float32, bitcast=True))
