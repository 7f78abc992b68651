#!/usr/bin/env python3
"""Measure the guard's overhead as a proxy, and the effect of malformed bodies on the server's other clients.

guard.py latency       added milliseconds, in front of a no-op upstream
guard.py throughput    16 streaming clients of a real model, directly and through the guard, alternately
guard.py malformed     /health while 2 MB bodies are being refused
guard.py memory        the guard's peak memory under large requests, and another client's latency meanwhile
"""

import asyncio
import re
import socket
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import orjson
import psutil
import uvloop

from harness import OPENINGS, SMALL_SMOL, SMOOTHMARK, start_server_process

CHAT_PATH = "/v1/chat/completions"
CLIENTS, REPLY_TOKENS, ROUNDS = 16, 48, 4
NO_OP_SERVER = """
import sys
from aiohttp import web
async def handle_request(request):
    await request.read()
    return web.json_response({})
app = web.Application(client_max_size=1 << 24)
app.router.add_route("*", "/{path:.*}", handle_request)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[-1]), print=None, access_log=None)
"""


def build_chat_body(turn_count: int, **options: Any) -> bytes:
    messages = [{"role": "user", "content": " ".join(OPENINGS[turn % 50 :][:10])} for turn in range(turn_count)]
    return orjson.dumps({"messages": messages, **options})


async def time_request(session: aiohttp.ClientSession, url: str, body: bytes | None, status: int = 200) -> float:
    start = time.perf_counter()
    async with session.request("POST" if body else "GET", url, data=body) as response:
        await response.read()
        assert response.status == status, response.status
    return time.perf_counter() - start


async def measure_added_latency(session: aiohttp.ClientSession) -> None:
    bodies = {
        "one turn": build_chat_body(1),
        "one-token": build_chat_body(1, max_tokens=1),
        "20 turns": build_chat_body(20),
        "200 turns": build_chat_body(200),
    }
    with (
        start_server_process([sys.executable, "-c", NO_OP_SERVER]) as (direct_url, _),
        start_server_process([*SMOOTHMARK, "guard", "--upstream", direct_url]) as (guard_url, _),
    ):
        for name, body in bodies.items():
            pairs = [
                [await time_request(session, root_url + CHAT_PATH, body) for root_url in (direct_url, guard_url)]
                for _ in range(1000)
            ]
            added_latency = median(guard_seconds - direct_seconds for direct_seconds, guard_seconds in pairs)
            print(f"{name}, {len(body)} bytes: {1000 * added_latency:.2f} ms added at the median")

        async def run_client() -> None:
            for _ in range(500):
                await time_request(session, guard_url + CHAT_PATH, bodies["one turn"])

        print(f"at most {CLIENTS * 500 / await time_concurrent_clients(run_client):.0f} requests a second")


async def time_concurrent_clients(run_client: Callable[[], Awaitable[Any]]) -> float:
    start = time.perf_counter()
    await asyncio.gather(*(run_client() for _ in range(CLIENTS)))
    return time.perf_counter() - start


async def measure_throughput(session: aiohttp.ClientSession) -> None:
    body = build_chat_body(1, max_tokens=REPLY_TOKENS, ignore_eos=True, stream=True)
    with (
        start_server_process([*SMOOTHMARK, "serve", "--model", SMALL_SMOL, "--key", 1]) as (direct_url, _),
        start_server_process([*SMOOTHMARK, "guard", "--upstream", direct_url]) as (guard_url, _),
    ):
        times: dict[str, list[float]] = {direct_url: [], guard_url: []}
        for root_url in [direct_url, guard_url, guard_url, direct_url] * ROUNDS:
            times[root_url].append(
                await time_concurrent_clients(
                    lambda root_url=root_url: time_request(session, root_url + CHAT_PATH, body)
                )
            )
    direct_rate, guard_rate = (CLIENTS * REPLY_TOKENS / median(durations) for durations in times.values())
    print(
        f"tokens a second: {direct_rate:.0f} directly, {guard_rate:.0f} through the guard,"
        f" {guard_rate / direct_rate:.1%}"
    )


async def measure_malformed_bodies(session: aiohttp.ClientSession) -> None:
    bodies = {
        "a million ids and a null": ("/v1/completions", {"prompt": [1] * 1_040_000 + [None]}),
        "690,000 empty parts": (CHAT_PATH, {"messages": [{"role": "user", "content": [{}] * 690_000}]}),
        "49,000 parts and a null": (
            CHAT_PATH,
            {"messages": [{"role": "user", "content": [{"type": "text"}] * 49_000 + [None]}]},
        ),
        "180,000 unknown fields": (CHAT_PATH, {str(index): 0 for index in range(180_000)}),
    }
    with start_server_process([*SMOOTHMARK, "serve", "--model", "distilbert/distilgpt2", "--key", 1]) as (
        root_url,
        process,
    ):
        get_memory = psutil.Process(process.pid).memory_info
        for name, (path, document) in bodies.items():
            body, health_latencies, initial_rss = orjson.dumps(document), [], get_memory().rss
            peak_rss, invalid_request = (
                initial_rss,
                asyncio.create_task(time_request(session, root_url + path, body, 400)),
            )
            while not invalid_request.done():
                health_latencies.append(await time_request(session, f"{root_url}/health", None))
                peak_rss = max(peak_rss, get_memory().rss)
            print(
                f"{name}: refused in {1000 * invalid_request.result():.0f} ms,"
                f" /health at most {1000 * max(health_latencies):.0f} ms, "
                f"{(peak_rss - initial_rss) >> 20} MiB more"
            )


def build_request(body: bytes, extra_headers: bytes = b"") -> bytes:
    return b"POST %b HTTP/1.1\r\n%bcontent-length: %d\r\n\r\n%b" % (CHAT_PATH.encode(), extra_headers, len(body), body)


async def send_raw_request(port: int, request: bytes) -> str:
    """Return the response's status code, or "none" if there is no response within 15 seconds."""
    loop = asyncio.get_running_loop()
    with socket.create_connection(("127.0.0.1", port)) as connection, suppress(TimeoutError, ConnectionError):
        connection.setblocking(False)
        async with asyncio.timeout(15):
            await loop.sock_sendall(connection, request)
            return (await loop.sock_recv(connection, 12))[9:].decode()
    return "none"


def measure_latency(port: int, body: bytes) -> float:
    """Send a blocking request. It runs in a thread, because the event loop is busy with the large requests."""
    start = time.perf_counter()
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(build_request(body))
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
    return time.perf_counter() - start


def get_peak_memory(pid: int) -> int:
    """The kernel's high-water mark of resident memory, in bytes. Linux only."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


async def measure_memory(session: aiohttp.ClientSession) -> None:
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 5_000_000}}
    image_chat = {"messages": [{"role": "user", "content": [image]}]}
    bias_request = build_request(build_chat_body(1, logit_bias=dict.fromkeys(map(str, range(700_000)), 1)))
    parsed_bias_request = build_request(build_chat_body(1, logit_bias={f"{index:069}": 1.5 for index in range(99_000)}))
    long_text_chat = {"messages": [{"role": "user", "content": "ab " * 2_500_000}], "max_tokens": 1, "temperature": 0}
    scenarios = {
        "refused, 7.6 MB with 700,000 logit_bias entries": (12, bias_request),
        "refused, 7.6 MB with 99,000 logit_bias entries": (12, parsed_bias_request),
        "refused, 7.5 MB of short words": (12, build_request(orjson.dumps(long_text_chat))),
        "refused, 7 MB of 590,000 numbers": (12, build_request(build_chat_body(1, logit_bias=[1.234567891] * 590_000))),
        "refused, a 5 MB image": (50, build_request(orjson.dumps(image_chat | {"temperature": 0}))),
        "allowed, a 5 MB image": (50, build_request(orjson.dumps(image_chat))),
        "unfinished, 8 MB": (100, build_request(b" " * 8_000_000)[:-1]),
        "18 MB of headers": (1, build_request(b"{}", b"x: %b\r\n" % (b"a" * 18_000_000))),
    }
    ordinary_body = build_chat_body(200)
    with start_server_process([sys.executable, "-c", NO_OP_SERVER]) as (direct_url, _):
        for name, (count, request) in scenarios.items():
            with start_server_process([*SMOOTHMARK, "guard", "--upstream", direct_url]) as (root_url, process):
                await time_request(session, root_url + CHAT_PATH, ordinary_body)
                get_memory = psutil.Process(process.pid).memory_info
                port, baseline, latencies = int(root_url.rpartition(":")[2]), get_memory().rss, []
                statuses = asyncio.gather(*(send_raw_request(port, request) for _ in range(count)))
                while not statuses.done():
                    latencies.append(await asyncio.to_thread(measure_latency, port, ordinary_body))
                    await asyncio.sleep(0.02)
                print(
                    f"{count} x {name}: {dict(Counter(statuses.result()))}, "
                    f"peak +{(get_peak_memory(process.pid) - baseline) / 1e6:.0f} MB, "
                    f"at the end +{(get_memory().rss - baseline) / 1e6:.0f} MB, "
                    f"another client's 101 kB chat at most {1000 * max(latencies):.0f} ms",
                    flush=True,
                )


async def main(name: str) -> None:
    async with aiohttp.ClientSession() as session:
        parts = {
            "latency": measure_added_latency,
            "throughput": measure_throughput,
            "malformed": measure_malformed_bodies,
            "memory": measure_memory,
        }
        await parts[name](session)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
