"""Per-process caches of models, vocabularies and watermarks, which consecutive jobs share."""

import json
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

from smoothmark_attacker.reference import ReferenceModel, align_vocabulary, have_same_tokens
from smoothmark_audit.scenario import Scenario
from smoothmark_server.watermarks import Watermark
from smoothmark_server.watermarks.external.loading import get_source_digest
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.errors import InputError
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.vocabulary import Vocabulary


def get_revision(name: str) -> str:
    """Return a Hub model's commit, or a hash of a directory's file sizes and times (weights are slow to hash)."""
    if not Path(name).is_dir():
        return _load_cached_vocabulary(name, None).revision or ""
    stats = [(path.name, path.stat()) for path in sorted(Path(name).iterdir()) if path.is_file()]
    return sha256(json.dumps([(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats]).encode()).hexdigest()


def _get_local_revision(name: str) -> str | None:
    """Return the cache key component that makes a modified model directory load again."""
    return get_revision(name) if Path(name).is_dir() else None


@lru_cache(8)
def _load_cached_vocabulary(name: str, revision: str | None) -> Vocabulary:
    return Vocabulary(name)


@lru_cache(3)  # The target, the reference and the oracle.
def _load_cached_runner(
    name: str, revision: str | None, device: str, dtype: str, backend: str, cache_mb: int, role: str
) -> ModelRunner:
    return ModelRunner.from_pretrained(name, device, dtype, cache_mb << 20, backend=backend)


@lru_cache(1)
def _load_cached_reference(model: ModelRunner, name: str, seed: int) -> ReferenceModel:
    return ReferenceModel(load_vocabulary(name), lambda: model, seed)


@lru_cache(1)
def _load_cached_watermark(settings_json: str, vocabulary: Vocabulary, source_digest: str) -> Watermark:
    return WatermarkSettings.model_validate_json(settings_json).build_watermark(vocabulary)


def load_vocabulary(name: str) -> Vocabulary:
    return _load_cached_vocabulary(name, _get_local_revision(name))


def load_runner(name: str, scenario: Scenario, role: str = "") -> ModelRunner:
    return _load_cached_runner(
        name, _get_local_revision(name), scenario.device, scenario.dtype, scenario.backend, scenario.cache_mb, role
    )


def load_target(scenario: Scenario) -> ModelRunner:
    assert scenario.target
    return load_runner(scenario.target, scenario)


def load_reference(scenario: Scenario) -> ReferenceModel:
    # The attacker needs a separate runner even for the target's checkpoint, since the server's is in use.
    name = scenario.reference
    return _load_cached_reference(
        load_runner(name, scenario, "attacker" if name == scenario.target else ""), name, scenario.seed
    )


def load_target_vocabulary(scenario: Scenario) -> Vocabulary:
    if not (scenario.tokenizer or scenario.target or scenario.has_reference):
        raise InputError("without a reference, pass the served model as --tokenizer")
    return load_vocabulary(scenario.tokenizer or scenario.target or scenario.reference)


def load_attacker_vocabulary(scenario: Scenario) -> Vocabulary:
    """Return the endpoint's tokenizer as the attacker uses it, padded like a reference that has its tokens."""
    reference = load_vocabulary(scenario.reference) if scenario.has_reference else None
    return align_vocabulary(load_target_vocabulary(scenario), reference)


def has_matching_reference(scenario: Scenario) -> bool:
    return scenario.has_reference and have_same_tokens(
        load_target_vocabulary(scenario), load_vocabulary(scenario.reference)
    )


def serialize_watermark_settings(scenario: Scenario) -> str:
    """Return the watermark settings, including the key, as canonical JSON."""
    return json.dumps(scenario.model_dump(include=set(WatermarkSettings.model_fields)), sort_keys=True)


def load_watermark(scenario: Scenario) -> Watermark:
    return _load_cached_watermark(
        serialize_watermark_settings(scenario), load_target_vocabulary(scenario), get_source_digest(scenario.watermark)
    )
