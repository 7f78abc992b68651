"""Selection of the method that the `infer` command scores the vocabulary with."""

from smoothmark_attacker.errors import NoRoute
from smoothmark_attacker.greenlist.smoothing_scores import TokenScores
from smoothmark_attacker.method import Method
from smoothmark_attacker.registry import METHODS
from smoothmark_attacker.settings import AttackSettings
from smoothmark_shared.errors import InputError


def select_inference_method(settings: AttackSettings) -> str:
    """Return the name of the method to try first. An option of Equation 3 selects `paper`."""
    if not METHODS.load_class(settings.method).saves_inference:
        raise InputError(f"--method {settings.method} infers nothing; infer takes calibrated or paper")
    has_paper_options = settings.prefixes or settings.position != "standard" or settings.context_width
    return "paper" if settings.method == "calibrated" and has_paper_options else settings.method


def validate_inference_method(method: Method) -> None:
    """Raise NoRoute if `calibrated` would have to score every token without logprobs."""
    if method.settings.method == "calibrated" and not method.attack.allowances.top_k:
        raise NoRoute("no route: the endpoint returns no logprobs, so scoring every token takes millions of queries")


def select_fallback_method(prepared_method: Method) -> str | None:
    """Return the name of the method to run next, or None if `prepared_method` has produced the estimate.

    If each context has its own green list, `calibrated` has no list to scan, and `paper` scores one context's.
    """
    if prepared_method.settings.method != "calibrated" or TokenScores.is_stored_in(prepared_method.state()):
        return None
    if not (prepared_method.get_summary()["delta"] and prepared_method.attack.allowances.can_extract_groups):
        raise NoRoute("no route: no green list can be extracted cheaply; --method paper scores every token regardless")
    return "paper"
