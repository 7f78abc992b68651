"""Compiles the sampling kernels at start-up, and compares the watermark's kernels with its host code."""

import torch
from torch import Tensor

from smoothmark_server.watermarks import Watermark
from smoothmark_server.watermarks.options import MAX_CONTEXT_WIDTH
from smoothmark_shared.models.sampling import apply_top_p
from smoothmark_shared.models.triton_support import disable_triton, supports_triton

ROW_COUNT = 4
MAX_L1_DISTANCE = 1e-3  # Between two rows of probabilities. Rounding gives far less, and a wrong green list far more.


@torch.inference_mode()
def prepare_kernels(watermark: Watermark, vocab_size: int, device: torch.device) -> None:
    """Run each kernel once, so that no request waits for a compiler. Disable Triton if the watermark differs."""
    logits = 2 * torch.randn(ROW_COUNT, vocab_size, generator=torch.Generator().manual_seed(0))
    if supports_triton(device) and not watermark.keeps_state:
        expected = _compute_probabilities(watermark, logits)
        try:
            distance = float((_compute_probabilities(watermark, logits.to(device)) - expected).abs().sum(-1).max())
        except Exception as error:  # A kernel did not compile for this GPU.
            disable_triton(device, error)
        else:
            if not distance <= MAX_L1_DISTANCE:
                disable_triton(device, f"the watermarked probabilities differ from the host's by {distance:.2g}")
    apply_top_p(logits[:1].to(device).softmax(-1), 0.5)


def _compute_probabilities(watermark: Watermark, logits: Tensor) -> Tensor:
    """Return the watermarked probabilities on the host, after prefixes that are longer than any context."""
    length = MAX_CONTEXT_WIDTH + 1
    prefixes = [[(row + index) % logits.shape[1] for index in range(length)] for row in range(len(logits))]
    generated_counts = [length - 1] * len(prefixes)
    probabilities = watermark.mark_replies(prefixes, generated_counts, logits.clone()).softmax(-1)
    return watermark.steer_batch(prefixes, generated_counts, probabilities).cpu()
