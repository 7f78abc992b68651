"""Probes an endpoint's capabilities and opt-outs, and fingerprints its output."""

import json
from collections.abc import Collection
from dataclasses import asdict
from hashlib import sha256

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.declarations import Need
from smoothmark_audit import harness, models
from smoothmark_audit.job_types.opt_outs import OptOutTester
from smoothmark_audit.jobs.job import Job, JobType
from smoothmark_audit.jobs.records import EndpointProbeRecord
from smoothmark_audit.results.metrics import EndpointResult

# Another key, scheme or model almost never reproduces this many seeded tokens.
FINGERPRINT_TEXTS, FINGERPRINT_TOKENS = 2, 24
PROBE_QUERIES, OPT_OUT_QUERIES = 60, 1000
OPT_OUTS = {
    "field": "a request field that switches it off",
    "client_key": "a key or context window that the client chooses",
    "temperature_zero": "temperature 0",
    "near_greedy": "sampling settings that leave only the most probable token",
    "short_replies": "very short replies",
    "logprobs": "logprobs from before the watermark",
}


class EndpointProbeJob(JobType[EndpointProbeRecord]):
    name, record_type = "what the endpoint allows", EndpointProbeRecord

    def get_relevant_fields(self) -> Collection[str]:
        fields = (
            harness.MODEL_FIELDS | harness.WATERMARK_FIELDS | harness.ENDPOINT_FIELDS | {"chat", "system", "opt_outs"}
        )
        return fields - {"quota", "quota_period", "rate_limit"}

    def estimate_queries(self, job: Job[EndpointProbeRecord]) -> int:
        return PROBE_QUERIES + OPT_OUT_QUERIES * job.scenario.opt_outs

    def run_job(self, job: Job[EndpointProbeRecord]) -> EndpointProbeRecord:
        scenario = job.scenario
        with harness.capture_alarms(), harness.start_environment(scenario, job.noise_seed) as connector:
            attack, prompts = connector.create_attack(
                job.prompts[:FINGERPRINT_TEXTS], Need.ENDPOINT, FINGERPRINT_TOKENS
            )
            is_open: dict[str, bool | None] = {}
            if scenario.opt_outs:
                is_open = OptOutTester(
                    attack, models.load_watermark(scenario), models.load_target_vocabulary(scenario)
                ).test_all()
            open_opt_outs = (
                [description for name, description in OPT_OUTS.items() if is_open.get(name)] if is_open else None
            )
            fingerprint = _compute_fingerprint(attack, prompts, open_opt_outs) if scenario.url else ""
            endpoint = EndpointResult(
                server=attack.allowances.dialect,
                logprobs=bool(attack.allowances.max_logprobs),
                logit_bias=attack.allowances.bias_works,
                continues=attack.allowances.continues,
                opt_outs=open_opt_outs,
                opt_outs_closed=[description for name, description in OPT_OUTS.items() if is_open.get(name) is False],
                opt_outs_untested=[description for name, description in OPT_OUTS.items() if is_open.get(name) is None],
                queries=attack.request_log.queries,
            )
        return EndpointProbeRecord(endpoint=endpoint, fingerprint=fingerprint)


def _compute_fingerprint(attack: Attack, prompts: list[list[int]], opt_outs: list[str] | None) -> str:
    """Hash the endpoint's behavior. A nondeterministic endpoint gets a new hash each time, so no job is reused."""
    completions = [
        attack.endpoint.request_completions(CompletionRequest([prompt], max_tokens=FINGERPRINT_TOKENS))[0].text
        for prompt in prompts
    ]
    # Floats are rounded, since the measured noise varies between probes.
    capabilities = {
        name: round(value, 1) if isinstance(value, float) else value
        for name, value in asdict(attack.allowances).items()
    }
    return sha256(json.dumps([attack.endpoint.model, capabilities, opt_outs, completions]).encode()).hexdigest()
