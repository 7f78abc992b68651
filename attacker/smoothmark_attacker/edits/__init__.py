"""Edits that a user may apply to a text before detection. None queries the watermarked endpoint."""

from typing import TYPE_CHECKING

from smoothmark_attacker.edits.settings import EDITS
from smoothmark_shared.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from smoothmark_attacker.edits.api import edit
    from smoothmark_attacker.edits.base import Edit
    from smoothmark_attacker.edits.changes import compute_changed_fraction, is_edit_applied
    from smoothmark_attacker.edits.meaning import meaning_kept
else:
    __getattr__ = create_lazy_getattr(
        {
            f"{__name__}.api": ["edit"],
            f"{__name__}.base": ["Edit"],
            f"{__name__}.changes": ["compute_changed_fraction", "is_edit_applied"],
            f"{__name__}.meaning": ["meaning_kept"],
        }
    )

__all__ = ["EDITS", "Edit", "compute_changed_fraction", "edit", "is_edit_applied", "meaning_kept"]
