"""Temperature scaling for distributions that the client samples from."""

from collections.abc import Sequence

import numpy as np
import torch

MIN_TEMPERATURE = 0.01  # Stands in for 0, which selects the most probable token.


def get_inverse_temperature(temperature: float) -> float:
    return 1 / max(temperature, MIN_TEMPERATURE)


def scale_logits(logits: np.ndarray | torch.Tensor, temperatures: Sequence[float]) -> torch.Tensor:
    """Divide each row of the [row, vocabulary] `logits` by its temperature. One temperature applies to all rows."""
    rows = torch.as_tensor(logits).float()
    return rows * rows.new_tensor(list(map(get_inverse_temperature, temperatures)))[:, None]


def scale_probabilities(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    """Return weights proportional to `probabilities` at `temperature`, with the same maximum."""
    if temperature == 1:
        return probabilities
    maximum = probabilities.max()
    return maximum * (probabilities / maximum) ** get_inverse_temperature(temperature)
