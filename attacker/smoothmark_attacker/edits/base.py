"""The base class of edits, and the checkpoint from which an interrupted costly edit resumes."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from smoothmark_attacker.declarations import Goal
from smoothmark_shared.confusables import UNSPACED_SCRIPTS
from smoothmark_shared.settings import Settings
from smoothmark_shared.storage import translate_os_errors

if TYPE_CHECKING:
    from smoothmark_attacker.client.endpoint import Endpoint

# In a script without spaces, each character counts as a word.
WORD = re.compile(rf"([{UNSPACED_SCRIPTS}]|[^\s{UNSPACED_SCRIPTS}]+)")
MAX_LISTED_TEXTS = 20


class Checkpoint:
    """An append-only file of [key, rewritten text] lines. With `path` None, nothing is stored."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._results: dict[str, str] = {}
        for line in path.read_bytes().splitlines() if path and path.exists() else ():
            with suppress(ValueError, TypeError):  # A line that an interruption truncated is recomputed.
                key, text = json.loads(line)
                self._results[key] = text

    @staticmethod
    def compute_key(text: str, generator: np.random.Generator) -> str:
        """Return the key of a rewrite. Call this before the rewrite samples from `generator`."""
        return hashlib.sha256(ascii((text, generator.bit_generator.state)).encode()).hexdigest()

    def get_result(self, key: str) -> str | None:
        return self._results.get(key)

    def save_result(self, key: str, text: str) -> None:
        if self._path:
            with translate_os_errors(self._path), self._path.open("a", encoding="ascii") as file:
                file.write("\n" + json.dumps([key, text]))  # The newline terminates a truncated previous line.


class Edit:
    """A text transformation. Override `rewrite`, or `rewrite_all` to process the texts as a batch."""

    goal: ClassVar[Goal] = Goal.EDIT
    summary: ClassVar[str] = ""  # A description for reports.
    costly: ClassVar[bool] = False  # A costly edit takes seconds per text, so an audit runs it only on request.
    default_rate: ClassVar[float] = 0.1
    changed_fraction_at_rate_1: ClassVar[float] = 1  # The fraction of words that is expected to change.
    Options: ClassVar[type[Settings]] = Settings
    checkpoint = Checkpoint()  # It is backed by a file if a costly edit has an output directory.
    endpoint: "Endpoint | None" = None  # An endpoint that the edit may call, if the caller provides one.

    def __init__(self, rate: float, options: Any) -> None:
        self.rate, self.options = rate, options

    def rewrite(self, text: str, generator: np.random.Generator) -> str:
        raise NotImplementedError

    def rewrite_all(self, texts: Sequence[str], generators: Sequence[np.random.Generator]) -> list[str]:
        rewrite = self._rewrite_with_checkpoint if self.costly else self.rewrite
        return [rewrite(text, generator) for text, generator in zip(texts, generators, strict=True)]

    def _rewrite_with_checkpoint(self, text: str, generator: np.random.Generator) -> str:
        key = self.checkpoint.compute_key(text, generator)
        if (result := self.checkpoint.get_result(key)) is None:
            self.checkpoint.save_result(key, result := self.rewrite(text, generator))
        return result

    def compute_edit_count(self, count: int, generator: np.random.Generator) -> int:
        """Return `rate * count` with stochastic rounding, so that the expected rate also holds for short texts."""
        return math.floor(self.rate * count + generator.random())

    def choose(self, indices: Sequence[int], generator: np.random.Generator) -> list[int]:
        """Return a sorted random subset of `indices`, whose relative size is `rate`."""
        return sorted(generator.permutation(indices)[: self.compute_edit_count(len(indices), generator)].tolist())


def warn_about_texts(is_affected: Sequence[bool], predicate: str) -> None:
    """Print a warning that lists the affected texts. `predicate` completes the sentence "2 of 8 texts ..."."""
    if ordinals := [str(ordinal) for ordinal, affected in enumerate(is_affected, 1) if affected]:
        from smoothmark_shared.progress import console  # Deferred, because rich is slow to import.

        listed = ", ".join(ordinals[:MAX_LISTED_TEXTS]) + ", ..." * (len(ordinals) > MAX_LISTED_TEXTS)
        console.print(f"{len(ordinals):,} of {len(is_affected):,} texts {predicate}. Text numbers: {listed}.")


def split_words(text: str) -> tuple[list[str], range]:
    """Split `text` into alternating whitespace and word pieces. Return the pieces and the indices of the words."""
    pieces = WORD.split(text)
    return pieces, range(1, len(pieces), 2)
