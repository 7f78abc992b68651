"""Constants and the packed logprob encoding that the server and the client share."""

import base64

import numpy as np

LOGPROB_SENTINEL = -9999.0  # OpenAI's representation of negative infinity.
ALL_LOGPROBS = -1
TOKEN_ID_PREFIX = "token_id:"
MAX_BIAS = 100


def pack_logprobs(logprobs: np.ndarray) -> str:
    return base64.b64encode(logprobs.astype("<f4").tobytes()).decode()


def unpack_logprobs(packed: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(packed), "<f4")
