"""The permutations of torch's CPU generator, computed on a GPU.

One program per seed runs MT19937, whose recurrence allows 227 outputs at a time. The Fisher-Yates shuffle itself is not
run. Step k moves the entry at index k to its swap index, so an index ends with the entry that was at k, for the last
step k that targeted it. Following those steps backward gives each entry independently of the others.
"""

# mypy: allow-untyped-defs

from collections.abc import Callable
from functools import cache, wraps

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from smoothmark_shared.models.transfer import to_device

STATE_WORDS, TWIST_OFFSET = tl.constexpr(624), tl.constexpr(397)
CHUNK_STEPS, LANE_COUNT = tl.constexpr(624 - 397), tl.constexpr(256)
RING_WORDS = tl.constexpr(1024)  # A ring buffer holds the state, so that a chunk's writes do not overlap its reads.
BLOCK_SIZE = tl.constexpr(256)

BatchFunction = Callable[[np.ndarray, int, int, torch.device], Tensor]
_get_side_stream = cache(torch.cuda.Stream)


def _run_on_side_stream(function: BatchFunction) -> BatchFunction:
    """Permutations do not depend on the logits, so they are computed concurrently with the queued forward pass."""

    @wraps(function)
    def run_function(seeds: np.ndarray, size: int, count: int, device: torch.device) -> Tensor:
        if device.type != "cuda":
            return function(seeds, size, count, device)
        main_stream, side_stream = torch.cuda.current_stream(device), _get_side_stream(device)
        with torch.cuda.stream(side_stream):
            result = function(seeds, size, count, device)
        main_stream.wait_stream(side_stream)
        result.record_stream(main_stream)
        return result

    return run_function


@_run_on_side_stream
def compute_prefix_masks(seeds: np.ndarray, size: int, count: int, device: torch.device) -> Tensor:
    """Return whether each id is among the first `count` entries for each seed, uint8 of shape [seed_count, size]."""
    last_steps = torch.full((len(seeds), size), -1, dtype=torch.int32, device=device)
    masks = torch.ones(len(seeds), size, dtype=torch.uint8, device=device)
    _record_swaps[(len(seeds),)](*_allocate_states(seeds, device), last_steps, None, size, count, num_warps=8)
    _clear_suffix[triton.cdiv(size - count, BLOCK_SIZE.value), len(seeds)](last_steps, masks, size, count)
    return masks


@_run_on_side_stream
def compute_prefixes(seeds: np.ndarray, size: int, count: int, device: torch.device) -> Tensor:
    """Return the first `count` entries for each seed, int64 of shape [seed_count, count]."""
    last_steps, list_heads = (torch.full((len(seeds), size), -1, dtype=torch.int32, device=device) for _ in range(2))
    swap_indices, list_links = torch.empty_like(last_steps), torch.empty_like(last_steps)
    prefixes = torch.empty(len(seeds), count, dtype=torch.int64, device=device)
    grid = triton.cdiv(count, BLOCK_SIZE.value), len(seeds)
    _record_swaps[(len(seeds),)](*_allocate_states(seeds, device), last_steps, swap_indices, size, count, num_warps=8)
    _link_steps[grid](swap_indices, list_heads, list_links, size, count)
    _gather_prefix[grid](swap_indices, list_heads, list_links, last_steps, prefixes, size, count)
    return prefixes


def compute_memberships(seeds: Tensor, tokens: Tensor, size: int, count: int) -> Tensor:
    """Return whether each of `tokens` is among the first `count` entries for its seed, in the shape of `tokens`."""
    is_member = torch.empty(tokens.shape, dtype=torch.uint8, device=tokens.device)
    with torch.cuda.device_of(tokens):
        _trace_tokens[(seeds.numel(),)](
            *_allocate_states(seeds, tokens.device), tokens.contiguous(), is_member, size, count, num_warps=2
        )
    return is_member


def _allocate_states(seeds: np.ndarray | Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the low 32 bits of each seed on `device`, and an uninitialized ring buffer for each."""
    low_words = seeds.int().flatten() if isinstance(seeds, Tensor) else to_device(seeds.astype(np.int32), device)
    return low_words, low_words.new_empty(len(low_words), RING_WORDS.value)


@triton.jit
def _seed_state(seeds, states):
    """Initialize this program's MT19937 state, and return a pointer to it."""
    state = states + tl.program_id(0).to(tl.int64) * RING_WORDS
    word = tl.load(seeds + tl.program_id(0)).to(tl.uint32)
    for index in range(STATE_WORDS):
        tl.store(state + index, word)
        word = (word ^ (word >> 30)) * 1812433253 + tl.cast(index + 1, tl.uint32)
    tl.debug_barrier()
    return state


@triton.jit
def _generate_swaps(state, start, size, count):
    """Return the chunk of steps from `start`, their swap indices, and the mask of the lanes that hold a step."""
    steps = start + tl.arange(0, LANE_COUNT)
    is_step = steps < tl.minimum(start + CHUNK_STEPS, count)
    word = tl.load(state + (steps & (RING_WORDS - 1)), is_step, 0).to(tl.uint32)
    next_word = tl.load(state + ((steps + 1) & (RING_WORDS - 1)), is_step, 0).to(tl.uint32)
    offset_word = tl.load(state + ((steps + TWIST_OFFSET) & (RING_WORDS - 1)), is_step, 0).to(tl.uint32)
    word = offset_word ^ (((word & 0x80000000) | (next_word & 0x7FFFFFFF)) >> 1) ^ ((next_word & 1) * 0x9908B0DF)
    tl.store(state + ((steps + STATE_WORDS) & (RING_WORDS - 1)), word, is_step)
    tl.debug_barrier()  # The next chunk reads words that other threads wrote.
    word ^= word >> 11
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    word ^= word >> 18
    return steps, steps + (word % tl.maximum(size - steps, 1).to(tl.uint32)).to(tl.int32), is_step


@triton.jit
def _record_swaps(seeds, states, last_steps, swap_indices, size, count):
    """For each index, record the last earlier step that targets it. Also store `swap_indices`, unless it is None."""
    state, row_start = _seed_state(seeds, states), tl.program_id(0).to(tl.int64) * size
    start = 0
    while start < count:
        steps, targets, is_step = _generate_swaps(state, start, size, count)
        tl.atomic_max(last_steps + row_start + targets, steps, is_step & (targets != steps), sem="relaxed")
        if swap_indices is not None:
            tl.store(swap_indices + row_start + steps, targets, is_step)
        start += CHUNK_STEPS


@triton.jit
def _find_entries(last_steps, indices, mask):
    """Return the entry at each of `indices` after all earlier steps."""
    sources = tl.load(last_steps + indices, mask, -1)
    while tl.max(sources) >= 0:
        indices = tl.where(sources >= 0, sources, indices)
        sources = tl.load(last_steps + indices, sources >= 0, -1)
    return indices


@triton.jit
def _clear_suffix(last_steps, masks, size, count):
    row_start = tl.program_id(1).to(tl.int64) * size
    indices = count + tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    tl.store(masks + row_start + _find_entries(last_steps + row_start, indices, indices < size), 0, indices < size)


@triton.jit
def _link_steps(swap_indices, list_heads, list_links, size, count):
    """Build an unordered linked list of the steps that target each index."""
    row_start, steps = tl.program_id(1).to(tl.int64) * size, tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    targets = tl.load(swap_indices + row_start + steps, steps < count, 0)
    links = tl.atomic_xchg(list_heads + row_start + targets, steps, steps < count, sem="relaxed")
    tl.store(list_links + row_start + steps, links, steps < count)


@triton.jit
def _gather_prefix(swap_indices, list_heads, list_links, last_steps, prefixes, size, count):
    """A step selects the entry that the previous step with the same target moved there, or else the target itself."""
    row, steps = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    targets = tl.load(swap_indices + row * size + steps, steps < count, 0)
    nodes = tl.load(list_heads + row * size + targets, steps < count, -1)
    previous_steps = tl.full([BLOCK_SIZE], -1, tl.int32)
    while tl.max(nodes) >= 0:
        previous_steps = tl.where(nodes < steps, tl.maximum(previous_steps, nodes), previous_steps)
        nodes = tl.load(list_links + row * size + nodes, nodes >= 0, -1)
    entries = _find_entries(last_steps + row * size, previous_steps, previous_steps >= 0)
    tl.store(prefixes + row * count + steps, tl.where(previous_steps >= 0, entries, targets), steps < count)


@triton.jit
def _trace_tokens(seeds, states, tokens, is_member, size, count):
    """Trace one token through the swaps, and store whether any step selects it."""
    state, position = _seed_state(seeds, states), tl.load(tokens + tl.program_id(0)).to(tl.int32)
    is_selected = tl.zeros([LANE_COUNT], tl.int1)
    start = 0
    while start < count:
        steps, targets, is_step = _generate_swaps(state, start, size, count)
        is_selected |= is_step & (targets == position)
        start += CHUNK_STEPS
        while position < tl.minimum(start, count):  # The step at the token's index moves it to a later index.
            target = tl.sum(tl.where(steps == position, targets, 0))
            is_selected |= is_step & (steps > position) & (targets == target)
            position = tl.where(target == position, size, target)
    tl.store(is_member + tl.program_id(0), tl.max(is_selected.to(tl.int32)))
