"""Builds the results of a scenario and its sources from the records of its jobs."""

from functools import partial
from statistics import fmean
from typing import Any

from smoothmark_attacker.edits import EDITS, compute_changed_fraction, is_edit_applied
from smoothmark_audit import models
from smoothmark_audit.aggregation.evaluation import build_evaluation_result
from smoothmark_audit.aggregation.pooling import (
    collect_measure,
    estimate_bit_accuracy,
    estimate_job_metrics,
    estimate_kind_metrics,
    estimate_mean,
    estimate_proportion,
    estimate_text_metrics,
    get_cluster_index,
    merge_request_logs,
)
from smoothmark_audit.job_types import get_generation_job
from smoothmark_audit.job_types.controls import CONTROL
from smoothmark_audit.job_types.repeated_requests import WEIGHTS_ORIGIN
from smoothmark_audit.jobs.executor import CachingExecutor
from smoothmark_audit.jobs.job import Job
from smoothmark_audit.planning.keys import Repetition
from smoothmark_audit.planning.scenario_plan import ScenarioPlan, TextBatch
from smoothmark_audit.results.metrics import (
    PER_TEXT,
    EditResult,
    EndpointResult,
    Estimate,
    LengthResult,
    RepeatedRequestsResult,
    SourceResult,
    TextSample,
    TextScore,
)
from smoothmark_audit.results.model import ScenarioResult
from smoothmark_audit.scenario import Study
from smoothmark_audit.scoring import human, intervals
from smoothmark_audit.scoring.diversity import measure_diversity
from smoothmark_audit.scoring.text_scorer import RateFlags, TextScorer
from smoothmark_server import watermarks
from smoothmark_server.policy import ApiPolicy

SAMPLE_COUNT = 2
LENGTHS = (10, 20, 30, 40, 50, 75, 100, 150, 200, 300, 500, 750, 1000)
# These need a score for each token, or logits that depend only on the prefix.
TOKEN_LEVEL_MEASURES = (
    "token z", "excess z", "the two-sided test", "passage search", "green tokens", "green-list AUC",
    "KL of the endpoint and attacks", "confirmation of a recovered key",
)  # fmt: skip
# Under a real key, a method's other details are omitted, since they could narrow a search for the key.
PUBLIC_DETAILS = frozenset({"route", "context_width", "delta", "gamma", "shift", "offset", "prefixes"})


class ResultAssembler:
    def __init__(self, study: Study, executor: CachingExecutor) -> None:
        self._study, self._executor = study, executor
        self._scorers: dict[tuple[ScenarioPlan, int], TextScorer] = {}
        self._batch_scores: dict[Job, list[TextScore]] = {}
        self._human_scores: dict[tuple[object, ...], list[tuple[float, RateFlags]]] = {}

    def build_source_result(self, plan: ScenarioPlan, name: str, scenario_index: int = 0) -> SourceResult:
        batches = plan.batches[name]
        records = [self._executor[batch.job] for batch in batches]
        texts = [text for record in records for text in record.texts]
        scores = [score for batch in batches for score in self._score_batch(plan, batch)]
        estimates = estimate_text_metrics(plan, scores, texts) | estimate_job_metrics(plan, batches, records)
        status_record = next((record for record in records if record.status != "complete"), records[0])
        queries, tokens = sum(record.queries for record in records), sum(len(text.token_ids) for text in texts)
        prompt_tokens = sum(record.prompt_tokens for record in records)
        confirmed = [record.key_confirmed for record in records if record.key_confirmed is not None]
        scorer = self._get_scorer(plan, plan.repetitions[0])
        return SourceResult(
            name=name,
            setting=scenario_index,
            goal=get_generation_job(name).goal,
            # An attack that found a route in any repetition counts as complete.
            status="complete" if texts and status_record.status == "no route" else status_record.status,
            reason=status_record.reason,
            # A running endpoint's quota is shared by the entire audit, so it says nothing about this attack.
            stopped_by_quota=status_record.stopped_by_quota and not plan.scenario.url,
            missing_reference=status_record.missing_reference,
            alarm=None if status_record.alarm is None else any(record.alarm for record in records),
            key_confirmed=all(confirmed) if confirmed else None,
            queries=queries,
            queries_computed=any(record.queries_computed for record in records),
            queries_per_token=queries / tokens if tokens else None,
            cost=(queries * self._study.price + prompt_tokens * self._study.prompt_price) / 1e6,
            ledger=merge_request_logs([record.ledger for record in records]),
            seconds=round(sum(record.seconds for record in records), 1),
            texts=len(texts),
            tokens=tokens,
            false_positive_rate=scorer.threshold.false_positive_rate,
            unjudged_count=sum(bool(score.too_short) for score in scores),
            intervals={measure: estimate for measure, estimate in estimates.items() if estimate},
            details={
                key: value for key, value in records[0].details.items() if plan.shows_texts or key in PUBLIC_DETAILS
            },
            kinds=estimate_kind_metrics(plan, scores),
            per_text={measure: collect_measure(plan, scores, measure)[0] for measure in PER_TEXT},
            scores=scores,
            samples=[
                TextSample(
                    index=text.index,
                    prompt=text.prompt,
                    pieces=scorer.classify_text(text.text, show_classes=plan.shows_texts),
                    z=score.detector_z,
                )
                for text, score in zip(records[0].texts[: SAMPLE_COUNT * plan.shows_texts], scores, strict=False)
            ],
        )

    def build_scenario_result(self, plan: ScenarioPlan, scenario_index: int) -> ScenarioResult:
        scenario, first_repetition = plan.scenario, plan.repetitions[0]
        watermark, key_repetitions = (
            models.load_watermark(first_repetition.scenario),
            plan.repetitions[:: scenario.seed_repeats],
        )
        scorer = self._get_scorer(plan, first_repetition)
        threshold = scorer.threshold
        if plan.hides_seed:  # Exact statistics of texts that others possess would help to test a candidate key.
            rounded = {"z": round(threshold.z, 1), "two_sided": tuple(round(z, 1) for z in threshold.two_sided)}
            threshold = threshold if threshold.basis == "nominal" else threshold.model_copy(update=rounded)
        defense = scenario.model_dump(include={*ApiPolicy.model_fields, "key_count"}, exclude_defaults=True)
        config = scenario.to_public_json()["watermark_config"]
        return ScenarioResult(
            name=scenario.name,
            watermark=scenario.watermark,
            delta=None if scenario.url else scenario.delta,
            offset=scenario.offset,
            threshold=threshold,
            inference=self._executor[plan.inference_job] if plan.inference_job else None,
            context_width=None if scorer.is_external else watermark.context_width,
            not_measured=list(TOKEN_LEVEL_MEASURES) if scorer.is_external else [],
            weaknesses=watermark.list_weaknesses(),
            key_assessed=_is_key_assessed(watermark),
            look_count=scenario.look_count,
            guard=scenario.guard_policy.to_toml() if scenario.guard_policy else None,
            defence=defense | ({"watermark_config": config} if config and not scenario.url else {}),
            for_comparison=plan.for_comparison,
            endpoint=self._executor[plan.endpoint_probe].endpoint if plan.needs_probe else EndpointResult(),
            control=self.build_source_result(plan, CONTROL.name, scenario_index),
            lengths=self._build_length_results(plan),
            human=human.build_human_result(
                scenario, [self._score_human_texts(plan, repetition) for repetition in key_repetitions]
            ),
            edits=self.score_edits(plan),
            diversity=self._build_diversity_result(plan),
            evaluation=build_evaluation_result(
                plan, self._executor, partial(self._get_scorer, plan), _list_lengths(plan)
            )
            if scenario.evaluate
            else None,
            not_run=plan.skipped_attacks,
        )

    def _build_diversity_result(self, plan: ScenarioPlan) -> RepeatedRequestsResult | None:
        record = plan.repeated_requests_job and self._executor[plan.repeated_requests_job]
        if not (record and (watermarked := measure_diversity(record.watermarked))):
            return None
        unwatermarked, origin = record.unwatermarked, record.unwatermarked_origin
        if plan.baseline_replies_job:
            texts, count = self._executor[plan.baseline_replies_job].texts, plan.scenario.repeated_requests
            unwatermarked = [
                [text.text for text in texts[start : start + count]] for start in range(0, len(texts), count)
            ]
            origin = WEIGHTS_ORIGIN
        return RepeatedRequestsResult(
            watermarked=watermarked,
            unwatermarked=measure_diversity(unwatermarked),
            unwatermarked_origin=origin,
            queries=record.queries,
        )

    def _get_scorer(self, plan: ScenarioPlan, repetition: Repetition) -> TextScorer:
        """Cache only the latest plan's scorers, since a watermark's cached green lists are large."""
        if (cache_key := (plan, repetition.key_index)) not in self._scorers:
            self._scorers = {
                cached_key: scorer for cached_key, scorer in self._scorers.items() if cached_key[0] is plan
            }
            self._scorers[cache_key] = self._create_scorer(plan, repetition)
        return self._scorers[cache_key]

    def _create_scorer(self, plan: ScenarioPlan, repetition: Repetition) -> TextScorer:
        scenario = repetition.scenario
        if plan.null_texts_job:
            texts = self._executor[plan.null_texts_job].texts
            sequences = models.load_target_vocabulary(scenario).encode_all(texts, as_prompt=False)
            return TextScorer(scenario, [ids[: scenario.max_tokens] for ids in sequences], "unwatermarked")
        passages = human.sample_human_passages(scenario, repetition.private_seed) if scenario.human_texts else ()
        return TextScorer(scenario, passages, "human")

    def _score_batch(self, plan: ScenarioPlan, batch: TextBatch) -> list[TextScore]:
        texts = self._executor[batch.job].texts
        if batch.job not in self._batch_scores:
            scorer, strings = self._get_scorer(plan, batch.repetition), [text.text for text in texts]
            control = next(other for other in plan.batches[CONTROL.name] if other.repetition is batch.repetition)
            accuracies = scorer.message_scorer.score_texts(
                strings, [text.text for text in self._executor[control.job].texts]
            )
            self._batch_scores[batch.job] = [
                score.model_copy(update={"bit_accuracy": accuracy})
                for score, accuracy in zip(scorer.score_texts(strings), accuracies, strict=True)
            ]
        return [
            score.model_copy(
                update=_build_row_fields(plan, batch, text.index, text.text)
                | text.model_dump(include=set(PER_TEXT))
                | {"tokens": len(text.token_ids)}
            )
            for text, score in zip(texts, self._batch_scores[batch.job], strict=True)
        ]

    def _build_length_results(self, plan: ScenarioPlan) -> list[LengthResult]:
        lengths = _list_lengths(plan)
        flags: dict[int, list[tuple[RateFlags, int]]] = {length: [] for length in lengths}
        for batch in plan.batches[CONTROL.name]:
            texts = [text.text for text in self._executor[batch.job].texts]
            for length, text_flags in self._get_scorer(plan, batch.repetition).flag_by_length(texts, lengths).items():
                flags[length] += [
                    (pair, get_cluster_index(plan, batch.repetition.key_index, batch.repetition.index))
                    for pair in text_flags
                ]
        results = []
        for length, flags_and_groups in flags.items():
            groups = [group for _, group in flags_and_groups]
            flagged, by_default = (
                intervals.estimate_proportion(
                    [pair[rate_index] for pair, _ in flags_and_groups], groups, look_count=plan.scenario.look_count
                )
                for rate_index in (0, 1)
            )
            if flagged and by_default:
                results.append(LengthResult(tokens=length, flagged=flagged, flagged_by_default=by_default))
        return results

    def _score_human_texts(self, plan: ScenarioPlan, repetition: Repetition) -> list[tuple[float, RateFlags]]:
        """Cache the scores, which are equal for scenarios that differ only in their API policy or sampling."""
        scenario = repetition.scenario
        is_built_in = _is_built_in(models.load_watermark(scenario))  # No built-in detector depends on δ.
        cache_key = (
            models.serialize_watermark_settings(scenario.model_copy(update={"delta": 0} if is_built_in else {})),
            models.load_target_vocabulary(scenario).name,
            scenario.max_tokens,
            scenario.human_texts,
            scenario.text_field,
            scenario.requested_rate,
        )
        if cache_key not in self._human_scores:
            self._human_scores[cache_key] = TextScorer(scenario).score_human_texts(
                human.sample_human_passages(scenario, repetition.private_seed)
            )
        return self._human_scores[cache_key]

    def score_edits(self, plan: ScenarioPlan) -> list[EditResult]:
        rows: dict[tuple[str, float], list[tuple[TextScore, TextScore, float]]] = {}
        for batch, job in plan.edit_jobs:
            scorer = self._get_scorer(plan, batch.repetition)
            indices = [text.index for text in self._executor[batch.job].texts if text.text.strip()]
            for edited in self._executor[job].edits:
                cleaned, raw = scorer.score_documents(edited.texts), scorer.score_without_cleaning(edited.texts)
                for index, text in enumerate(edited.texts):
                    fields = _build_row_fields(plan, batch, indices[index], text) | {
                        "meaning_kept": edited.meaning_kept[index] if edited.meaning_kept else None
                    }
                    fields["bit_accuracy"] = scorer.message_scorer.score_edit(job.prompts[index].text, text)
                    rows.setdefault((edited.name, edited.rate), []).append(
                        (
                            cleaned[index].model_copy(update=fields | {"z": raw[index].z}),
                            raw[index].model_copy(update=fields),
                            compute_changed_fraction(job.prompts[index].text, text),
                        )
                    )
        results = []
        for (name, rate), edit_rows in rows.items():
            scores, raw_scores, changed_fractions = zip(*edit_rows, strict=True)
            results.append(
                EditResult(
                    name=name,
                    rate=rate,
                    flagged=estimate_proportion(plan, scores, "flagged"),
                    z=estimate_mean(plan, scores, "detector_z"),
                    meaning_kept=estimate_mean(plan, scores, "meaning_kept")
                    or self._get_shared_meaning(plan, name, rate),
                    bit_accuracy=estimate_bit_accuracy(plan, scores),
                    scores=list(scores),
                    kinds=estimate_kind_metrics(plan, scores),
                    changed_fraction=fmean(changed_fractions),
                    applied=is_edit_applied(EDITS.load_class(name), rate, changed_fractions),
                    flagged_without_cleaning=estimate_proportion(plan, raw_scores, "flagged"),
                    z_without_cleaning=estimate_mean(plan, raw_scores, "detector_z"),
                )
            )
        return results

    def _get_shared_meaning(self, plan: ScenarioPlan, name: str, rate: float) -> Estimate | None:
        edits = [edit for _, job in plan.meaning_source.edit_jobs for edit in self._executor[job].edits]
        scores = [score for edit in edits if (edit.name, edit.rate) == (name, rate) for score in edit.meaning_kept]
        return intervals.estimate_mean(scores)


def _list_lengths(plan: ScenarioPlan) -> list[int]:
    return [length for length in LENGTHS if length < plan.scenario.max_tokens] + [plan.scenario.max_tokens]


def _is_built_in(watermark: watermarks.Watermark) -> bool:
    return type(watermark.key_watermarks[0]).__module__.startswith(f"{watermarks.__name__}.")


def _build_row_fields(plan: ScenarioPlan, batch: TextBatch, index: int, text: str) -> dict[str, Any]:
    """Return the `TextScore` fields that identify the text at `index` of `batch`."""
    return {
        "key_number": batch.repetition.key_index,
        "repeat": batch.repetition.index,
        "index": batch.first_index + index,
        "kind": plan.get_kind(batch.first_index + index),
        "text": text if plan.shows_texts else None,
    }


def _is_key_assessed(watermark: watermarks.Watermark) -> bool:
    """A plug-in can hold a key other than `params.key`, so it is assessed only if it lists its own weaknesses."""
    scheme, built_in_prefix = type(watermark.key_watermarks[0]), f"{watermarks.__name__}."
    has_own_weaknesses = not scheme.list_weaknesses.__module__.startswith(built_in_prefix)
    return _is_built_in(watermark) or has_own_weaknesses
