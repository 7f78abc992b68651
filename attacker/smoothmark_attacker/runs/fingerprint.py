"""Samples of an endpoint's behavior that depend on its key and model, and their comparison.

A `LogitFingerprint` costs a few queries, and is compared after every batch. An `EndpointFingerprint` is stored with a
finished run and compared before its results are reused. It adds seeded replies, because a scheme that acts in the
sampler, such as SynthID, does not change the logprobs. Each of its requests is sent twice, and only what the endpoint
reproduces counts as evidence.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

import numpy as np
from pydantic import BaseModel, Field

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.client.handshake import try_completion
from smoothmark_attacker.client.parsing import PositionLogprobs
from smoothmark_attacker.logit_extraction import TopLogprobsRequest
from smoothmark_attacker.state import StateRecord

LOGIT_PROMPT = "The first thing that they saw was a"
LOGIT_COUNT = 39  # One anchor token and two groups of 19.
LOGIT_PRECISION = 0.2  # In nats, for the bias search. This is sufficient to detect a new key.
RMS_TOLERANCE = 0.15  # Well above the drift between batch sizes or dtypes, and well below the effect of a new key.
# Open-ended prompts with their max_tokens. The long reply extends past a scheme's unwatermarked first tokens.
PROMPTS = {"The story began when": 24, "Last year, a": 8, "She told me that": 8, "My favorite": 8, "In the old": 8}
OPT_OUT_MAX_TOKENS = 12
COMPARED_CAPABILITIES = ("max_logprobs", "max_logit_bias", "bias_works", "bias_shows", "continues", "chosen_logprobs")
NOISE_RATIO, NOISE_FLOOR = 4, 0.01  # The noise is estimated from three replies, so only a large change counts.


class LogitFingerprint(StateRecord):
    """Logits of the most likely tokens after `LOGIT_PROMPT`, since Self-Hash biases no others."""

    token_ids: np.ndarray = Field(alias="check_tokens")
    logits: np.ndarray = Field(alias="check_logits")

    def to_dict(self) -> dict[int, float]:
        return dict(zip(self.token_ids.tolist(), self.logits, strict=True))


class FingerprintReply(BaseModel):
    text: str | None  # None if the request was refused.
    logprobs: list[tuple[int, float]] = []  # The top-K token ids and logprobs at the first position.


FingerprintSample = tuple[FingerprintReply, FingerprintReply]  # The replies to one request that was sent twice.


class EndpointFingerprint(BaseModel):
    """Its field names are the format of `endpoint` in run.json."""

    properties: dict[str, str | int]
    logprob_error: float
    samples: list[FingerprintSample]
    opt_out_samples: list[FingerprintSample]

    @property
    def is_reproducible(self) -> bool:
        return all(first.text is not None and first.text == second.text for first, second in self.samples)


def capture_logit_fingerprint(attack: Attack, token_ids: np.ndarray | None = None) -> LogitFingerprint:
    """Extract the logits of `token_ids`, by default the reference's top tokens. Without logits it is empty."""
    prefix, logits = _encode_prompt(attack, LOGIT_PROMPT), np.zeros(0)
    # The extractor is a new one, because the attack's own may have cached these logits.
    extractor = attack.with_capabilities(attack.allowances).reader.with_precision(LOGIT_PRECISION)
    if attack.allowances.can_extract_logits:
        if token_ids is None:
            token_ids = np.argsort(-attack.reference.logprobs([prefix])[0])[:LOGIT_COUNT]
        logits = extractor.read([([prefix], token_ids.tolist())])[0][0]
    elif attack.allowances.top_k:
        (top,) = extractor.look([TopLogprobsRequest(prefix)])
        token_ids, logits = top.tokens, top.logprobs
    else:
        token_ids = np.zeros(0, int)
    return LogitFingerprint(token_ids=token_ids, logits=logits)


def matches_logit_fingerprint(attack: Attack, saved: LogitFingerprint | None) -> bool:
    if saved is None or not len(saved.token_ids):
        return True
    # The current fingerprint is empty if the endpoint no longer returns logits.
    current = capture_logit_fingerprint(attack, saved.token_ids).to_dict()
    return bool(current) and compare_logprobs(attack, saved.to_dict(), current, ignore_offset=True)


def capture_endpoint_fingerprint(attack: Attack, *, include_opt_outs: bool) -> EndpointFingerprint:
    capabilities = attack.allowances
    requests = [
        CompletionRequest(
            [_encode_prompt(attack, prompt)],
            logprobs=capabilities.top_k or None,
            seed=seed,
            max_tokens=max_tokens,
            ignore_eos=True,
        )
        for seed, (prompt, max_tokens) in enumerate(PROMPTS.items(), 1)
    ]
    base_request = replace(requests[0], max_tokens=OPT_OUT_MAX_TOKENS)
    opt_out_requests = [
        replace(base_request, temperature=0),
        *(replace(base_request, fields=fields) for fields in attack.endpoint.dialect.opt_out_fields),
    ]
    properties = {"model": attack.endpoint.model, "api": "chat" if attack.uses_chat else "completions"}
    with attack.request_log.enter_phase("fingerprint"), attack.replay_cache.bypass_cache():
        return EndpointFingerprint(
            properties=properties | {name: int(getattr(capabilities, name)) for name in COMPARED_CAPABILITIES},
            logprob_error=capabilities.logprob_std,
            samples=[_request_twice(attack, request) for request in requests],
            opt_out_samples=[_request_twice(attack, request) for request in opt_out_requests if include_opt_outs],
        )


def find_difference(attack: Attack, saved: EndpointFingerprint, current: EndpointFingerprint) -> str | None:
    """Describe what has changed. None proves that nothing has only if both fingerprints are reproducible."""
    if names := [name for name, value in saved.properties.items() if current.properties.get(name) != value]:
        return ", ".join(names)
    smaller_error, larger_error = sorted((saved.logprob_error, current.logprob_error))
    if larger_error > NOISE_RATIO * smaller_error + NOISE_FLOOR:
        return "the precision of its logprobs"
    pairs = list(zip(saved.samples, current.samples, strict=False))
    # If the endpoint has several keys, two replies to the same request already differ.
    is_stable = all(_match_logprobs(attack, *sample) for sample in (*saved.samples, *current.samples))
    if is_stable and not all(any(_match_logprobs(attack, *replies) for replies in product(*pair)) for pair in pairs):
        return "its logprobs"
    if not saved.is_reproducible:
        was_random = all(first.text != second.text for first, second in saved.samples)
        return "its seeded replies" if was_random and current.is_reproducible else None
    if any(_has_new_text(*pair) for pair in pairs):
        return "its seeded replies"
    opt_out_pairs = zip(saved.opt_out_samples, current.opt_out_samples, strict=False)
    return "its opt-outs" if any(_has_new_text(*pair) for pair in opt_out_pairs) else None


def compare_logprobs(
    attack: Attack, before: Mapping[int, float], after: Mapping[int, float], *, ignore_offset: bool = False
) -> bool:
    """Return whether two top-K lists, which map token ids to logprobs, agree within the endpoint's precision.

    A token that is missing from one list has changed by at least its margin above that list's minimum.
    `ignore_offset` is for logits, which are defined only up to an additive constant.
    """
    min_before, min_after = min(before.values()), min(after.values())
    differences = np.array(
        [
            after.get(token_id, min(min_after, before.get(token_id, 0)))
            - before.get(token_id, min(min_before, after.get(token_id, 0)))
            for token_id in before.keys() | after.keys()
        ]
    )
    rms_difference = differences.std() if ignore_offset else np.sqrt(np.mean(differences**2))
    noise_std = attack.allowances.logprob_std if attack.allowances.top_k else LOGIT_PRECISION / 2
    return bool(rms_difference < RMS_TOLERANCE + 2 * noise_std)


def get_top_logprobs(position: PositionLogprobs) -> Mapping[int, float]:
    """Omit a sampled token below the top K, which would be mistaken for the K-th. vLLM appends one to each list."""
    token_ids = sorted(position.logprobs, key=position.logprobs.__getitem__, reverse=True)
    has_appended_sample = len(token_ids) > 1 and token_ids[-1] == position.token_id
    return {token: position.logprobs[token] for token in token_ids[:-1]} if has_appended_sample else position.logprobs


def _encode_prompt(attack: Attack, text: str) -> list[int]:
    return attack.build_prompt_ids(attack.vocabulary.encode(text, as_prompt=False))


def _request_twice(attack: Attack, request: CompletionRequest) -> FingerprintSample:
    """Send the requests one at a time, since the server's batch size can change its rounding."""
    return _request_reply(attack, request), _request_reply(attack, request)


def _request_reply(attack: Attack, request: CompletionRequest) -> FingerprintReply:
    if (output := try_completion(attack.endpoint, request)) is None:
        return FingerprintReply(text=None)
    logprobs = get_top_logprobs(output.positions[0]) if output.positions else {}
    return FingerprintReply(text=output.text, logprobs=list(logprobs.items()))


def _match_logprobs(attack: Attack, first: FingerprintReply, second: FingerprintReply) -> bool:
    has_logprobs = first.logprobs and second.logprobs
    return not has_logprobs or compare_logprobs(attack, dict(first.logprobs), dict(second.logprobs))


def _has_new_text(saved: FingerprintSample, current: FingerprintSample) -> bool:
    return saved[0].text == saved[1].text and saved[0].text not in (current[0].text, current[1].text)
