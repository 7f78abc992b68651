"""Tests each opt-out with the key: it requests texts through the opt-out and runs the operator's detector on them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

from scipy.special import softmax

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.dialects import SGLANG_OPT_OUT, VLLM_OPT_OUT
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.errors import RequestRefused
from smoothmark_attacker.logit_extraction import TopLogprobsRequest
from smoothmark_audit.prompt_sets import read_prompts
from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.detection.p_value_test import get_external_scheme
from smoothmark_server.watermarks import Watermark
from smoothmark_shared.errors import InputError
from smoothmark_shared.models.sampling import create_rng
from smoothmark_shared.models.vocabulary import Vocabulary

BATCH_SIZE, PROMPT_TOKENS, REPLY_TOKENS = 4, 8, 40
MAX_PROMPTS = 32
DETECTION_Z = 4.5  # Unwatermarked text exceeds it after any of the 8 batches with a probability under 1 in 31,600.
CONTROL_Z = 7.0  # Ordinary completions are requested up to this z, which estimates their effect size within about 15%.
# An opt-out is open if the effect size is ABSENCE_Z standard errors below this fraction of that of ordinary replies.
MAX_OPEN_FRACTION, ABSENCE_Z = 0.5, 3.0
CLIENT_KEY = "5bd1e9955bd1e995"  # An arbitrary key in SGLang's hexadecimal format.
# Each selects the most probable token. The first two are in OpenAI's API, so a server that accepts them applies them.
NEAR_GREEDY_FIELDS: list[dict[str, float]] = [{"top_p": 0.001}, {"temperature": 0.01}, {"top_k": 1}, {"min_p": 1}]

TextGenerator = Callable[[list[list[int]], int], list[str]]  # Takes prompts and a seed.


class Measurement(NamedTuple):
    z: float
    adjusted_z: float  # The normal deviate of the detector's p-value.
    token_count: int


class OptOutTester:
    """Each result is True if the text is unwatermarked, False if it is watermarked or refused, and otherwise None."""

    def __init__(self, attack: Attack, watermark: Watermark, vocabulary: Vocabulary) -> None:
        self._attack, self._watermark, self._vocabulary = attack, watermark, vocabulary

    def test_all(self) -> dict[str, bool | None]:
        with self._attack.request_log.enter_phase("probe"):
            if not self._is_accepted({}):  # A later refusal could not be attributed to the added field.
                return {}
            context_window = 2 if self._watermark.context_width == 1 else 1
            overrides = ({"key": CLIENT_KEY}, {"context_window": context_window})
            near_greedy = next(filter(self._is_accepted, NEAR_GREEDY_FIELDS), None)
            return {
                "field": self._test_fields([VLLM_OPT_OUT, SGLANG_OPT_OUT]),
                "client_key": self._test_fields({"watermark": {"enabled": True} | fields} for fields in overrides),
                "temperature_zero": self._test_fields([{"temperature": 0}]),
                "near_greedy": self._test_fields([near_greedy] if near_greedy else []),
                "short_replies": self._test_short_replies(),
                "logprobs": self._test_logprobs(),
            }

    def _test_fields(self, alternatives: Iterable[Mapping[str, Any]]) -> bool | None:
        result: bool | None = False
        for fields in filter(self._is_accepted, alternatives):
            if is_open := self._test_generator(partial(self._request_texts, fields)):
                return True
            if is_open is None:
                result = None
        return result

    def _test_short_replies(self) -> bool | None:
        return self._attack.allowances.continues and self._test_token_source(self._request_tokens)

    def _test_logprobs(self) -> bool | None:
        if not (self._attack.allowances.continues and self._attack.allowances.top_k):
            return False
        return self._test_token_source(self._sample_from_logprobs)

    def _test_token_source(self, get_tokens: Callable[[list[list[int]], int], list[list[int]]]) -> bool | None:
        def generate_texts(prompts: list[list[int]], seed: int) -> list[str]:
            attack = self._attack
            completions: list[list[int]] = [[] for _ in prompts]
            for index in range(REPLY_TOKENS):
                prefixes = [
                    attack.retokenize(prompt + completion)
                    for prompt, completion in zip(prompts, completions, strict=True)
                ]
                for completion, tokens in zip(
                    completions, get_tokens(prefixes, seed + index * BATCH_SIZE), strict=True
                ):
                    completion.extend(token for token in tokens if token not in attack.vocabulary.special_ids)
            return [attack.vocabulary.decode(completion) for completion in completions]

        is_open = self._test_generator(generate_texts)
        # With several keys, each request uses another one, so the pooled text can show a watermark that no single text
        # shows.
        return None if is_open is False and len(self._watermark.key_watermarks) > 1 else is_open

    def _test_generator(self, generate_texts: TextGenerator) -> bool | None:
        if (control_effect := self._control_effect) is None:
            return None
        try:
            for measurement in self._measure_batches(generate_texts):
                if measurement.adjusted_z > DETECTION_Z:
                    return False
                if measurement.z + ABSENCE_Z < MAX_OPEN_FRACTION * control_effect * math.sqrt(measurement.token_count):
                    return True
        except RequestRefused:  # Only some requests were refused, such as those with a non-canonical prefix.
            return None
        return None

    @cached_property
    def _control_effect(self) -> float | None:
        """The z of ordinary completions divided by the root of their token count, or None without a watermark."""
        measurement = Measurement(0, 0, 0)
        try:
            for measurement in self._measure_batches(partial(self._request_texts, {})):
                if measurement.adjusted_z > CONTROL_Z:
                    break
        except InputError:  # The watermark has no detector.
            return None
        return measurement.z / math.sqrt(measurement.token_count) if measurement.adjusted_z > DETECTION_Z else None

    def _measure_batches(self, generate_texts: TextGenerator) -> Iterator[Measurement]:
        """Yield the score of all texts so far after each batch. They are concatenated, so an n-gram counts once."""
        detector, token_ids, deviates = TokenDetector(self._watermark), list[int](), list[float]()
        for start in range(0, len(self._prompts), BATCH_SIZE):
            seed = self._attack.settings.seed + start * REPLY_TOKENS
            texts = generate_texts(self._prompts[start : start + BATCH_SIZE], seed)
            encoded_texts = self._vocabulary.encode_all(texts, as_prompt=False)
            token_ids += [token for ids in encoded_texts for token in ids]
            if get_external_scheme(self._watermark):
                # Its p-value is valid only for one reply, so the replies are combined by Stouffer's method.
                deviates += detector.compute_null_z(encoded_texts)
                if deviates:
                    z = sum(deviates) / math.sqrt(len(deviates))
                    yield Measurement(z, z, len(token_ids))
                continue
            (detection,) = detector.detect_sequences([token_ids])
            if detection.z is not None and detection.adjusted_z is not None:
                yield Measurement(detection.z, detection.adjusted_z, detection.tokens_scored)

    @cached_property
    def _prompts(self) -> list[list[int]]:
        """Distinct prompts, since greedy completions of one prompt are identical."""
        if (attack := self._attack).has_matching_reference:
            start = len(attack.reference.start_ids)
            passages = [passage[start:] for passage in attack.reference.passages]
        else:
            passages = attack.vocabulary.encode_all([row.text for row in read_prompts("openings")], as_prompt=False)
        openings = [passage[:PROMPT_TOKENS] for passage in passages[:MAX_PROMPTS]]
        return [attack.retokenize(attack.build_prompt_ids(opening)) for opening in openings]

    def _is_accepted(self, fields: Mapping[str, Any]) -> bool:
        try:
            self._attack.endpoint.request_completions(CompletionRequest(self._prompts[:1], fields=fields))
        except RequestRefused:
            return False
        return True

    def _request_texts(self, fields: Mapping[str, Any], prompts: list[list[int]], seed: int) -> list[str]:
        length = max(REPLY_TOKENS, self._attack.endpoint.min_reply_tokens)
        request = CompletionRequest(prompts, {}, None, seed, length, fields=fields)
        return [completion.text for completion in self._attack.endpoint.request_completions(request)]

    def _request_tokens(self, prefixes: list[list[int]], seed: int) -> list[list[int]]:
        return [
            completion.token_ids
            for completion in self._attack.endpoint.request_completions(CompletionRequest(prefixes, seed=seed))
        ]

    def _sample_from_logprobs(self, prefixes: list[list[int]], seed: int) -> list[list[int]]:
        generator, top_logprobs = create_rng(seed), self._attack.reader.look(list(map(TopLogprobsRequest, prefixes)))
        return [
            [int(generator.choice(position.tokens, p=softmax(position.logprobs.astype(float))))]
            for position in top_logprobs
        ]
