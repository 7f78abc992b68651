"""Host-to-device copies of small inputs."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy `values` to `device`. On CUDA this uses pinned memory, because a pageable copy synchronizes the stream."""
    tensor = torch.from_numpy(np.asarray(values)).to(dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
