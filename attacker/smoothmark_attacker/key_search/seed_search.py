"""The exhaustive search over 32-bit seeds on all cores, with its progress checkpointed in the replay cache."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from smoothmark_attacker.client.replay_cache import ReplayCache
from smoothmark_attacker.key_search.constructions import SEED_COUNT
from smoothmark_shared.progress import show_progress

SHORT_KEY_COUNT = 2**17  # These are tested on a few hundred tokens, in under a second.
SEEDS_PER_TASK = 2**21  # This takes about 50 ms on one core, so that Ctrl-C takes effect promptly.
SeedFilter = Callable[[np.ndarray], np.ndarray]  # From an array of uint32 values to the matching seeds.


class SeedSearch:
    def __init__(self, replay_cache: ReplayCache, max_seeds: int) -> None:
        self._replay_cache, self.limit = replay_cache, min(max_seeds, SEED_COUNT)
        self._tested_count, self._elapsed_seconds = 0, 0.0

    @property
    def estimated_total_seconds(self) -> float | None:
        """The time for all 2^32 seeds at the measured rate. The elapsed time itself would leak the key's index."""
        return round(self._elapsed_seconds * SEED_COUNT / self._tested_count, 1) if self._tested_count else None

    def iter_matching_seeds(self, name: str, seed_filter: SeedFilter) -> Iterator[int]:
        """Yield the matches among the values below `limit`, in order, resuming from the checkpoint called `name`."""
        checkpoint_key, thread_count = f"searched {name}".encode(), torch.get_num_threads()
        start = int(self._replay_cache.get_response(checkpoint_key) or 0)
        with show_progress("Trying seeds", self.limit) as advance, ThreadPoolExecutor(thread_count) as pool:
            advance(start)
            while start < self.limit:
                start_time, stop = time.monotonic(), min(start + thread_count * SEEDS_PER_TASK, self.limit)
                chunks = np.array_split(build_seed_range(start, stop), thread_count)
                matches = np.concatenate(list(pool.map(seed_filter, chunks)))
                self._tested_count += stop - start
                self._elapsed_seconds += time.monotonic() - start_time
                yield from matches.tolist()
                # The checkpoint follows the yield, so that a run interrupted during verification finds the match again.
                self._replay_cache.store_response(checkpoint_key, b"%d" % stop, is_persistent=False)
                advance(stop - start)
                start = stop


def build_seed_range(start: int, stop: int) -> np.ndarray:
    return np.arange(stop - start, dtype=np.uint32) + np.uint32(start)
