"""The decision threshold of the detector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import special

from smoothmark_shared.errors import InputError

DEFAULT_THRESHOLD = 4.0
DEFAULT_RATE = float(special.ndtr(-DEFAULT_THRESHOLD))  # 1 unwatermarked text in 31,600
CALIBRATED_FALSE_POSITIVE_RATE = 0.01  # the false-positive rate of a calibrated threshold


@dataclass(frozen=True)
class Threshold:
    upper: float = DEFAULT_THRESHOLD
    lower: float = -math.inf  # finite for a two-sided test
    adjusted: bool = True  # True if it applies to `adjusted_z`, and so bounds the false-positive rate; False for `z`

    @property
    def two_sided(self) -> bool:
        return math.isfinite(self.lower)

    @classmethod
    def from_rate(cls, rate: float = DEFAULT_RATE, *, two_sided: bool = False) -> "Threshold":
        """Flag a p-value below `rate`."""
        if not 0 < rate < 0.5:
            raise InputError(f"the false-positive rate must be in (0, 0.5), got {rate}")
        z = round(-float(special.ndtri(rate / 2 if two_sided else rate)), 12)
        return cls(z, -z if two_sided else -math.inf)

    @classmethod
    def from_z(cls, z: float, *, two_sided: bool = False) -> "Threshold":
        """Flag an unadjusted z above `z`, with no bound on the false-positive rate."""
        return cls(z, -z if two_sided else -math.inf, adjusted=False)

    @classmethod
    def from_null_scores(cls, null_z: Sequence[float], *, two_sided: bool = False) -> "Threshold":
        """Use the order statistics of `null_z` that a new unwatermarked text exceeds with probability at most 1%."""
        texts_per_false_positive = round((2 if two_sided else 1) / CALIBRATED_FALSE_POSITIVE_RATE)
        rank = (len(null_z) + 1) // texts_per_false_positive
        if rank == 0:
            raise InputError(
                f"a 1% threshold needs {texts_per_false_positive - 1} unwatermarked texts that are long enough "
                f"to test, and there are {len(null_z)}"
            )
        sorted_z = sorted(null_z)
        return cls(sorted_z[-rank], sorted_z[rank - 1] if two_sided else -math.inf, adjusted=False)
