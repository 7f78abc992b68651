"""Load generation for a server under test: concurrent clients and request body factories."""

import asyncio
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import aiohttp
import orjson

from harness import OPENINGS

RequestBody = dict[str, Any]
REPLY_TOKENS = 96
_request_counter = count(1)


def measure_query_rate(url: str, client_count: int, build_body: Callable[[], RequestBody], seconds: float = 0) -> float:
    """Return queries per second, checked against the server's usage.

    Each client sends one request, or repeats for `seconds`.
    """

    async def run_client(session: aiohttp.ClientSession, deadline: float) -> int:
        queries = 0
        while not queries or time.perf_counter() < deadline:
            request = build_body()
            async with session.post(url, data=orjson.dumps(request), raise_for_status=True) as response:
                content = await response.read()
            assert b'"completion_tokens":%d' % request["max_tokens"] in content, content[-300:]
            queries += request["max_tokens"]
        return queries

    async def run_clients() -> float:
        async with aiohttp.ClientSession(headers={"content-type": "application/json"}) as session:
            start = time.perf_counter()
            queries = await asyncio.gather(*(run_client(session, start + seconds) for _ in range(client_count)))
            return sum(queries) / (time.perf_counter() - start)

    return asyncio.run(run_clients())


def create_probe_factory(**extra: Any) -> Callable[[], RequestBody]:
    """Return a factory of one-token requests with one prompt and a different logit_bias each time."""

    def build_body() -> RequestBody:
        first_offset = 19 * next(_request_counter)
        bias = {str(1000 + (first_offset + offset) % 40_000): 30 for offset in range(19)}
        return {"prompt": OPENINGS[0], "max_tokens": 1, "temperature": 1, "logprobs": 20, "logit_bias": bias, **extra}

    return build_body


def build_unique_prompt(repeat: int = 1) -> str:
    """Return a prompt that starts with a unique number, so that no server has it cached."""
    index = next(_request_counter)
    return f"{index}. " + " ".join([OPENINGS[index % len(OPENINGS)]] * repeat)


def create_generation_factory(repeat: int = 1, chat: bool = False, **extra: Any) -> Callable[[], RequestBody]:
    def build_body() -> RequestBody:
        text = build_unique_prompt(repeat)
        prompt = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        return {**prompt, "max_tokens": REPLY_TOKENS, "temperature": 1, "top_p": 0.9, "ignore_eos": True, **extra}

    return build_body
