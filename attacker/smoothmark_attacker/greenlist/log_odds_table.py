"""A sparse table of green-list log odds, for schemes whose list depends on the context."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

ContextKey = tuple[int, ...]


class LogOddsTable(dict[ContextKey, dict[int, float]]):
    """Maps a context, and then a token id, to log odds that the token is green."""

    @classmethod
    def from_rows(cls, rows: Iterable[tuple[Any, ...]]) -> Self:
        table = cls()
        for *context, token_id, log_odds in rows:
            table.setdefault(tuple(context), {})[token_id] = log_odds
        return table

    def to_rows(self) -> list[tuple[Any, ...]]:
        """Return one `(*context, token_id, log_odds)` tuple per entry."""
        return [(*context, *entry) for context, entries in self.items() for entry in entries.items()]

    def get_log_odds(self, context: ContextKey, token_ids: np.ndarray, default: float = np.nan) -> np.ndarray:
        entries = self.get(context, {})
        return np.array([entries.get(token_id, default) for token_id in token_ids.tolist()])

    def set_log_odds(self, context: ContextKey, token_ids: np.ndarray, log_odds: np.ndarray) -> None:
        self.setdefault(context, {}).update(zip(token_ids.tolist(), log_odds.tolist(), strict=True))
