"""API keys, limits, defenses and shutdown."""

import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from smoothmark_server.serve import run_server
from smoothmark_server.settings import ServerSettings
from smoothmark_shared.errors import InputError, validate_model
from support import (
    KEY,
    REFERENCE,
    SMOOTHMARK,
    compute_watermarked_logprobs,
    find_free_port,
    start_server,
    start_server_process,
    wait_until,
)

LONG_REQUEST = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


def build_auth_header(key):
    return {"authorization": f"Bearer {key}"}


def test_usage_rate_limit_and_quota_are_per_api_key(tiny):
    with start_server(tiny, api_keys=("ann,quota=5", "bob,rate=0.01", "cy")) as server:

        def post_completion(key, tokens=3):
            return server.post(headers=build_auth_header(key), prompt=[1, 2], max_tokens=tokens, ignore_eos=True)

        assert [post_completion(key).status_code for key in ("nobody", "ann", "bob", "cy")] == [401, 200, 200, 200]
        for key, code in (("ann", "insufficient_quota"), ("bob", "rate_limit_exceeded")):
            response = post_completion(key)
            assert (response.status_code, response.json()["error"]["code"]) == (429, code)
            assert int(response.headers["retry-after"]) > 1
        assert post_completion("ann", 2).is_success
        assert server.get_usage(**build_auth_header("ann")) == {"requests": 3, "queries": 5, "prompt_tokens": 4}
        assert httpx.get(f"{server.root}/metrics").status_code == 401
        metrics = httpx.get(f"{server.root}/metrics", headers=build_auth_header("cy")).text
    assert 'smoothmark_queries_total{account="key3"} 3.0' in metrics
    assert not any(secret in metrics for secret in ("ann", "bob", "unigram", str(KEY)))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"host": "0.0.0.0"}, "needs --api-key"),
        ({"api_keys": ["secret"], "admin_key": "secret"}, "must differ"),
        ({"api_keys": ["secret,rate=0"]}, "KEY,rate="),
        ({"api_keys": ["secret,rate=1.1.1"]}, "KEY,rate="),
        ({"api_keys": ["secret", "secret,quota=1"]}, "twice"),
        ({"logprobs_mode": "some"}, "logprobs_mode"),
    ],
)
def test_unsafe_settings_are_refused_without_quoting_keys(values, cause):
    with pytest.raises(InputError, match=cause) as error:
        validate_model(ServerSettings, values)
    assert "secret" not in str(error.value)


def test_detection_route_requires_the_admin_key(tiny):
    with start_server(tiny) as server:
        assert httpx.post(f"{server.root}/admin/detect", json={"text": "x"}).status_code == 404
        public_text = "".join(httpx.get(server.root + path).text for path in ("/openapi.json", "/v1/models", "/health"))
        assert not any(secret in public_text.lower() for secret in ("unigram", "watermark", str(KEY)))
    with start_server(REFERENCE, api_keys=("user",), admin_key="admin-secret") as server:
        text = server.post(
            headers=build_auth_header("user"), prompt="The", max_tokens=80, ignore_eos=True, seed=0, frequency_penalty=1
        ).json()
        body = {"text": text["choices"][0]["text"]}
        assert (
            httpx.post(f"{server.root}/admin/detect", json=body, headers=build_auth_header("user")).status_code == 401
        )
        assert httpx.post(f"{server.root}/admin/detect", json=body, headers=build_auth_header("admin-secret")).json()[
            "watermarked"
        ]


def test_defenses_restrict_logprobs_and_routes(tiny):
    def get_top_logprobs(server):
        body = {"prompt": [1], "max_tokens": 1, "logprobs": 20, "temperature": 0, "seed": 1}
        return np.array(list(server.post(**body).json()["choices"][0]["logprobs"]["top_logprobs"][0].values()))

    expected = np.sort(compute_watermarked_logprobs(tiny, [1]))[::-1][:20]
    with start_server(tiny, logprobs_decimals=1) as server:
        assert get_top_logprobs(server).tolist() == expected.round(1).tolist()
    with start_server(tiny, logprobs_noise=0.5) as server:
        assert 0.1 < np.std(get_top_logprobs(server) - expected) < 1
        assert not np.array_equal(get_top_logprobs(server), get_top_logprobs(server)), (
            "the request seed must not determine the noise"
        )
    with start_server(tiny, logprobs_mode="off", max_logit_bias=0) as server:
        assert server.post(prompt=[1], logprobs=0).json()["error"]["param"] == "logprobs"
        assert server.post(prompt=[1], logit_bias={"1": 1}).json()["error"]["param"] == "logit_bias"
    with start_server(tiny, chat_only=True, no_continue=True) as server:
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        assert server.post(prompt=[1]).status_code == 404
        assert server.post("chat/completions", messages=messages, continue_final_message=True).status_code == 400
        assert server.post("chat/completions", messages=messages, max_tokens=1).is_success


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"x" * 3000, 413),
        ([b"x" * 1000] * 3, 413),
        (b'{"prompt":' + b"[" * 900, 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": [99999999999999999999999]}', 400),
        (b"\xff", 400),
    ],
    ids=range(7),
)
def test_invalid_bodies_get_openai_errors(tiny, content, status):
    with start_server(tiny, max_body_bytes=2000) as server:
        response = httpx.post(
            f"{server.url}/completions", content=content if isinstance(content, bytes) else iter(content)
        )
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("stream", [False, True])
async def test_full_queue_returns_503_and_a_disconnect_frees_the_slot(stream):
    with start_server(REFERENCE, max_queue=1) as server:
        async with httpx.AsyncClient(base_url=server.url, timeout=60) as client:
            cancelled_task = asyncio.create_task(client.post("completions", json=LONG_REQUEST | {"stream": stream}))
            await asyncio.to_thread(wait_until, lambda: server.engine.queue_depth)
            response = await client.post("completions", json={"prompt": "b"})
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            cancelled_task.cancel()
            await asyncio.to_thread(wait_until, lambda: not server.engine.queue_depth)
            assert (await client.post("completions", json={"prompt": "b", "max_tokens": 2})).is_success
        assert server.get_usage()["queries"] < 500


async def test_concurrent_chunked_prefill_gives_correct_logprobs():
    ids = list(range(1000, 1900))
    with start_server(REFERENCE) as server:
        async with httpx.AsyncClient(base_url=server.url, timeout=60) as client:
            bodies = [
                {"prompt": prompt, "max_tokens": 2, "logprobs": 1, "temperature": 0} for prompt in (ids, ids[::-1], [5])
            ]
            responses = await asyncio.gather(*(client.post("completions", json=body) for body in bodies))
    for body, response in zip(bodies, responses, strict=True):
        logprob = response.json()["choices"][0]["logprobs"]["token_logprobs"][0]
        assert logprob == pytest.approx(compute_watermarked_logprobs(REFERENCE, body["prompt"]).max(), abs=1e-3)


def test_settings_come_from_the_environment_and_sigterm_finishes_requests():
    port = find_free_port()
    environment = os.environ | {
        "SMOOTHMARK_PORT": str(port),
        "SMOOTHMARK_MODEL": REFERENCE,
        "SMOOTHMARK_API_KEY": "k1 k2",
    }
    with start_server_process(
        [*SMOOTHMARK, "serve"], port, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        url, body = f"http://127.0.0.1:{port}/v1/completions", LONG_REQUEST | {"max_tokens": 150, "stream": True}
        with httpx.stream("POST", url, json=body, headers=build_auth_header("k2"), timeout=60) as response:
            lines = response.iter_lines()
            next(lines)
            process.terminate()
            remaining_lines = [line for line in lines if line]
        assert '"finish_reason":"length"' in remaining_lines[-2]
        assert remaining_lines[-1] == "data: [DONE]"
        assert process.wait(30) == 0
        log = process.stderr.read()
    assert "unigram" not in log
    assert " backend at http://" in log
    assert Path(os.environ["SMOOTHMARK_KEY_FILE"]).exists()


def test_busy_port_is_reported(tiny):
    with socket.create_server(("127.0.0.1", 0)) as busy_socket, pytest.raises(InputError, match="cannot listen"):
        run_server(ServerSettings(model=tiny, port=busy_socket.getsockname()[1]))


def test_schemathesis_finds_no_server_error(tiny, tmp_path):
    with start_server(tiny, admin_key="admin-secret") as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.root}/openapi.json", "--seed=1"]
        options = ["--checks=not_a_server_error", "--max-examples=40", "--header=Authorization: Bearer admin-secret"]
        result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:]
        assert server.get_usage()["queries"] > 0
