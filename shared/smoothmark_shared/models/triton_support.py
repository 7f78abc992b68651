"""Detects whether Triton kernels can run on a device."""

import logging
import os
from functools import cache

import torch

logger = logging.getLogger(__name__)
_disabled_devices: set[torch.device] = set()


def supports_triton(device: torch.device) -> bool:
    """Return whether kernels can be launched on `device`. With TRITON_INTERPRET=1, that includes the CPU."""
    if device in _disabled_devices:
        return False
    if device.type == "cuda":
        return _run_trial_kernel(device)
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"


def disable_triton(device: torch.device, reason: object) -> None:
    """Make `supports_triton` false for `device`, for the rest of the process."""
    logger.warning("sampling on %s uses slower code instead of Triton kernels: %s", device, reason)
    _disabled_devices.add(device)


@cache
def _run_trial_kernel(device: torch.device) -> bool:
    try:
        from smoothmark_shared.models.top_p.triton_kernel import find_cutoffs

        weights = torch.arange(1.0, 5.0, device=device)[None]
        if (cutoff := find_cutoffs(weights, torch.full((1,), 0.5, device=device)).item()) != 3:
            raise RuntimeError(f"the top-p cutoff is {cutoff} instead of 3")
    except Exception as error:  # Triton is missing, finds no C compiler, or does not support this GPU.
        disable_triton(device, error)
        return False
    return True
