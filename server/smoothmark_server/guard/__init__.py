"""Request filtering and attack alarms for any OpenAI-style server, as a proxy or ASGI middleware. Loads no torch."""

from typing import TYPE_CHECKING

from smoothmark_server.guard.policy import GuardPolicy
from smoothmark_shared.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from smoothmark_server.guard.middleware import Guard
    from smoothmark_server.guard.serve import guarding

__all__ = ["Guard", "GuardPolicy", "guarding"]
__getattr__ = create_lazy_getattr({f"{__name__}.middleware": ["Guard"], f"{__name__}.serve": ["guarding"]})
