"""Detection by an external scheme's own p-value, which has no per-token scores and may be coarse."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from smoothmark_server.detection.threshold import Threshold
from smoothmark_server.watermarks import Watermark
from smoothmark_server.watermarks.external.watermark import ExternalWatermark
from smoothmark_server.watermarks.z_test import MAX_Z, TokenEvidence

ROUNDING_TOLERANCE = 1e-6  # A p-value of exactly the rate is significant, even if it was computed in float32.
MIN_DEVIATE = -3.0  # A conservative test often returns 1, whose deviate is -inf.


def get_external_scheme(watermark: Watermark) -> ExternalWatermark | None:
    """Return the first key's scheme, if it is an ExternalWatermark."""
    scheme = watermark.key_watermarks[0]
    return scheme if isinstance(scheme, ExternalWatermark) else None


def get_min_rate(watermark: Watermark) -> float:
    """Return the lowest false-positive rate at which `watermark` can flag a text. It is 0 for a continuous p-value."""
    scheme = get_external_scheme(watermark)
    return (scheme.min_p_value or 0) * len(watermark.key_watermarks) * (1 - ROUNDING_TOLERANCE) if scheme else 0


def round_up_rate(rate: float) -> float:
    """Round up to one significant digit, so that 1/101 becomes 1%."""
    unit = 10 ** math.floor(math.log10(rate))
    return float(f"{math.ceil(rate / unit) * unit:.1g}")


def create_unscored_evidence(watermark: Watermark, texts: Sequence[Sequence[int]]) -> list[TokenEvidence]:
    """Return evidence in which no token has a score."""
    return [
        TokenEvidence(watermark, ids, np.zeros(len(ids)), np.zeros(len(ids)), ids, np.full(len(ids), -1))
        for ids in (np.asarray(text, np.int64) for text in texts)
    ]


def compute_decision_p_value(watermark: Watermark, p_value: float) -> float:
    """Return the value to compare with a rate: no less than the detector's resolution, and corrected for the keys."""
    corrected = p_value * len(watermark.key_watermarks) * (1 - ROUNDING_TOLERANCE)
    # A positive p-value below the resolution comes from a fitted tail. Zero only means that no permutation was larger.
    return corrected if p_value > 0 else get_min_rate(watermark)


def evaluate_p_value(watermark: Watermark, p_value: float, threshold: Threshold) -> tuple[float, bool]:
    """Return the normal deviate whose upper tail is `p_value`, and whether it exceeds `threshold`."""
    deviate = -float(special.ndtri(min(1.0, compute_decision_p_value(watermark, p_value))))
    return min(max(deviate, MIN_DEVIATE), MAX_Z), deviate > threshold.upper
