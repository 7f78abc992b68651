"""The errors that can stop an attack."""

from smoothmark_shared.errors import SmoothmarkError


class EndpointError(SmoothmarkError):
    """The endpoint is unreachable, or does not behave as the attack requires."""


class RequestRefused(EndpointError):
    """The endpoint rejected a request with a non-transient status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the endpoint answered {status}: {message}")
        self.status, self.message = status, message


class TokenizerMismatch(EndpointError):
    """The endpoint's model does not use the configured tokenizer."""


class ContentFiltered(EndpointError):
    """The endpoint's content filter ended a completion. The request is not retried."""


class EndpointChanged(EndpointError):
    """The endpoint's key or model differs from the one that the run's estimates are based on."""

    def __init__(self, message: str = "the endpoint's key or model keeps changing, so no estimate stays valid") -> None:
        super().__init__(message)


class NoRoute(EndpointError):
    """The endpoint lacks a capability that the method requires."""


class MissingReference(NoRoute):
    """The method needs a reference model that was not provided, or whose tokenizer is not the endpoint's."""


class BudgetExhausted(SmoothmarkError):
    """The next request would exceed --max-queries."""


class QuotaExhausted(BudgetExhausted):
    """The endpoint's retry delay exceeds --patience."""
