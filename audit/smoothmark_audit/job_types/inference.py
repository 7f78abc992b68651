"""Measures how well the paper's Equation 3 separates green from red tokens as the prefix count grows."""

import math
from collections.abc import Collection

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.declarations import Need
from smoothmark_attacker.greenlist.smoothing_scores import PREFIX_BATCH_SIZE, compute_relative_positions
from smoothmark_audit import harness, models
from smoothmark_audit.jobs.job import Job, JobType
from smoothmark_audit.results.metrics import Histogram, InferenceResult
from smoothmark_audit.scenario import Scenario
from smoothmark_audit.scoring import intervals
from smoothmark_shared.errors import InputError

POSITION_METHODS = ("standard", "rank")
LIKELY_TOKENS = 100  # Self-Hash biases only probable tokens, so the others carry no signal even if green.
MAX_BINS, TOKENS_PER_BIN = 60, 5
HISTOGRAM_QUANTILES = (0.001, 0.999)  # Outliers would compress the histogram.
ScoresByMethod = dict[str, np.ndarray]  # One [vocabulary] array for each of POSITION_METHODS.


class InferenceJob(JobType[InferenceResult]):
    name, record_type = "Equation 3", InferenceResult

    def get_relevant_fields(self) -> Collection[str]:
        return (
            harness.MODEL_FIELDS
            | harness.WATERMARK_FIELDS
            | harness.ENDPOINT_FIELDS
            | {"chat", "top_p", "seed", "max_queries", "inference_prefixes"}
        )

    def validate_scenario(self, scenario: Scenario) -> None:
        if (
            models.load_watermark(scenario).changes_sampling
            or models.load_watermark(scenario).keeps_state
            or scenario.key_count > 1
            or min(scenario.inference_prefixes) < 1
        ):
            raise InputError("inference_prefixes needs a green-list watermark with one key, and counts of at least 1")

    def estimate_queries(self, job: Job[InferenceResult]) -> int:
        queries_per_distribution = models.load_vocabulary(job.scenario.reference).size // max(
            1, job.scenario.max_logprobs - 1
        )
        return max(job.scenario.inference_prefixes) * (1 + (queries_per_distribution if job.scenario.url else 1))

    def run_job(self, job: Job[InferenceResult]) -> InferenceResult:
        scenario, watermark = job.scenario, models.load_watermark(job.scenario)
        prefix_counts = sorted(set(scenario.inference_prefixes))
        with harness.start_environment(scenario, job.noise_seed, full_logprobs=True) as connector:
            # As in the paper, the prefixes are the positions of the endpoint's own replies.
            length = math.ceil(prefix_counts[-1] / len(job.prompts))
            attack, prompts = connector.create_attack(job.prompts, Need.ENDPOINT, length + watermark.context_width)
            request = CompletionRequest(prompts, {}, 1, scenario.seed, length, top_p=scenario.top_p, ignore_eos=True)
            completions = [
                [position.token_id for position in output.positions if position.token_id is not None]
                for output in attack.endpoint.request_completions(request)
            ]
            example = attack.vocabulary.encode(attack.settings.context, as_prompt=False)
            context = example[len(example) - watermark.context_width :]
            prefixes = [
                prompt + tokens[:end] + context
                for end in range(length, 0, -1)
                for prompt, tokens in zip(prompts, completions, strict=True)
            ]
            means, token_frequencies = _compute_mean_scores(attack, prefixes, prefix_counts)
        tokens = np.argsort(-token_frequencies)[: LIKELY_TOKENS if watermark.has_expensive_scores else None]
        is_green = watermark.score(np.tile(np.array(context, np.int64), (len(tokens), 1)), tokens) > watermark.null_mean
        final_scores = {method: scores[tokens] for method, scores in means[-1].items()}
        return InferenceResult(
            prefixes=prefix_counts,
            tokens=len(tokens),
            auc={
                method: [intervals.estimate_auc(scores[method][tokens], is_green) for scores in means]
                for method in POSITION_METHODS
            },
            roc={method: intervals.compute_roc(scores, is_green) for method, scores in final_scores.items()},
            histogram=_build_histogram(final_scores["standard"], is_green),
        )


def _compute_mean_scores(
    attack: Attack, prefixes: list[list[int]], prefix_counts: list[int]
) -> tuple[list[ScoresByMethod], np.ndarray]:
    """Return the mean scores at each of `prefix_counts`, and the reference's summed [vocabulary] probabilities."""
    sums = {method: np.zeros(attack.vocabulary.size) for method in POSITION_METHODS}
    token_frequencies, means = np.zeros(attack.vocabulary.size), []
    for previous_count, count in zip([0, *prefix_counts], prefix_counts, strict=False):
        for start in range(previous_count, count, PREFIX_BATCH_SIZE):
            batch = prefixes[start : min(count, start + PREFIX_BATCH_SIZE)]
            target, reference = attack.whole(batch), attack.reference.logprobs(batch)
            token_frequencies += np.exp(reference).sum(0)
            for method in POSITION_METHODS:
                sums[method] += (
                    compute_relative_positions(target, method) - compute_relative_positions(reference, method)
                ).sum(0)
        means.append({method: total / count for method, total in sums.items()})
    return means, token_frequencies


def _build_histogram(scores: np.ndarray, is_green: np.ndarray) -> Histogram:
    low, high = np.quantile(scores, HISTOGRAM_QUANTILES).tolist()
    edges = np.linspace(low, high, min(MAX_BINS, len(scores) // TOKENS_PER_BIN) + 1)
    green_counts, red_counts = (np.histogram(scores[mask], edges)[0].tolist() for mask in (is_green, ~is_green))
    return Histogram(edges=edges.tolist(), green=green_counts, red=red_counts)
