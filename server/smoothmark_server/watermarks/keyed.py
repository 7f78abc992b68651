"""A green list from a pseudorandom function of all 64 key bits, so that there is no short seed to search for."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from smoothmark_server.watermarks.base import WatermarkParams
from smoothmark_server.watermarks.green_list import GreenListWatermark
from smoothmark_server.watermarks.options import MAX_CONTEXT_WIDTH, WatermarkOptions
from smoothmark_server.watermarks.primitives.keyed_functions import (
    HostOrDeviceArray,
    compute_blake_states,
    compute_splitmix_mask,
    compute_splitmix_uniforms,
)

DOMAIN_SEPARATOR = b"green list"  # makes this scheme's variates independent of `gumbel`'s under the same key


class KeyedOptions(WatermarkOptions):
    context_width: int = Field(
        1, ge=0, le=MAX_CONTEXT_WIDTH, description="A wider context is harder to learn, and easier to edit away."
    )


class KeyedGreenList(GreenListWatermark):
    """Each token is green independently, with probability γ."""

    Options = KeyedOptions

    def __init__(self, params: WatermarkParams) -> None:
        super().__init__(params)
        self.context_width = self.options.context_width

    def green_list(self, context: tuple[int, ...]) -> np.ndarray:
        (state,) = compute_blake_states(self.params.key, np.array([context], np.int64), DOMAIN_SEPARATOR)
        return compute_splitmix_mask(state, self.params.vocab_size, self.params.gamma)

    def _compute_device_masks(self, contexts: np.ndarray, device: torch.device) -> Tensor | None:
        if type(self).green_list is not KeyedGreenList.green_list:
            return None
        return self._is_green(contexts, torch.arange(self.params.vocab_size, device=device))

    def score(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return self._is_green(contexts, tokens).astype(float)

    def _is_green(self, contexts: np.ndarray, tokens: HostOrDeviceArray) -> HostOrDeviceArray:
        states = compute_blake_states(self.params.key, contexts, DOMAIN_SEPARATOR)
        return compute_splitmix_uniforms(states, tokens) < self.params.gamma
