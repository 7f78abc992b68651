"""Selects each repetition's key, and derives the secrets that must be independent of the attacker's seed."""

import os
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, Self

from smoothmark_audit import models
from smoothmark_audit.scenario import Scenario
from smoothmark_server.keys.records import StoredWatermark
from smoothmark_server.keys.selection import select_candidates
from smoothmark_server.watermarks.primitives.keyed_functions import derive_key
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.errors import InputError

SEED_STEP = 2  # The seed increment between repetitions. The odd offsets seed the null texts.
TOKENIZER_TEST_TEXT = "Two tokenizers seldom cut 1,234 words alike."
SEED_BITS = 30  # Every server accepts a seed of this size.


@dataclass(frozen=True)
class Repetition:
    """A scenario under one key and one seed."""

    key_index: int
    index: int
    scenario: Scenario
    private_seed: int = field(repr=False)  # Seeds the logprob noise and the sample of human texts.

    def with_settings(self, **settings: Any) -> Self:
        return replace(self, scenario=self.scenario.model_copy(update=settings))


def list_endpoint_watermarks(scenario: Scenario) -> list[StoredWatermark]:
    """List a running endpoint's possible watermarks, newest first: its settings completed from the key file."""
    provided_settings = scenario.model_dump(include=scenario.model_fields_set & set(WatermarkSettings.model_fields))
    if not scenario.has_key and (environment_key := os.environ.get("SMOOTHMARK_KEY")):
        provided_settings["key"] = environment_key
    candidates = select_candidates(**provided_settings)
    if candidates[0].settings is None:  # An older watermark must not be audited in place of the current one.
        raise InputError(f"cannot audit {candidates[0].format_error()}")
    return [candidate.settings for candidate in candidates if candidate.settings]


def with_watermark(scenario: Scenario, watermark: StoredWatermark) -> Scenario:
    updates = watermark.model_dump(include=set(WatermarkSettings.model_fields))
    # The served model's vocabulary can be padded to another size than the reference's, which changes a green list.
    if not (scenario.tokenizer or scenario.target) and "model" in watermark.model_fields_set:
        if not scenario.has_reference:
            return scenario.model_copy(update=updates | {"tokenizer": watermark.model})
        served_ids, reference_ids = (
            models.load_vocabulary(name).encode(TOKENIZER_TEST_TEXT) for name in (watermark.model, scenario.reference)
        )
        updates |= {"tokenizer": watermark.model} if served_ids == reference_ids else {}
    return scenario.model_copy(update=updates)


def plan_repetitions(scenario: Scenario, secret: int, *, hide_seed: bool) -> list[Repetition]:
    """Return `key_repeats * seed_repeats` repetitions of `scenario`.

    Keys and noise seeds derive from the provided key, which makes a study reproducible, or else from the store's
    `secret`. With `hide_seed`, so does the sampling seed: a reader who knew it could regenerate the texts and test a
    candidate key against their scores.
    """
    if scenario.has_key and not scenario.url:
        provided_key = scenario.model_dump_json(include={"key", "watermark_config"})
        secret = int.from_bytes(sha256(provided_key.encode()).digest())
    if scenario.key_repeats > 1 and scenario.model_copy(update={"key": None}).has_key:
        raise InputError("key_repeats derives its own keys, so watermark_config must not contain a key")
    seed = derive_key(secret, f"seed {scenario.seed}") % 2**SEED_BITS if hide_seed else scenario.seed
    repetitions: list[Repetition] = []
    for key_index in range(scenario.key_repeats):
        key = {"key": derive_key(secret, f"key {key_index}")} if key_index else {}
        keyed_scenario = scenario.with_derived_key(secret).model_copy(update=key)
        for _ in range(scenario.seed_repeats):
            seeded_scenario = keyed_scenario.model_copy(update={"seed": seed + SEED_STEP * len(repetitions)})
            repetitions.append(
                Repetition(
                    key_index, len(repetitions), seeded_scenario, derive_key(secret, f"noise {len(repetitions)}")
                )
            )
    models.load_watermark(repetitions[0].scenario)  # Reject invalid watermark settings before any job runs.
    return repetitions
