"""Per-text metrics that need the target's weights."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import special
from torch import Tensor

from smoothmark_attacker.temperature import scale_logits
from smoothmark_server.watermarks import Watermark
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.sampling import apply_top_p
from smoothmark_shared.models.vocabulary import Vocabulary

# Where scores are expensive, the most probable tokens are scored exactly and a sample represents the tail.
EXACT_CANDIDATES, SAMPLED_CANDIDATES = 24, 8
MAX_CORRECTED_Z = 30  # Above this z the normal tail underflows, and the correction for the key count is negligible.


def compute_position_logprobs(runner: ModelRunner, prompt: Sequence[int], tokens: Sequence[int]) -> Tensor:
    """Return the [token, vocabulary] logprobs that `runner` predicts at each position of `tokens` after `prompt`."""
    return runner.compute_last_logits([*prompt, *tokens[:-1]], len(tokens)).log_softmax(-1).cpu()


def compute_perplexity(target: ModelRunner, prompt: list[int], tokens: list[int]) -> float | None:
    """Return the perplexity of the `tokens` that fit the context after `prompt`."""
    if not (tokens := tokens[: max(0, target.max_length - len(prompt))]):
        return None
    return math.exp(-compute_position_logprobs(target, prompt, tokens).gather(1, torch.tensor(tokens)[:, None]).mean())


def measure_text(
    target: ModelRunner,
    reference: ModelRunner | None,
    watermark: Watermark,
    prompt: list[int],
    tokens: list[int],
    top_p: float,
    temperature: float = 1,
) -> dict[str, float | None]:
    """Compare `tokens` with what the unwatermarked target samples there, under `temperature` and `top_p`.

    Returns the metric fields of `GeneratedTextRecord`. `surprisal_gap` is in nats per token, and `gain` and
    `expected_gain`, which need a `reference` with the target's tokenizer, are in nats per text. A retokenized text can
    exceed a model's context length, and then only the tokens that fit are measured.
    """
    max_length = min(runner.max_length for runner in (target, reference) if runner)
    if not (tokens := tokens[: max(0, max_length - len(prompt))]):
        return {}
    target_logprobs, token_ids = compute_position_logprobs(target, prompt, tokens), torch.tensor(tokens)[:, None]
    probabilities = apply_top_p(scale_logits(target_logprobs, [temperature]).softmax(-1), top_p)
    measures = {
        "excess_z": compute_excess_z(watermark, prompt, tokens, probabilities) if watermark.has_token_scores else None,
        "surprisal_gap": float(
            ((probabilities * target_logprobs).sum(1) - target_logprobs.gather(1, token_ids)[:, 0]).mean()
        ),
        "perplexity": math.exp(-target_logprobs.gather(1, token_ids).mean()),
    }
    if reference is None:
        return measures
    reference_logprobs = compute_position_logprobs(reference, prompt, tokens)
    vocabulary_size = min(target_logprobs.shape[1], reference_logprobs.shape[1])
    gain = target_logprobs[:, :vocabulary_size] - reference_logprobs[:, :vocabulary_size]
    return measures | {
        "gain": float(gain.gather(1, token_ids).sum()),
        "expected_gain": float((probabilities[:, :vocabulary_size] * gain).sum()),
    }


def compute_excess_z(watermark: Watermark, prompt: list[int], tokens: list[int], probabilities: Tensor) -> float:
    """Return the z-score of `tokens` relative to its mean under the [token, vocabulary] `probabilities`."""
    max_z = max(
        _compute_key_excess_z(key_watermark, prompt, tokens, probabilities)
        for key_watermark in watermark.key_watermarks
    )
    return apply_sidak_correction(max_z, len(watermark.key_watermarks))


def apply_sidak_correction(max_z: float, key_count: int) -> float:
    """Rescale the maximum z over `key_count` keys so that it is standard normal for unwatermarked text."""
    return (
        max_z
        if key_count == 1 or max_z > MAX_CORRECTED_Z
        else float(special.ndtri_exp(key_count * special.log_ndtr(max_z)))
    )


def _compute_key_excess_z(watermark: Watermark, prompt: list[int], tokens: list[int], probabilities: Tensor) -> float:
    # The first tokens may lack a complete context, so `contexts` can be shorter than `tokens`.
    contexts = watermark.get_reply_contexts([*prompt, *tokens], len(tokens))[:-1]
    if not (count := len(contexts)):
        return 0.0
    rows, candidates, weights = _select_candidates(probabilities[-count:], watermark.has_expensive_scores)
    token_scores = watermark.score(contexts, np.array(tokens[-count:]))
    candidate_scores = watermark.score(contexts[rows], candidates)
    return float((token_scores.sum() - weights @ candidate_scores) / (watermark.null_std * math.sqrt(count)))


def _select_candidates(probabilities: Tensor, is_sampled: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the positions, token ids and weights that approximate an expectation under `probabilities`.

    They cover every nonzero probability, or if `is_sampled` the top tokens and a systematic sample of the tail.
    """
    if is_sampled:
        top = probabilities.topk(EXACT_CANDIDATES)
        cumulative = probabilities.scatter(1, top.indices, 0).cumsum(1)
        tail_mass = cumulative[:, -1:]
        quantiles = tail_mass * (torch.arange(SAMPLED_CANDIDATES) + 0.5) / SAMPLED_CANDIDATES
        sampled_ids = torch.searchsorted(cumulative, quantiles).clamp(max=probabilities.shape[1] - 1)
        probabilities = torch.zeros_like(probabilities).scatter(1, top.indices, top.values)
        probabilities.scatter_add_(1, sampled_ids, (tail_mass / SAMPLED_CANDIDATES).expand_as(sampled_ids))
    rows, tokens = np.nonzero(probabilities.numpy())
    return rows, tokens, probabilities.numpy()[rows, tokens].astype(np.float64)


def compute_kl_divergence(logits: Tensor, true_logits: Tensor) -> list[float]:
    """Return KL(softmax(logits) ‖ softmax(true_logits)) in nats for each row of two [row, vocabulary] tensors."""
    logprobs, true_logprobs = logits.double().log_softmax(-1), true_logits.double().log_softmax(-1)
    return (logprobs.exp() * (logprobs - true_logprobs)).nansum(-1).tolist()


def compute_oracle_perplexity(oracle: ModelRunner, vocabulary: Vocabulary, prompt: str, text: str) -> float | None:
    """Return the perplexity of `text` under `oracle`, with its own tokenizer. A long prompt is left-truncated."""
    tokens = vocabulary.encode(text, as_prompt=False)[: oracle.max_length - 1]
    if not tokens:
        return None
    context = vocabulary.encode(prompt)[len(tokens) - oracle.max_length :]
    return compute_perplexity(oracle, context, tokens)
