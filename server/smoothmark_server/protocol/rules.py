"""Enforcing the operator's `RequestRules`. The server and the guard both use this implementation."""

import math

from smoothmark_server.policy import RequestRules
from smoothmark_server.protocol.errors import ApiError
from smoothmark_server.protocol.schema.requests import ChatBody, CompletionBody, SamplingBody
from smoothmark_server.protocol.schema.responses import GenerationBody, ResponsesBody
from smoothmark_shared.wire import ALL_LOGPROBS

FORBIDDEN = "not allowed on this server"
# Bounds the sum, over the sampling parameters, of each one's entropy restriction as a fraction of its limit, because
# all of them at their limits remove a Gumbel watermark. A common preset, temperature 0.7 with top_p 0.8 and top_k 20,
# sums to 1.25 under the guard's defaults.
MAX_COMBINED_RESTRICTION = 1.3


def enforce_rules(rules: RequestRules, body: GenerationBody, vocabulary_size: float = math.inf) -> None:
    """Raise an `ApiError` that names the first field of `body` that violates a rule."""
    if not rules.allow_opt_out and (field := body.opt_out_field):
        raise ApiError(FORBIDDEN, field)
    _check_logprobs(rules, body, vocabulary_size)
    if len(body.logit_bias or ()) > (max_entries := rules.max_logit_bias):
        raise ApiError(f"at most {max_entries} entries are allowed" if max_entries else FORBIDDEN, "logit_bias")
    # vLLM masks the stop tokens until min_tokens is reached, which is a logit bias of minus infinity.
    if body.min_tokens and len(body.stop_token_ids or ()) + len(body.logit_bias or ()) > max_entries:
        raise ApiError(f"with min_tokens acts as a logit_bias, and is {FORBIDDEN}", "stop_token_ids")
    _check_sampling_entropy(rules, body)
    for field, token_count in body.token_limits.items():
        if token_count < rules.min_reply_tokens:
            raise ApiError(f"must be at least {rules.min_reply_tokens} on this server", field)
    if isinstance(body, CompletionBody):
        if rules.no_token_prompts and not isinstance(body.prompt_list[0], str):
            raise ApiError(f"token ids are {FORBIDDEN}; send text", "prompt")
    elif rules.no_continue and isinstance(body, ChatBody):
        if body.continue_final_message:
            raise ApiError(FORBIDDEN, "continue_final_message")
        if body.add_generation_prompt is False:
            raise ApiError("must be true on this server", "add_generation_prompt")


def _check_logprobs(rules: RequestRules, body: GenerationBody, vocabulary_size: float) -> None:
    if isinstance(body, ChatBody) and body.top_logprobs and not body.logprobs:
        raise ApiError("requires logprobs to be true" if rules.offers_logprobs else FORBIDDEN, "top_logprobs")
    if body.logprob_count is None:
        return
    if not rules.offers_logprobs:
        if isinstance(body, ResponsesBody):
            raise ApiError(
                "logprobs are not offered by this server", "top_logprobs" if body.top_logprobs else "include"
            )
        raise ApiError("not offered by this server", "logprobs")
    requested_count, limit = (
        vocabulary_size if count == ALL_LOGPROBS else count for count in (body.logprob_count, rules.max_logprobs)
    )
    if requested_count > (limit := min(limit, vocabulary_size)):
        raise ApiError(
            f"at most {limit} are offered", "logprobs" if isinstance(body, CompletionBody) else "top_logprobs"
        )


def _check_sampling_entropy(rules: RequestRules, body: SamplingBody) -> None:
    """A watermark needs entropy in the sampling distribution, so parameters that remove the entropy remove it too."""
    top_k = body.top_k if body.top_k and body.top_k > 0 else math.inf
    temperature, top_p = (1 if value is None else value for value in (body.temperature, body.top_p))
    # A repetition_penalty below 1 scales up the logits of the prompt's tokens, as a lower temperature does.
    effective_temperature = temperature * min(body.repetition_penalty or 1, 1)
    if effective_temperature < rules.min_temperature <= temperature:
        message = f"times temperature must be at least {rules.min_temperature:g} on this server"
        raise ApiError(message, "repetition_penalty")
    # For each field: the requested restriction from 0 to 1, its maximum, and the limit as the error states it.
    restrictions = {
        "temperature": (1 - effective_temperature, 1 - rules.min_temperature, f"at least {rules.min_temperature:g}"),
        "top_p": (1 - top_p, 1 - rules.min_top_p, f"at least {rules.min_top_p:g}"),
        "top_k": (1 / top_k, 1 / rules.min_top_k, f"at least {rules.min_top_k}"),
        "min_p": (body.min_p or 0, rules.max_min_p, f"at most {rules.max_min_p:g}"),
    }
    fractions = {}
    for field, (restriction, max_restriction, limit_text) in restrictions.items():
        if restriction > max_restriction:
            raise ApiError(f"must be {limit_text} on this server", field)
        if restriction > 0 and max_restriction < 1:
            fractions[field] = restriction / max_restriction
    if sum(fractions.values()) > MAX_COMBINED_RESTRICTION:
        field, *other_fields = sorted(fractions, key=fractions.__getitem__, reverse=True)
        raise ApiError(
            f"combined with {' and '.join(other_fields)}, restricts sampling too much for this server", field
        )
