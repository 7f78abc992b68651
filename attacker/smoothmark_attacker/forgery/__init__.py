"""Forgery: text that the provider's model did not generate, and that its detector flags."""

from typing import TYPE_CHECKING

from smoothmark_shared.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from smoothmark_attacker.api import forge
else:
    __getattr__ = create_lazy_getattr({"smoothmark_attacker.api": ["forge"]})

__all__ = ["forge"]
