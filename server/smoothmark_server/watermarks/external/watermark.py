"""A scheme that consists of a logits processor for one reply and a p-value for a whole text."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from smoothmark_server.watermarks.base import Watermark, WatermarkParams
from smoothmark_server.watermarks.external.errors import translate_scheme_errors
from smoothmark_server.watermarks.primitives.keyed_functions import derive_key
from smoothmark_shared.errors import InputError

LogitsProcessor = Callable[[Tensor, Tensor], Any]
P_VALUE_CACHE_SIZE = 8192  # An audit tests each text at several thresholds.
SUMMATION_ERROR = 1e-6  # A sum of probabilities can exceed 1 by rounding.
MAX_CACHED_TOKENS = 2048
MASKED_LOGIT_OFFSET = 1e4  # A masked token's probability is 0, but its logprob stays finite, as JSON requires.


class ExternalWatermark(Watermark):
    """Implement `create_logits_processor` and `compute_p_value`. `self.params` has the key, gamma and delta.

    With `marks_last = True`, the processor receives logprobs after temperature and truncation, and the logprobs that
    the server returns do not include the watermark.
    """

    keeps_state = True
    # The smallest p-value that the detector can return, such as 1 / (permutations + 1). None infers it on loading.
    min_p_value: float | None = None

    def create_logits_processor(self, rng: np.random.Generator) -> LogitsProcessor:
        """Return a processor for one reply, which may keep state and draw from `rng`.

        It is called once per generated token, in order, with CPU tensors: `input_ids` of shape [1, length], which
        includes the prompt, and `scores` of shape [1, vocab_size]. It returns the new scores.
        """
        raise InputError(f"{type(self).__name__} must implement create_logits_processor(rng)")

    def compute_p_value(self, token_ids: list[int]) -> float:
        """Return the probability that an unwatermarked text scores at least as high. There is no prompt."""
        raise InputError(f"{type(self).__name__} must implement compute_p_value(token_ids)")

    def decode_message(self, token_ids: list[int]) -> Any:
        """Optional: return the embedded bits, as a sequence of 0 and 1, as bytes or as an integer, or None.

        An audit compares them with the attribute `message`, if the scheme has one.
        """
        return None

    @property
    def has_decoder(self) -> bool:
        return type(self).decode_message is not ExternalWatermark.decode_message

    @property
    def has_detector(self) -> bool:
        return True

    @cached_property
    def has_token_scores(self) -> bool:
        return False

    @property
    def changes_sampling(self) -> bool:
        return self.marks_last

    def start_reply(self, rng: np.random.Generator) -> Watermark:
        return (SamplingReply if self.marks_last else LogitsReply)(self, int(rng.integers(2**63)))

    def mark(self, prefixes: Sequence[Sequence[int]], logits: Tensor) -> NoReturn:
        raise InputError(f"{type(self).__name__} keeps state for each reply, so a prefix does not determine its logits")

    def get_p_value(self, token_ids: Sequence[int]) -> float:
        """Return the checked result of `compute_p_value`, from a cache if possible."""
        compute = self._compute_cached_p_value if len(token_ids) <= MAX_CACHED_TOKENS else self._compute_checked_p_value
        return compute(tuple(token_ids))

    @cached_property
    def _compute_cached_p_value(self) -> Callable[[tuple[int, ...]], float]:
        return lru_cache(P_VALUE_CACHE_SIZE)(self._compute_checked_p_value)

    def _compute_checked_p_value(self, token_ids: tuple[int, ...]) -> float:
        operation = f"{type(self).__name__}.compute_p_value"
        with translate_scheme_errors(operation):
            result: Any = self.compute_p_value(list(token_ids))
        is_number = hasattr(result, "__float__") and not isinstance(result, bool | np.bool_)
        if not (is_number and np.prod(np.shape(result)) == 1 and 0 <= result <= 1 + SUMMATION_ERROR):
            raise InputError(f"{operation} must return a number in [0, 1], but returned {result!r:.40}")
        return min(1.0, float(result.item() if hasattr(result, "item") else result))


def create_external_scheme(scheme_class: type[ExternalWatermark], params: WatermarkParams) -> ExternalWatermark:
    with translate_scheme_errors(f"{scheme_class.__name__}(params)"):
        scheme = scheme_class(params)
    if not hasattr(scheme, "options"):  # Its `__init__` does not call the base class's.
        Watermark.__init__(scheme, params)
    return scheme


class Reply(Watermark):
    """The state of one reply: its processor, which is created on the model thread for the first token."""

    keeps_state = True

    def __init__(self, scheme: ExternalWatermark, seed: int) -> None:
        super().__init__(scheme.params)
        self._scheme, self._seed = scheme, seed
        self._processor: LogitsProcessor | None = None
        self._next_length = 0

    def process_logits(self, tokens: Sequence[int], generated_count: int, logits: Tensor) -> Tensor:
        """Apply the processor to one row of shape [vocab_size]. Each position of an echoed prompt starts a new one."""
        name = type(self._scheme).__name__
        if self._processor is None or generated_count == 0 or len(tokens) != self._next_length:
            # A client chooses the seed, so the key is included to make `rng` unpredictable.
            rng = np.random.default_rng([derive_key(self.params.key, f"reply {self._seed}"), *tokens])
            with translate_scheme_errors(f"{name}.create_logits_processor"):
                self._processor = self._scheme.create_logits_processor(rng)
        self._next_length = len(tokens) + 1
        with translate_scheme_errors(f"the logits processor of {name}"):
            result = self._processor(torch.tensor([tokens]), logits[None].to("cpu", torch.float32, copy=True))
        if not isinstance(result, Tensor | np.ndarray) or tuple(result.shape) not in (logits.shape, (1, len(logits))):
            returned = f"shape {list(result.shape)}" if hasattr(result, "shape") else type(result).__name__
            raise InputError(
                f"the logits processor of {name} must return scores of shape [1, {len(logits)}], not {returned}"
            )
        scores = torch.as_tensor(result).reshape(-1).float()
        if not (max_score := scores.max()).isfinite():
            raise InputError(f"the logits processor of {name} returned NaN or +inf, or masked every token")
        return scores.nan_to_num(neginf=float(max_score) - MASKED_LOGIT_OFFSET).to(logits)


class LogitsReply(Reply):
    def mark_replies(
        self, prefixes: Sequence[Sequence[int]], generated_counts: Sequence[int], logits: Tensor
    ) -> Tensor:
        return torch.stack(list(map(self.process_logits, prefixes, generated_counts, logits)))


class SamplingReply(Reply):
    """The engine calls `steer` once per token, whereas it repeats a late `mark` to compute the returned logprobs."""

    transforms_greedy_decoding = True

    def steer(self, tokens: Sequence[int], generated: int, probabilities: Tensor) -> Tensor:
        return self.process_logits(tokens, generated, (probabilities / probabilities.sum()).log()).softmax(-1)
