"""Applies each edit to the control's texts, which an edit job receives as its prompts."""

import math
from collections.abc import Collection

from smoothmark_attacker.edits import EDITS, Edit, edit, meaning_kept
from smoothmark_attacker.edits.entailment import ENTAILMENT_MODEL
from smoothmark_attacker.edits.settings import ParaphraseOptions
from smoothmark_attacker.edits.synonyms import EMBEDDING_MODEL
from smoothmark_audit import harness
from smoothmark_audit.jobs.job import Job, JobType
from smoothmark_audit.jobs.records import EditedTextsRecord, EditsRecord
from smoothmark_audit.scenario import Scenario

HEAVY_PASSES = 3  # The heavy rate equals this many independent passes at the default rate.
# The meaning that a cheap edit keeps is estimated from about this many changed sentences, spread over a job's texts.
SAMPLED_SENTENCE_COUNT = 32
QUERIES_PER_JUDGED_TEXT = 25  # The entailment model takes about as long for a sentence as gpt2 for this many tokens.


def list_edits(scenario: Scenario) -> list[str]:
    if scenario.edits is None:
        is_deployment = scenario.url or scenario.chat or scenario.system
        return [
            name for name in EDITS.names if not EDITS.load_class(name).costly or (name == "rewrite" and is_deployment)
        ]
    return [EDITS.validate_name(name) for name in scenario.edits]


def get_edit_rates(edit_class: type[Edit]) -> list[float]:
    """Return the edit's default rate, and the heavy rate unless it rounds to 1."""
    heavy_rate = round(1 - (1 - edit_class.default_rate) ** HEAVY_PASSES, 1)
    return (
        [edit_class.default_rate, heavy_rate] if edit_class.default_rate < heavy_rate < 1 else [edit_class.default_rate]
    )


class EditJob(JobType[EditsRecord]):
    record_type, uses_endpoint = EditsRecord, False

    def __init__(self, names: Collection[str]) -> None:
        self.name, self._names = f"edits ({', '.join(names)})", names

    def get_relevant_fields(self) -> Collection[str]:
        return harness.MODEL_FIELDS | {"seed", "edit_rates", "measure_meaning"}

    def get_extra_models(self) -> Collection[str]:
        paraphrasers = [
            options_class().paraphraser
            for name in self._names
            if issubclass(options_class := EDITS.load_class(name).Options, ParaphraseOptions)
        ]
        return [ENTAILMENT_MODEL, *[EMBEDDING_MODEL] * ("replace" in self._names), *paraphrasers]

    def get_implementation_classes(self) -> Collection[type]:
        return [EDITS.load_class(name) for name in self._names]

    def estimate_work(self, job: Job[EditsRecord]) -> int:
        edit_count = sum(len(job.scenario.edit_rates or get_edit_rates(EDITS.load_class(name))) for name in self._names)
        return job.scenario.measure_meaning * edit_count * len(job.prompts) * QUERIES_PER_JUDGED_TEXT

    def run_job(self, job: Job[EditsRecord]) -> EditsRecord:
        originals, edits = [row.text for row in job.prompts], []
        for name in self._names:
            edit_class = EDITS.load_class(name)
            uses_model = issubclass(edit_class.Options, ParaphraseOptions)
            options = job.scenario.model_dump(include={"device", "dtype"}) if uses_model else {}
            sample_size = None if edit_class.costly else math.ceil(SAMPLED_SENTENCE_COUNT / len(originals))
            for rate in sorted(set(job.scenario.edit_rates)) or get_edit_rates(edit_class):
                texts = edit(originals, name, rate=rate, seed=job.scenario.seed, **options)
                is_measured = edit_class.costly or job.scenario.measure_meaning
                scores = meaning_kept(originals, texts, sample_size) if is_measured else []
                edits.append(EditedTextsRecord(name=name, rate=rate, texts=texts, meaning_kept=scores))
        return EditsRecord(edits=edits)
