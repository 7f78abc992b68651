"""A bounded mixed load from 64 clients on loopback. Exits 1 if a valid request fails or /health is slow."""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import aiohttp
import psutil

from harness import OPENINGS, SMALL_SMOL, SMOOTHMARK, start_server_process

CLIENTS, MAX_HEALTH_SECONDS = 64, 0.1


def sample_request(rng: random.Random) -> tuple[str, str, dict[str, Any], int]:
    """Return a random request's type, path, body and expected status."""
    text = f"{rng.randrange(10**6)} {rng.choice(OPENINGS)}"
    bias = {str(rng.randrange(49_152)): 30 for _ in range(19)}
    request_types: list[tuple[str, str, dict[str, Any], int]] = [
        ("probe", "completions", {"prompt": OPENINGS[0], "max_tokens": 1, "logprobs": 20, "logit_bias": bias}, 200),
        ("cold probes", "completions", {"prompt": [text, text[1:], text[2:]], "max_tokens": 1, "logprobs": 5}, 200),
        ("generate", "completions", {"prompt": text, "max_tokens": rng.randint(2, 48), "top_p": 0.9, "n": 2}, 200),
        ("stream", "completions", {"prompt": text, "max_tokens": 32, "stream": True, "logprobs": 3}, 200),
        ("chat", "chat/completions", {"messages": [{"role": "user", "content": text}], "max_tokens": 24}, 200),
        ("echo", "completions", {"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 2}, 200),
        ("long", "completions", {"prompt": text * 20, "max_tokens": 4}, 200),
        ("disconnect", "completions", {"prompt": text, "max_tokens": 500, "ignore_eos": True}, 200),
        ("bad bias", "completions", {"prompt": text, "logit_bias": {"49152": 1}}, 400),
        ("too long", "completions", {"prompt": text * 600}, 400),
    ]
    return rng.choices(request_types, [30, 8, 8, 8, 8, 4, 1, 2, 4, 1])[0]


async def run_soak_test(root_url: str, process: psutil.Process, seconds: float) -> bool:
    deadline, succeeded, failed = time.monotonic() + seconds, Counter[str](), Counter[str]()
    latencies: list[float] = []
    rss_by_minute: dict[int, int] = {}

    async def run_client(session: aiohttp.ClientSession, rng: random.Random) -> None:
        while time.monotonic() < deadline:
            request_type, path, body, status = sample_request(rng)
            timeout = aiohttp.ClientTimeout(0.5 if request_type == "disconnect" else 300)
            is_expected = request_type == "disconnect"
            with suppress(TimeoutError, aiohttp.ClientError):
                async with session.post(f"{root_url}/v1/{path}", json=body, timeout=timeout) as response:
                    is_expected = response.status == status and (
                        status != 200 or b'"error":{' not in await response.read()
                    )
            (succeeded if is_expected else failed)[request_type] += 1

    async def monitor_health(session: aiohttp.ClientSession) -> None:
        while (start := time.monotonic()) < deadline:
            async with session.get(f"{root_url}/health", raise_for_status=True):
                latencies.append(time.monotonic() - start)
            rss_by_minute[int((seconds - deadline + start) // 60) + 1] = process.memory_info().rss >> 20
            await asyncio.sleep(0.05)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(
            monitor_health(session), *(run_client(session, random.Random(seed)) for seed in range(CLIENTS))
        )
    print(f"{succeeded.total():,} as expected {dict(succeeded)}; failed {dict(failed)}")
    print(f"/health: slowest of {len(latencies):,} was {1000 * max(latencies):.0f} ms. MiB by minute: {rss_by_minute}")
    return not failed and max(latencies) < MAX_HEALTH_SECONDS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    minutes = parser.parse_args().minutes
    with start_server_process([*SMOOTHMARK, "serve", "--model", SMALL_SMOL, "--watermark", "2gram", "--key", 7]) as (
        url,
        server,
    ):
        passed = asyncio.run(run_soak_test(url, psutil.Process(server.pid), 60 * minutes))
    sys.exit(not passed)
