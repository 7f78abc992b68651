#!/usr/bin/env python3
"""The measurements on which the guard's defaults are based.

guard_effect.py floors    the default detection rate of chat completions as sampling settings reduce entropy
guard_effect.py alarm     the number of queries that each attack completes before the alarm is raised
"""

import _thread
import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.resources import files
from statistics import median
from typing import Any

import httpx

import smoothmark_attacker as attacker
from harness import OPENINGS, SMALL_SMOL
from smoothmark_attacker.errors import BudgetExhausted
from smoothmark_attacker.forgery import forge
from smoothmark_server.detection import DetectorTarget, DocumentDetector
from smoothmark_server.guard import guarding
from smoothmark_server.serve import RunningServer, running
from smoothmark_shared.defaults import REFERENCE

KEY = 0x5DEECE66D1234567
QUESTIONS = (files("smoothmark_audit") / "prompts" / "questions.txt").read_text().splitlines()[:16]
SAMPLING: list[dict[str, float]] = [
    *({"temperature": temperature} for temperature in (1, 0.5, 0.2, 0)),
    *({"top_p": top_p} for top_p in (0.5, 0.1)),
    *({"top_k": top_k} for top_k in (5, 2)),
    *({"min_p": min_p} for min_p in (0.2, 0.8)),
    {"temperature": 0.5, "top_p": 0.85},
    {"temperature": 0.85, "top_p": 0.5},
    {"temperature": 0.5, "top_p": 0.5, "top_k": 5, "min_p": 0.2},
]
MAX_QUERIES = 3000
ENFORCED_POLICY_ATTACKS = {"text-only, behind the policy", "vllm, behind the policy"}
TEXT_ONLY_POLICY = {"logprobs_mode": "off", "max_logit_bias": 0}
generate_texts = partial(attacker.generate, OPENINGS[:16])
generate_text_only = partial(generate_texts, method="text-only")
ATTACKS: dict[str, tuple[dict[str, Any], Callable[..., object]]] = {
    "probe": ({"watermark": "2gram"}, attacker.probe),
    "recover": ({}, partial(attacker.recover, OPENINGS[:1])),
    "calibrated": ({"watermark": "2gram"}, generate_texts),
    "paper": ({}, partial(generate_texts, method="paper")),
    "text-only": ({"watermark": "synthid", **TEXT_ONLY_POLICY}, generate_text_only),
    "text-only, behind the policy": ({"watermark": "2gram"}, generate_text_only),
    "vllm, behind the policy": ({"watermark": "vllm"}, generate_texts),
    "text-only, a fixed list": (TEXT_ONLY_POLICY, generate_text_only),
    "probe, from text alone": ({"watermark": "2gram", **TEXT_ONLY_POLICY}, attacker.probe),
    "short replies": ({"watermark": "vllm", **TEXT_ONLY_POLICY}, generate_text_only),
    "key-search": ({}, partial(generate_texts, method="key-search")),
    "forge": ({"watermark": "2gram"}, partial(forge, OPENINGS[:16])),
    "forge, from text alone": (TEXT_ONLY_POLICY, partial(forge, OPENINGS[:16])),
    "resample": ({"watermark": "synthid"}, partial(generate_texts, method="resample")),
}


async def request_completions(server: RunningServer, sampling: dict[str, float]) -> list[str]:
    async with httpx.AsyncClient(base_url=server.url, timeout=600) as client:
        options = {"max_tokens": 100, "min_tokens": 100, "seed": 0, **sampling}
        bodies = [{"messages": [{"role": "user", "content": question}], **options} for question in QUESTIONS]
        responses = await asyncio.gather(*(client.post("chat/completions", json=body) for body in bodies))
    return [response.json()["choices"][0]["message"]["content"] for response in responses]


def measure_sampling_limits() -> None:
    for watermark in ("2gram", "gumbel"):
        with running(model=SMALL_SMOL, watermark=watermark, key=KEY) as server:
            for sampling in SAMPLING:
                detector = DocumentDetector([DetectorTarget(server.engine.watermark, server.engine.vocabulary)])
                verdicts = list(detector.detect_documents(asyncio.run(request_completions(server, sampling))))
                flagged = f"{sum(bool(verdict.watermarked) for verdict in verdicts)} of {len(verdicts)} flagged"
                median_z = median(verdict.z or 0 for verdict in verdicts)
                print(f"{watermark} {sampling}: {flagged}, median z {median_z:.1f}", flush=True)


def measure_alarm_latency() -> None:
    for name in sys.argv[2:] or ATTACKS:
        settings, attack = ATTACKS[name]
        with (
            running(model=REFERENCE, key=KEY, **settings) as server,
            guarding(server.url, watch_only=name not in ENFORCED_POLICY_ATTACKS) as url,
        ):
            logging.getLogger("smoothmark.guard").filters = [partial(stop_at_alarm, name, server)]
            try:
                with suppress(BudgetExhausted):
                    attack(url=url, max_queries=MAX_QUERIES)
                print(f"{name}: no alarm in {get_query_count(server)} queries", flush=True)
            except KeyboardInterrupt:
                pass


def stop_at_alarm(name: str, server: RunningServer, record: logging.LogRecord) -> bool:
    print(f"{name}: after {get_query_count(server)} queries, {record.getMessage()}", flush=True)
    _thread.interrupt_main()
    return False


def get_query_count(server: RunningServer) -> int:
    return httpx.get(f"{server.url}/usage").json()["queries"]


if __name__ == "__main__":
    {"floors": measure_sampling_limits, "alarm": measure_alarm_latency}[sys.argv[1]]()
