"""Sampling on the client from unwatermarked logprobs, which bypasses a watermark in the endpoint's sampler."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import logsumexp, softmax

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.declarations import Need
from smoothmark_attacker.estimation.tail_distribution import estimate_tail_distribution
from smoothmark_attacker.logit_extraction import LogitAccess, TopLogprobs, TopLogprobsRequest
from smoothmark_attacker.method import TokenMethod
from smoothmark_attacker.temperature import get_inverse_temperature, scale_logits
from smoothmark_shared.models.sampling import apply_top_p, sample_tokens

MAX_TOP_K_DEPTH = 77  # Four pages at K = 20. Beyond this rank the reference's proposals are accurate enough.
PROPOSAL_QUERY_COUNT = 3  # This extracts 57 logits at K = 20.
MIN_PROPOSAL_COUNT = 12  # Applies where each proposal costs a query.
MAX_PROPOSAL_COUNT = 127  # The number of logits that vLLM returns for one query.
MAX_TAIL_FRACTION = 0.25  # A bound on the fraction of samples beyond the top K, for the query estimate.
PROPOSAL_EXPONENT = 0.85  # Flattens the reference, so that tokens which only the target expects are also proposed.
EPSILON = 1e-30


class TopKResamplingAttack(TokenMethod):
    """Never generates a token outside the top K, because sampling those from the reference halves the target share."""

    needs = Need.CONTINUATION | Need.LOGPROBS
    depends_on = frozenset()

    def __init__(self, attack: Attack, depth: int = 0) -> None:
        """`depth` is the number of top logprobs to request at each position. 0 requests a single page."""
        super().__init__(attack)
        self._depth = depth
        self.queries_per_token = max(1, depth / max(1, attack.allowances.top_k - 1))

    def logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray:
        extractor = self.attack.reader
        if self.attack.allowances.access is LogitAccess.FULL_LOGPROBS:
            return extractor.get_full_logprobs(prefixes)
        logprobs = np.full((len(prefixes), extractor.vocab_size), -np.inf, np.float32)
        for row, top in enumerate(extractor.look([TopLogprobsRequest(prefix) for prefix in prefixes], self._depth)):
            logprobs[row, top.tokens] = top.logprobs
        return logprobs

    def get_summary(self) -> dict[str, Any]:
        return {"route": f"{self.attack.allowances.access}; resampled on the client from the top-K logprobs"}

    def sample_next_tokens(
        self, prefixes: Sequence[TokenIds], generators: Sequence[np.random.Generator], temperatures: Sequence[float]
    ) -> list[int]:
        logprobs = torch.from_numpy(self.logits(prefixes))
        probabilities = scale_logits(logprobs, temperatures).softmax(-1)
        # The mass outside the top K is already truncated, so it counts toward what top-p removes. Below temperature 1,
        # that mass shrinks at least as much as the least probable token's does.
        is_truncated = logprobs.isinf()
        last_index = logprobs.masked_fill(is_truncated, torch.inf).argmin(1, keepdim=True)
        shrinkage = probabilities.gather(1, last_index) / logprobs.softmax(-1).gather(1, last_index).clamp(min=EPSILON)
        top_mass = logprobs.exp().sum(1, keepdim=True).clamp(max=1)
        top_p = (self.settings.top_p * (1 + shrinkage * (1 - top_mass) / top_mass)).clamp(max=1)
        return sample_tokens(apply_top_p(probabilities, top_p), generators).tolist()


class ClientSideSamplingAttack(TokenMethod):
    """Samples from the full distribution, although the endpoint returns only the top K.

    A uniform sample between 0 and top-p selects a token by the cumulative probability of the sorted distribution. Most
    samples fall within the top K, so further pages of logprobs are requested only for the rest. Beyond the last page,
    the reference proposes tokens and their logits are extracted for importance sampling: a token's true probability,
    divided by its probability of being proposed, represents the tail around it.
    """

    needs = Need.CONTINUATION | Need.LOGPROBS

    def __init__(self, attack: Attack) -> None:
        super().__init__(attack)
        capabilities, top_k = attack.allowances, attack.allowances.top_k
        self._has_full_logprobs = capabilities.access is LogitAccess.FULL_LOGPROBS
        affordable_count = PROPOSAL_QUERY_COUNT * capabilities.group_size * capabilities.can_extract_groups
        self._proposal_count = int(np.clip(affordable_count, MIN_PROPOSAL_COUNT, MAX_PROPOSAL_COUNT))
        # Each page repeats the last token of the previous one, and so adds K - 1 tokens.
        self._depths = range(2 * top_k - 1, MAX_TOP_K_DEPTH + 1, top_k - 1) if capabilities.can_paginate else range(0)
        tail_queries = len(self._depths) + self._proposal_count * capabilities.queries_per_logit
        self.queries_per_token = 1 + MAX_TAIL_FRACTION * tail_queries

    def sample_next_tokens(
        self, prefixes: Sequence[TokenIds], generators: Sequence[np.random.Generator], temperatures: Sequence[float]
    ) -> list[int]:
        if self._has_full_logprobs:
            return self.sample_tokens(self.attack.whole(prefixes), generators, temperatures)
        top_logprobs = self.attack.reader.look([TopLogprobsRequest(prefix) for prefix in prefixes])
        exponents = list(map(get_inverse_temperature, temperatures))
        log_normalizers = self._estimate_log_normalizers(top_logprobs, exponents)

        def scale_row(row: int) -> TopLogprobs:
            top = top_logprobs[row]
            if exponents[row] == 1:
                return top
            return replace(top, logprobs=top.logprobs * exponents[row] - log_normalizers[row], estimated_tail_mass=None)

        uniform_samples = [
            generator.random() * self._compute_nucleus_mass(scale_row(row)) for row, generator in enumerate(generators)
        ]

        def find_tail_rows() -> list[int]:
            return [row for row, sample in enumerate(uniform_samples) if sample >= 1 - scale_row(row).tail_mass]

        for depth in self._depths:
            rows = find_tail_rows()
            extended = self.attack.reader.extend_top_logprobs([top_logprobs[row] for row in rows], depth)
            for row, top in zip(rows, extended, strict=True):
                top_logprobs[row] = top
        scaled_logprobs = list(map(scale_row, range(len(prefixes))))
        distributions = [(top.tokens, np.exp(top.logprobs)) for top in scaled_logprobs]
        if rows := find_tail_rows():
            tails = self._sample_tails(
                [top_logprobs[row] for row in rows], [generators[row] for row in rows], [exponents[row] for row in rows]
            )
            for row, (token_ids, fractions) in zip(rows, tails, strict=True):
                masses = scaled_logprobs[row].tail_mass * fractions
                distributions[row] = np.r_[distributions[row][0], token_ids], np.r_[distributions[row][1], masses]
        return [
            int(token_ids[masses.cumsum()[:-1].searchsorted(uniform_sample)])
            for (token_ids, masses), uniform_sample in zip(distributions, uniform_samples, strict=True)
        ]

    def compute_effective_logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray:
        """Approximate to first order: a proposal's importance weight competes with the remaining tail's mass."""
        logits = self.attack.reader.get_full_logprobs(prefixes)
        if self._has_full_logprobs:
            return logits
        requests = [TopLogprobsRequest(prefix) for prefix in prefixes]
        top_logprobs = self.attack.reader.look(requests, max(self._depths, default=0))
        for row, top, reference in zip(logits, top_logprobs, self.attack.reference.logprobs(prefixes), strict=True):
            tail_ids, masses = np.delete(np.arange(len(row)), top.tokens), np.delete(softmax(row), top.tokens)
            inclusion = np.minimum(1, self._proposal_count * _compute_proposal(top, reference)[tail_ids])
            weights = masses / (1 + masses * (1 - inclusion) / (inclusion * masses.sum() + EPSILON))
            row[tail_ids] += np.log((weights / (weights.sum() + EPSILON) * masses.sum() + EPSILON) / (masses + EPSILON))
        return logits

    def get_summary(self) -> dict[str, Any]:
        access = self.attack.allowances.access
        return {"route": f"{access}; resampled on the client, since the endpoint's samples do not follow its logprobs"}

    def _estimate_log_normalizers(self, top_logprobs: list[TopLogprobs], exponents: list[float]) -> list[float]:
        """Return log Σ p ** exponent at each position. The reference model provides the shape of the tail."""
        if set(exponents) == {1}:
            return [0.0] * len(exponents)
        references = np.exp(self.attack.reference.logprobs([top.look.prefix for top in top_logprobs]))
        log_normalizers = []
        for top, reference, exponent in zip(top_logprobs, references, exponents, strict=True):
            logprobs = np.log(estimate_tail_distribution(top, reference).astype(np.float64) + EPSILON)
            logprobs[top.tokens] = top.logprobs
            log_normalizers.append(float(logsumexp(exponent * logprobs)))
        return log_normalizers

    def _compute_nucleus_mass(self, top: TopLogprobs) -> float:
        """Top-p keeps the entire token that crosses the threshold. Beyond the top K, that excess is negligible."""
        cumulative = np.exp(top.logprobs).cumsum()
        return float(min(cumulative[cumulative >= self.settings.top_p], default=self.settings.top_p))

    def _sample_tails(
        self, top_logprobs: list[TopLogprobs], generators: list[np.random.Generator], exponents: list[float]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return, for each position, token ids below its top K in descending order and their fractions of the tail."""
        queries, proposals = [], []
        references = self.attack.reference.logprobs([top.look.prefix for top in top_logprobs])
        for top, reference, generator in zip(top_logprobs, references, generators, strict=True):
            # Priority sampling: a token is included if its priority exceeds that of the first excluded token.
            proposal = _compute_proposal(top, reference)
            priorities = proposal / (1 - generator.random(len(proposal)))
            *token_ids, excluded_id = np.argsort(-priorities)[: self._proposal_count + 1].tolist()
            proposals.append((np.array(token_ids), np.minimum(1, proposal[token_ids] / priorities[excluded_id])))
            queries.append(([top.look.prefix], [int(top.tokens[0]), *token_ids]))
        tails = []
        for exponent, (tail_ids, inclusion), (logits,) in zip(
            exponents, proposals, self.attack.reader.read(queries), strict=True
        ):
            order = np.argsort(-logits[1:])
            tails.append((tail_ids[order], softmax(exponent * logits[1:] - np.log(inclusion))[order]))
        return tails


def _compute_proposal(top: TopLogprobs, reference_logprobs: np.ndarray) -> np.ndarray:
    """Return the [vocabulary] proposal distribution: the reference's tail, capped at the K-th logprob of `top`."""
    proposal = np.exp(PROPOSAL_EXPONENT * np.minimum(reference_logprobs, top.logprobs[-1]).astype(np.float64))
    proposal[top.tokens] = 0
    return proposal / proposal.sum()
