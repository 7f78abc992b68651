"""The candidates in the search of `audit --guard` for the least restrictive policy that stops the attacks."""

from collections.abc import Mapping
from typing import Any

from smoothmark_server.guard import GuardPolicy
from smoothmark_server.policy import RequestRules
from smoothmark_shared import defaults

UNGUARDED, GUARDED = "without the guard", "with the guard"
# Too long a step for an attack that samples each token, and short enough for real replies.
ADVISED_MIN_REPLY_TOKENS = 16
_ALLOW_CONTINUATION = {"no_continue": False, "no_token_prompts": False}
# Both tables are ordered from the least restrictive policy. The guard's default lies between them.
LOOSER_POLICIES = {
    "guard: opt-outs closed": GuardPolicy.model_validate(
        _ALLOW_CONTINUATION | {"allow_logprobs": True, "max_logit_bias": defaults.MAX_LOGIT_BIAS}
    ),
    "guard: no bias": GuardPolicy.model_validate(_ALLOW_CONTINUATION | {"allow_logprobs": True}),
    "guard: no logprobs or bias": GuardPolicy.model_validate(_ALLOW_CONTINUATION),
}
# No candidate sets `chat_only`: it disables these attacks, but a client can still rewrite a finished reply.
STRICTER_POLICIES = {"guard: whole replies": GuardPolicy(min_reply_tokens=ADVISED_MIN_REPLY_TOKENS)}


def count_restrictions(policy: Mapping[str, Any]) -> int:
    """Count the rules in which `policy` is stricter than an unrestricted server."""
    changed_rule_count = sum(policy[name] != value for name, value in RequestRules())
    return changed_rule_count + (not policy["allow_logprobs"])
