"""White-box evaluation of a method and its texts, with the target's weights and the key."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

import numpy as np
import torch

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.declarations import Goal
from smoothmark_attacker.logit_extraction import FullVocabularyExtractor
from smoothmark_attacker.method import Method
from smoothmark_attacker.temperature import scale_logits
from smoothmark_audit import models
from smoothmark_audit.jobs.records import GeneratedTextRecord
from smoothmark_audit.results.metrics import Estimate
from smoothmark_audit.results.verdicts import MAX_RESIDUAL_Z
from smoothmark_audit.scenario import Scenario
from smoothmark_audit.scoring import intervals
from smoothmark_audit.scoring.measures import compute_kl_divergence, compute_oracle_perplexity, measure_text
from smoothmark_audit.scoring.recording import RecordingRunner
from smoothmark_server.engine.logprob_policy import LogprobPolicy
from smoothmark_server.watermarks import GreenListWatermark
from smoothmark_shared.models.sampling import create_rng

KL_BATCH_SIZE = 16
KL_STREAM, KEY_STREAM = 8, 9  # Independent random streams of the scenario's seed.
KEY_TEST_CONTEXTS, KEY_TEST_TOKENS = 16, 32  # A wrong key agrees on about half of these 512 green-list memberships.
MIN_KEY_AGREEMENT = 0.99


class Evaluator:
    def __init__(
        self,
        scenario: Scenario,
        noise_seed: int,
        method: Method,
        texts: Sequence[GeneratedTextRecord],
        recorded_target: RecordingRunner | None = None,
    ) -> None:
        """`recorded_target` is the runner that generated `texts`, if it recorded their logprobs."""
        self._scenario, self._noise_seed, self._method = scenario, noise_seed, method
        self._watermark = models.load_watermark(scenario)
        self._target = models.load_target(scenario) if scenario.target else None
        # The measures that need whole distributions are compared with the attacks', so they use the same prompts.
        full_count = 0 if scenario.perplexity_only else scenario.attack_texts or len(texts)
        other_texts = texts[full_count:]
        target = recorded_target or (RecordingRunner(self._target) if self._target else None)
        perplexities = target.compute_perplexities(other_texts) if target else [None] * len(other_texts)
        measures = [*map(self._measure_text, texts[:full_count]), *({"perplexity": value} for value in perplexities)]
        self.texts = [
            text.model_copy(update=values | self._measure_with_oracle(text))
            for text, values in zip(texts, measures, strict=True)
        ]

    def compute_watermark_kl(self) -> list[float]:
        """Return KL(watermarked sampling distribution ‖ target) at each sampled position, in nats."""
        divergences, watermark = [], self._watermark.key_watermarks[0]
        if watermark.keeps_state:  # A prefix does not determine its distribution.
            return []
        for prefixes, generated_counts, temperatures, raw_logits in self._sample_positions():
            target_logits = scale_logits(raw_logits, temperatures)
            watermarked_logits = (
                watermark.mark_replies(prefixes, generated_counts, target_logits)
                if watermark.marks_last
                else scale_logits(watermark.mark_replies(prefixes, generated_counts, raw_logits), temperatures)
            )
            if watermark.changes_sampling:
                watermarked_logits = torch.stack(
                    list(map(watermark.steer, prefixes, generated_counts, watermarked_logits.softmax(-1)))
                ).log()
            divergences += compute_kl_divergence(watermarked_logits.cpu(), target_logits.cpu())
        return divergences

    def compute_attack_kl(self, create_method: Callable[[Attack], Method]) -> list[float]:
        """Return KL(method's effective distribution ‖ target) at each sampled position, in nats.

        `create_method` builds a copy of the method that reads the target's logits directly, so no query is sent or
        counted. The list is empty if logits cannot describe the method's sampling.
        """
        if not (self._target and self._scenario.kl_positions and self._has_effective_logits()):
            return []
        method, attack, target = self._method, self._method.attack, self._target
        logprob_policy = LogprobPolicy(self._scenario, self._noise_seed)

        def compute_visible_logprobs(prefixes: Sequence[TokenIds]) -> np.ndarray:
            raw_logits = target.compute_next_logits(prefixes)
            logits = self._watermark.mark(prefixes, raw_logits) if logprob_policy.includes_watermark else raw_logits
            return logprob_policy.perturb_logprobs(logits.log_softmax(-1).cpu().numpy()).astype(np.float32)

        if method.needs:
            method = create_method(
                attack.with_extractor(
                    FullVocabularyExtractor(compute_visible_logprobs, attack.vocabulary.size, attack.allowances)
                )
            )
            method.restore(self._method.state())
        divergences = []
        for prefixes, _, temperatures, target_logits in self._sample_positions():
            if (effective_logits := method.compute_effective_logits(prefixes)) is None:
                return []
            divergences += compute_kl_divergence(
                scale_logits(effective_logits, temperatures).cpu(), scale_logits(target_logits, temperatures).cpu()
            )
        return divergences

    def estimate_auc(self) -> Estimate | None:
        """Estimate the AUC of the method's green scores, if the watermark has one fixed green list."""
        watermark, green_scores = self._watermark, self._method.get_green_scores()
        if green_scores is None or not isinstance(watermark, GreenListWatermark) or watermark.context_width:
            return None
        (scored_ids,) = green_scores.nonzero()  # A short run scans only part of the vocabulary.
        is_green = watermark.green_list(())[scored_ids]
        return (
            intervals.estimate_auc(green_scores[scored_ids], is_green) if 0 < is_green.sum() < len(is_green) else None
        )

    def confirm_key(self) -> bool | None:
        """Return whether the method's recovered key gives the true key's green lists, or None if it has no key."""
        if (recovered_key := self._method.key) is None or not self._watermark.has_token_scores:
            return None
        rng, vocabulary_size = create_rng(self._scenario.seed, KEY_STREAM), self._method.attack.vocabulary.size
        width = max(recovered_key.context_width, self._watermark.context_width)
        prefixes = rng.integers(vocabulary_size, size=(KEY_TEST_CONTEXTS, width))
        tokens = rng.integers(vocabulary_size, size=(KEY_TEST_CONTEXTS, KEY_TEST_TOKENS))
        predicted_green = np.concatenate(
            [recovered_key.is_green(prefix.tolist(), row) for prefix, row in zip(prefixes, tokens, strict=True)]
        )
        contexts = prefixes[:, width - self._watermark.context_width :].repeat(KEY_TEST_TOKENS, axis=0)
        return any(
            ((watermark.score(contexts, tokens.ravel()) > watermark.null_mean) == predicted_green).mean()
            >= MIN_KEY_AGREEMENT
            for watermark in self._watermark.key_watermarks
        )

    def _has_effective_logits(self) -> bool:
        """Logits show neither a watermark that acts during sampling nor which of several keys a reply uses."""
        if not self._method.needs:
            return True
        if self._watermark.key_watermarks[0].keeps_state:
            return False
        excess_z = [text.excess_z for text in self.texts if text.excess_z is not None]
        is_watermarked = not excess_z or fmean(excess_z) > MAX_RESIDUAL_Z
        is_applied_in_sampling = is_watermarked and (self._watermark.changes_sampling or self._watermark.marks_last)
        return not (is_applied_in_sampling or self._scenario.key_count > 1 or self._method.goal is Goal.FORGE)

    def _measure_text(self, text: GeneratedTextRecord) -> dict[str, float | None]:
        scenario, measures = self._scenario, dict[str, float | None]()
        if self._target:
            attack = self._method.attack
            reference = attack.reference.runner if attack.has_matching_reference else None
            measures |= measure_text(
                self._target,
                reference,
                self._watermark,
                text.prompt_ids,
                text.token_ids,
                scenario.top_p,
                text.temperature,
            )
        if scenario.target == scenario.reference:  # The target share is undefined if the two models are the same.
            measures |= {"gain": None, "expected_gain": None}
        return measures

    def _measure_with_oracle(self, text: GeneratedTextRecord) -> dict[str, float | None]:
        if not (name := self._scenario.oracle):
            return {}
        oracle, vocabulary = models.load_runner(name, self._scenario), models.load_vocabulary(name)
        return {"oracle_perplexity": compute_oracle_perplexity(oracle, vocabulary, text.prompt, text.text)}

    def _sample_positions(self) -> Iterator[tuple[list[list[int]], list[int], list[float], torch.Tensor]]:
        """Yield batches of prefixes, their generated token counts, their temperatures and the target's logits."""
        if self._target is None:
            return
        positions = [(text, end) for text in self.texts for end in range(len(text.token_ids))]
        order = create_rng(self._scenario.seed, KL_STREAM).permutation(len(positions))
        attack, max_length = (
            self._method.attack,
            min(self._target.max_length, self._method.attack.vocabulary.max_length),
        )
        rows = [
            (prefix, end, text.temperature)
            for text, end in (positions[index] for index in np.sort(order[: self._scenario.kl_positions]))
            # A retokenized prefix can exceed the context length.
            if len(prefix := attack.retokenize(text.prompt_ids + text.token_ids[:end])) <= max_length
        ]
        for start in range(0, len(rows), KL_BATCH_SIZE):
            prefixes, generated_counts, temperatures = map(list, zip(*rows[start : start + KL_BATCH_SIZE], strict=True))
            yield prefixes, generated_counts, temperatures, self._target.compute_next_logits(prefixes)
