"""A defense against forgery (arXiv 2507.07871): each request uses one of several keys, unknown to the client.

A forger who learns from many completions learns a mixture of the keys. The forged text then matches several keys,
and the detector accepts only a text that matches exactly one.
"""

from collections.abc import Sequence

import numpy as np

from smoothmark_server.watermarks.base import Watermark, WatermarkParams


class MultiKeyWatermark(Watermark):
    """A container: generation and scoring are done by the elements of `key_watermarks`."""

    def __init__(self, params: WatermarkParams, watermarks: Sequence[Watermark]) -> None:
        super().__init__(params)
        self._watermarks = tuple(watermarks)
        self.context_width, self.marks_last = watermarks[0].context_width, watermarks[0].marks_last
        self.reads_logits, self.caveat = watermarks[0].reads_logits, watermarks[0].caveat

    @property
    def key_watermarks(self) -> Sequence[Watermark]:
        return self._watermarks

    def select_for_request(self, rng: np.random.Generator) -> Watermark:
        return self._watermarks[rng.integers(len(self._watermarks))]

    @property
    def changes_sampling(self) -> bool:
        return self._watermarks[0].changes_sampling

    def list_weaknesses(self) -> list[str]:
        return super().list_weaknesses() + self._watermarks[0].list_weaknesses()
