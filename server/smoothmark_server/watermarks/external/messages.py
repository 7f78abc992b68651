"""Converting the result of `decode_message` to bits, and comparing it with the embedded message."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from smoothmark_server.watermarks.external.errors import translate_scheme_errors
from smoothmark_server.watermarks.external.watermark import ExternalWatermark
from smoothmark_shared.errors import InputError

CHANCE_ACCURACY = 0.5
Message = str | int | None  # A string of 0 and 1, an integer whose width is unknown, or a failure to decode.


def normalize_message(value: Any) -> Message:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or (isinstance(value, int) and value >= 0):
        return value
    if isinstance(value, str) and set(value) <= {"0", "1"}:
        return value
    if isinstance(value, str | bytes):
        return "".join(f"{byte:08b}" for byte in (value.encode() if isinstance(value, str) else value))
    if isinstance(value, list | tuple) and all(bit in (0, 1) for bit in value):
        return "".join(str(int(bit)) for bit in value)
    raise InputError(
        f"a message must be a sequence of 0 and 1, bytes, a string or a non-negative integer, not {value!r:.40}"
    )


def read_message(watermark: ExternalWatermark, token_ids: Sequence[int]) -> Message:
    if not len(token_ids):
        return None
    with translate_scheme_errors(f"{type(watermark).__name__}.decode_message"):
        return normalize_message(watermark.decode_message(np.asarray(token_ids).tolist()))


def compute_bit_accuracy(expected: Message, decoded: Message) -> float | None:
    """Return the fraction of the bits of `expected` that `decoded` has. A bit that was not decoded counts as half."""
    if expected is None or expected == "":
        return None
    if isinstance(expected, int):
        width = len(decoded) if isinstance(decoded, str) else (decoded or 0).bit_length()
        expected = f"{expected:0{width}b}"
    bits = f"{decoded:0{len(expected)}b}" if isinstance(decoded, int) else decoded or ""
    missing_count = max(0, len(expected) - len(bits))
    return (sum(map(str.__eq__, expected, bits)) + CHANCE_ACCURACY * missing_count) / len(expected)
