"""Detection of a change of the endpoint's key or model, during a run or before a finished run is reused.

These checks always bypass the replay cache.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.positions import request_first_positions
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.errors import (
    BudgetExhausted,
    EndpointChanged,
    EndpointError,
    RequestRefused,
    TokenizerMismatch,
)
from smoothmark_attacker.runs.fingerprint import (
    LOGIT_COUNT,
    EndpointFingerprint,
    LogitFingerprint,
    capture_endpoint_fingerprint,
    compare_logprobs,
    find_difference,
    get_top_logprobs,
    matches_logit_fingerprint,
)
from smoothmark_shared.errors import InputError

CHECK_ATTEMPTS = 2  # A change is reported only if every attempt fails, since noise can fail one.
MAX_RUN_ATTEMPTS = 3  # An endpoint that changes more often has several keys, so estimating again is pointless.

AttemptResult = TypeVar("AttemptResult")


def is_endpoint_unchanged(attack: Attack, saved: LogitFingerprint | None = None) -> bool:
    """Return whether the endpoint still returns the logprobs seen on connecting, and the `saved` logits."""
    with attack.replay_cache.bypass_cache():
        return any(
            _matches_baseline(attack) and matches_logit_fingerprint(attack, saved) for _ in range(CHECK_ATTEMPTS)
        )


def estimate_check_queries(attack: Attack) -> float:
    """Return the approximate cost of `is_endpoint_unchanged` with a saved fingerprint."""
    if not attack.connection:
        return 0
    return 1 + max(1, LOGIT_COUNT * attack.allowances.queries_per_logit if attack.allowances.can_extract_logits else 0)


def ensure_unchanged(attack: Attack) -> None:
    """Clear the replay cache and raise EndpointChanged if the endpoint has changed."""
    with attack.request_log.enter_phase("check"):
        if not is_endpoint_unchanged(attack):
            attack.replay_cache.reset_cache()
            raise EndpointChanged


def restart_on_change(connector: Connector, run_attempt: Callable[[], AttemptResult]) -> AttemptResult:
    """Call `run_attempt`, and call it again with a new connection if it raises EndpointChanged."""
    for _ in range(MAX_RUN_ATTEMPTS - 1):
        with suppress(EndpointChanged):
            return run_attempt()
        connector.reset_connection()
    return run_attempt()


def check_reuse(
    connector: Connector, output_directory: Path, saved: EndpointFingerprint | LogitFingerprint | None
) -> dict[str, Any]:
    """Return the `endpoint_check` fields of a finished run's summary. Raise InputError if the endpoint has changed.

    `saved` is the run's endpoint fingerprint or, if it stored none, the logit fingerprint of its green-list estimate.
    """
    difference, unverified_reason = None, None
    try:
        if isinstance(saved, EndpointFingerprint):
            current = capture_endpoint_fingerprint(connector.attack, include_opt_outs=bool(saved.opt_out_samples))
            difference = find_difference(connector.attack, saved, current)
            if not (saved.is_reproducible and current.is_reproducible):
                unverified_reason = (
                    "its replies are not reproducible from a seed, so a change that logprobs hide is undetectable"
                )
        else:
            unverified_reason = "the run stored no fingerprint of the endpoint"
            with connector.request_log.enter_phase("fingerprint"):
                difference = None if saved is None or is_endpoint_unchanged(connector.attack, saved) else "its logprobs"
    except (TokenizerMismatch, RequestRefused) as error:
        difference = str(error)
    except (EndpointError, BudgetExhausted) as error:
        unverified_reason = str(error)
    if difference:
        raise InputError(
            f"{output_directory} holds a finished run, and the endpoint has changed since ({difference}); "
            "choose another --out"
        )
    if unverified_reason:
        return {"endpoint_check": "unverified", "endpoint_check_reason": unverified_reason}
    return {"endpoint_check": "unchanged"}


def _matches_baseline(attack: Attack) -> bool:
    if attack.endpoint.baseline_logprobs is None:
        return True
    request, baseline = attack.endpoint.baseline_logprobs
    current = request_first_positions(attack.endpoint, [request])[0][0]
    return compare_logprobs(attack, get_top_logprobs(baseline), get_top_logprobs(current))
