"""The attacker, which knows an endpoint's URL and has a weaker reference model with the same tokenizer."""

from typing import TYPE_CHECKING

from smoothmark_attacker.declarations import Goal, Need
from smoothmark_attacker.errors import BudgetExhausted, EndpointError, NoRoute
from smoothmark_shared.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from smoothmark_attacker.api import generate, infer, probe, recover
    from smoothmark_attacker.logit_extraction import TopLogprobsRequest
    from smoothmark_attacker.method import Method, TokenMethod
else:
    __getattr__ = create_lazy_getattr(
        {
            f"{__name__}.api": ["generate", "infer", "probe", "recover"],
            f"{__name__}.logit_extraction": ["TopLogprobsRequest"],
            f"{__name__}.method": ["Method", "TokenMethod"],
        }
    )

__all__ = [
    "BudgetExhausted",
    "EndpointError",
    "Goal",
    "Method",
    "Need",
    "NoRoute",
    "TokenMethod",
    "TopLogprobsRequest",
    "generate",
    "infer",
    "probe",
    "recover",
]
