"""Zhao et al.'s Unigram watermark, which has one green list for all contexts. MarkLLM's is identical."""

import hashlib
from typing import Any

import numpy as np

from smoothmark_server.watermarks.base import SHORT_SEED_WEAKNESS
from smoothmark_server.watermarks.green_list import GreenListWatermark
from smoothmark_server.watermarks.options import UnigramOptions
from smoothmark_server.watermarks.primitives.statistics import build_greenlist_report


class Unigram(GreenListWatermark):
    Options = UnigramOptions

    def green_list(self, context: tuple[int, ...]) -> np.ndarray:
        digest = hashlib.sha256((self.params.key % 2**64).to_bytes(8, "little")).digest()
        green_mask = np.arange(self.params.vocab_size) < self.green_count
        np.random.default_rng(int.from_bytes(digest[:4], "little")).shuffle(green_mask)
        return green_mask

    def compute_native_report(self, ids: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> dict[str, Any] | None:
        return build_greenlist_report(scores, weights, self.params.gamma, self.options.z_threshold)

    def list_weaknesses(self) -> list[str]:
        return [*super().list_weaknesses(), SHORT_SEED_WEAKNESS]
