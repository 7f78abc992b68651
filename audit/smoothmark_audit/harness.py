"""Starts a server and an attacker for a scenario, connected only by a socket."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from logging.handlers import BufferingHandler
from typing import Any

from smoothmark_attacker.connector import Connector
from smoothmark_attacker.settings import AttackerVisibleSettings, AttackSettings
from smoothmark_audit import models
from smoothmark_audit.jobs.progress import track_request_log
from smoothmark_audit.scenario import Scenario
from smoothmark_server.engine.engine import Engine
from smoothmark_server.guard import guarding
from smoothmark_server.policy import ApiPolicy
from smoothmark_server.serve import serve_engine
from smoothmark_server.settings import ServerSettings
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.errors import validate_model
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.wire import ALL_LOGPROBS

MAX_COMPLETION_BATCH_SIZE = 64  # The server's default `max_running`.
MAX_ALARMS = 1000  # Far more than one client can raise in a job.
# The fields of `Scenario`, grouped by the component that they configure.
MODEL_FIELDS = frozenset({"target", "reference", "tokenizer", "device", "dtype", "backend", "cache_mb"})
WATERMARK_FIELDS = frozenset(WatermarkSettings.model_fields)
ENDPOINT_FIELDS = frozenset({"url", "served_model", "dialect", "guard_policy", *ApiPolicy.model_fields})
LOGPROB_AND_BIAS_FIELDS = frozenset(
    name for name in ApiPolicy.model_fields if "logprobs" in name or "logit_bias" in name
)


@contextmanager
def start_environment(
    scenario: Scenario,
    noise_seed: int | None = None,
    *,
    full_logprobs: bool = False,
    target: ModelRunner | None = None,
    **options: Any,
) -> Iterator[Connector]:
    """Yield an attacker connected to `scenario.url`, or else to a server that is started for the scenario.

    `noise_seed` seeds that server's logprob noise, and `full_logprobs` lifts its `max_logprobs`. `target` replaces its
    runner. `options` override the attacker's settings.
    """
    with ExitStack() as stack:
        url = scenario.url or stack.enter_context(
            serve_engine(_create_engine(scenario, noise_seed, full_logprobs, target))
        )
        if scenario.guard_policy:
            url = stack.enter_context(guarding(url, scenario.guard_policy))
        endpoint = {"url": url, "model": scenario.served_model, "dialect": scenario.dialect}
        yield stack.enter_context(create_attacker(scenario, **endpoint | options))


@contextmanager
def capture_alarms() -> Iterator[list[logging.LogRecord]]:
    """Yield a list that collects the guard's alarm records, which keeps them off the terminal."""
    handler, logger = BufferingHandler(MAX_ALARMS), logging.getLogger("smoothmark.guard")
    handler.addFilter(lambda record: record.getMessage().startswith("alarm"))
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def get_completion_batch_size(scenario: Scenario) -> int:
    """Return the number of ordinary completions to request together. The audit's own server decodes them as a batch."""
    return AttackSettings.model_fields["batch_size"].default if scenario.url else MAX_COMPLETION_BATCH_SIZE


def create_attacker(scenario: Scenario, **options: Any) -> closing[Connector]:
    """Create an attacker from the scenario's `AttackerVisibleSettings`, which exclude the key and the noise seed."""
    if reference := models.load_reference(scenario) if scenario.has_reference else None:
        reference.runner.clear_cache()  # A job's result must not depend on earlier jobs.
    visible_settings = scenario.model_dump(include=set(AttackerVisibleSettings.model_fields))
    settings = validate_model(AttackSettings, visible_settings | options)
    connector = Connector(settings, reference=reference, tokenizer=models.load_attacker_vocabulary(scenario))
    track_request_log(connector.request_log)
    return closing(connector)


def _create_engine(
    scenario: Scenario, noise_seed: int | None, full_logprobs: bool, target: ModelRunner | None
) -> Engine:
    policy = scenario.model_dump(include=set(ApiPolicy.model_fields))
    if full_logprobs:
        policy["max_logprobs"] = ALL_LOGPROBS
    runner = target or models.load_target(scenario)
    runner.clear_cache()
    settings = ServerSettings(seed=scenario.seed, cache_mb=scenario.cache_mb, **policy | {"model": scenario.target})
    return Engine(
        runner, models.load_target_vocabulary(scenario), models.load_watermark(scenario), settings, noise_seed
    )
