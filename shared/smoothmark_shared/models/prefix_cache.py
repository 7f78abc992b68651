"""A trie that maps token prefixes to KV cache slots, one slot per token, with LRU eviction."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ROOT = -1
EVICTION_DIVISOR = 16  # At least 1/16 of the slots are evicted at once, because each eviction scans all slots.
MAX_DEFERRED_UPDATES = 256
FREE_SLOT_CLOCK = np.iinfo(np.int64).max  # The last use of a free slot, so that it is never evicted.

# A parent slot and a token id. Each assignment of a slot creates a new tuple, so `is` detects an eviction.
Edge = tuple[int, int]


class SlotPath:
    """The slots from the trie's root to one node. Appending takes amortized constant time."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.int64)
        self.length, self.last_slot = 0, ROOT
        self.last_edge: Edge | None = None

    @property
    def slots(self) -> np.ndarray:
        return self._buffer[: self.length]

    def write_tail(self, slots: list[int]) -> np.ndarray:
        """Return the path followed by `slots`, without advancing `length`."""
        if (end := self.length + len(slots)) > len(self._buffer):
            self._buffer = np.concatenate([self.slots, np.empty(2 * end - self.length, np.int64)])
        self._buffer[self.length : end] = slots
        return self._buffer[:end]

    def advance_end(self, count: int, edges: dict[int, Edge]) -> None:
        """Add the first `count` slots of the tail to the path."""
        if count:
            self.length += count
            self.last_slot = int(self._buffer[self.length - 1])
            self.last_edge = edges[self.last_slot]


class PendingSlot(NamedTuple):
    """The slot of a token whose id was still on the device. Its edge has a negative placeholder for the id."""

    slot: int
    edge: Edge
    position: int


class TokenSequence(list[int]):
    """Token ids that are only ever appended to. They remember their slots, so a decode step skips the traversal."""

    path: SlotPath | None = None
    pending_slot: PendingSlot | None = None


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear_slots()

    def clear_slots(self) -> None:
        self._children: dict[Edge, int] = {}
        self._edges: dict[int, Edge] = {}
        self._free_slots = list(range(self.capacity - 1, -1, -1))
        self._depth = np.zeros(self.capacity, np.int64)
        self._last_used = np.full(self.capacity, FREE_SLOT_CLOCK)
        # The last use of each recent path. Writing it to `_last_used` at every step would take time linear in length.
        self._deferred_uses: dict[SlotPath, int] = {}
        self._clock = 1

    def find_cached_slots(self, token_ids: Sequence[int], node: int = ROOT) -> list[int]:
        """Return the slots of the longest cached prefix of `token_ids`, starting at the trie node `node`."""
        slots: list[int] = []
        children = self._children
        for token_id in token_ids:
            if (child := children.get((node, token_id))) is None:
                break
            slots.append(node := child)
        return slots

    def allocate_slots(self, token_ids: Sequence[int], has_pending: bool = False) -> tuple[np.ndarray, int] | None:
        """Return the slot of every token and the number of tokens that were cached.

        `has_pending` adds a slot for one more token, whose id is not known yet. The slots are pinned until
        `release_slots`. Returns None if too few slots are unpinned.
        """
        path = self._resume_path(token_ids) if isinstance(token_ids, TokenSequence) else SlotPath()
        if matched_slots := self.find_cached_slots(token_ids[path.length :], path.last_slot):
            path.write_tail(matched_slots)
            path.advance_end(len(matched_slots), self._edges)
        self._deferred_uses[path], cached_count = self._clock, path.length
        if not self._ensure_free_slots(len(token_ids) + has_pending - cached_count):
            return None
        parent, new_slots = path.last_slot, []
        for depth in range(cached_count, len(token_ids) + has_pending):
            slot = self._free_slots.pop()
            edge = self._edges[slot] = (parent, token_ids[depth] if depth < len(token_ids) else ~slot)
            parent = self._children[edge] = slot
            self._depth[slot], self._last_used[slot] = depth, self._clock
            new_slots.append(slot)
        slots = path.write_tail(new_slots)
        path.advance_end(len(token_ids) - cached_count, self._edges)
        if has_pending and isinstance(token_ids, TokenSequence):
            token_ids.pending_slot = PendingSlot(parent, self._edges[parent], len(token_ids))
        return slots, cached_count

    def release_slots(self) -> None:
        """Unpin all allocated slots, so that they can be evicted."""
        self._clock += 1
        if len(self._deferred_uses) > MAX_DEFERRED_UPDATES:
            self._apply_deferred_uses()

    def _resume_path(self, sequence: TokenSequence) -> SlotPath:
        """Give the pending slot its token id, and return the sequence's path, which is empty after an eviction."""
        pending, sequence.pending_slot = sequence.pending_slot, None
        if pending and pending.position < len(sequence) and self._edges.get(pending.slot) is pending.edge:
            edge = (pending.edge[0], sequence[pending.position])
            if edge not in self._children:
                del self._children[pending.edge]
                self._children[edge], self._edges[pending.slot] = pending.slot, edge
        # Leaves are evicted first, so a path is intact if its last slot is.
        if sequence.path is None or self._edges.get(sequence.path.last_slot) is not sequence.path.last_edge:
            sequence.path = SlotPath()
        return sequence.path

    def _apply_deferred_uses(self) -> None:
        for path, clock in self._deferred_uses.items():
            self._last_used[path.slots] = np.maximum(self._last_used[path.slots], clock)
        self._deferred_uses.clear()

    def _ensure_free_slots(self, required_count: int) -> bool:
        if (missing_count := required_count - len(self._free_slots)) <= 0:
            return True
        self._apply_deferred_uses()
        evictable_slots = np.flatnonzero(self._last_used < self._clock)
        if missing_count > len(evictable_slots):
            return False
        count = min(len(evictable_slots), max(missing_count, self.capacity // EVICTION_DIVISOR))
        # A parent was used at least as recently as its children, so this order evicts leaves first.
        priorities = self._last_used[evictable_slots] * self.capacity - self._depth[evictable_slots]
        evicted_slots = np.sort(evictable_slots[np.argpartition(priorities, count - 1)[:count]])
        self._last_used[evicted_slots] = FREE_SLOT_CLOCK
        for slot in evicted_slots[::-1].tolist():
            del self._children[self._edges.pop(slot)]
            self._free_slots.append(slot)
        return True
