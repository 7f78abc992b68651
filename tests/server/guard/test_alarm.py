"""The alarm, on this project's attacks and on synthetic benign traffic."""

import hashlib
import pickle
import re
from contextlib import suppress
from functools import partial

import httpx
import pytest

import smoothmark_attacker as attacker
from ordinary_traffic import SENTENCES, create_message, generate_traffic
from smoothmark_attacker.errors import BudgetExhausted
from smoothmark_server.guard import GuardPolicy, alarm, guarding, signals
from smoothmark_server.guard.alarm import SHORT_OUTPUT_TOKENS, Alarm
from smoothmark_server.guard.fingerprints import fingerprint_request
from support import PROMPTS, start_server

WORDS = " ".join(SENTENCES[:100]).split()
TEXT_ONLY_POLICY = {"logprobs_mode": "off", "max_logit_bias": 0}
CHAT_HISTORY = [create_message("user", "Write a story.")]


def get_alarm_counts(url):
    metrics_text = httpx.get(url.removesuffix("/v1") + "/metrics").text
    counts = re.findall(r'smoothmark_guard_alarms_total\{reason="(\w+)"\} (\S+)', metrics_text)
    assert len(counts) == len(signals.REASON_DESCRIPTIONS)
    return {reason: float(count) for reason, count in counts if float(count)}


def get_text_prefix(step):
    return " ".join(WORDS[: 10 + step])


@pytest.mark.parametrize(
    "build_input",
    [
        get_text_prefix,
        lambda step: [*CHAT_HISTORY, create_message("assistant", get_text_prefix(step))],
        lambda step: [{"role": "user", "content": [{"type": "input_text", "text": get_text_prefix(step)}]}],
    ],
)
def test_alarm_covers_the_responses_route(upstream, build_input):
    with guarding(upstream.url) as url, httpx.Client(base_url=url) as client:
        for step in range(40):
            client.post("responses", json={"input": build_input(step), "max_output_tokens": 1})
        assert get_alarm_counts(url) == {signals.NEIGHBORING_PROMPTS: 1}


def test_ordinary_traffic_raises_no_alarm():
    monitor = Alarm()
    for key, _, body in generate_traffic(10_000):
        monitor.observe_request(hash(key), key, fingerprint_request(body, SHORT_OUTPUT_TOKENS))
    assert not +monitor.counts


@pytest.mark.parametrize(
    ("reason", "build_request"),
    [
        (signals.NEIGHBORING_PROMPTS, lambda step: {"prompt": get_text_prefix(step)}),
        (signals.NEIGHBORING_PROMPTS, lambda step: {"prompt": f"{get_text_prefix(50)} {WORDS[step]}"}),
        (signals.NEIGHBORING_PROMPTS, lambda step: {"prompt": f"Text {step % 16}: {get_text_prefix(step // 16)}"}),
        (signals.NEIGHBORING_PROMPTS, lambda step: {"prompt": "".join(map(chr, range(0x4E00, 0x4E10 + step)))}),
        (signals.NEIGHBORING_PROMPTS, lambda step: {"prompt": "\n".join(get_text_prefix(step).rsplit(" ", 1))}),
        (signals.NEIGHBORING_PROMPTS, lambda step: {"prompt": f"So{' and' * step}\u00ad{' and' * 12}"}),
        (signals.NEIGHBORING_PROMPTS, lambda step: {"prompt": get_text_prefix(step // 4)}),
        (signals.NEIGHBORING_PROMPTS, lambda step: {"prompt": get_text_prefix(step // 7).replace(" ", "\n", step % 7)}),
        (signals.NEIGHBORING_PROMPTS, lambda step: {"prompt": [1, 2, step, 4, 5]}),
        (
            signals.NEIGHBORING_PROMPTS,
            lambda step: {"messages": [*CHAT_HISTORY, create_message("assistant", get_text_prefix(step))]},
        ),
        (
            signals.NEIGHBORING_PROMPTS,
            lambda step: {"messages": [create_message("user", f"Go on from: {get_text_prefix(step)}")]},
        ),
        (
            signals.NEIGHBORING_PROMPTS,
            lambda step: {"messages": [create_message("user", f'Go on from "{get_text_prefix(step)}" by one word.')]},
        ),
        (signals.REPEATED_PROMPT, lambda step: {"prompt": "The"}),
        (signals.REPEATED_PROMPT, lambda step: {"prompt": SENTENCES[step % 10], "seed": step}),
        (signals.BIAS_SWEEP, lambda step: {"prompt": SENTENCES[step], "logit_bias": {str(step): 9}, "max_tokens": 99}),
    ],
)
def test_each_attack_pattern_raises_an_alarm_within_200_queries(reason, build_request):
    monitor = Alarm()
    for step in range(200):
        monitor.observe_request(
            1, "a", fingerprint_request({"max_tokens": 1} | build_request(step), SHORT_OUTPUT_TOKENS)
        )
    assert +monitor.counts == {reason: 1}


def test_batched_repeats_of_neighboring_prompts_all_count():
    monitor = Alarm()
    for passage in SENTENCES[:3]:
        prompts = [f"{passage} {word}" for word in ("a", "b", "c", "d") for _ in range(5)]
        monitor.observe_request(1, "a", fingerprint_request({"prompt": prompts, "max_tokens": 1}, SHORT_OUTPUT_TOKENS))
    assert +monitor.counts == {signals.NEIGHBORING_PROMPTS: 1}


@pytest.mark.parametrize(
    ("watermark", "defenses", "attack"),
    [
        ("2gram", {}, attacker.generate),
        ("unigram", {}, lambda _, **options: attacker.infer(method="paper", **options)),
        ("unigram", {}, partial(attacker.generate, method="key-search")),
        ("synthid", TEXT_ONLY_POLICY, partial(attacker.generate, method="text-only", context_width=4)),
        ("unigram", {"logprobs_mode": "off"}, attacker.recover),
    ],
    ids=["calibrated", "paper", "key-search", "text-only", "recover"],
)
def test_built_in_attacks_raise_an_alarm_within_200_queries(tiny, watermark, defenses, attack):
    with start_server(tiny, watermark, **defenses) as server, guarding(server.url, watch_only=True) as url:
        with suppress(BudgetExhausted):
            attack(PROMPTS, url=url, reference=tiny, max_tokens=60, max_queries=200)
        assert sum(get_alarm_counts(url).values()) == 1


def test_alarm_is_logged_and_throttles_only_that_key(upstream, caplog):
    with guarding(upstream.url, GuardPolicy(throttle=0.01)) as url, httpx.Client(base_url=url) as client:

        def post_completion(key, step):
            body = {"prompt": f"confidential {get_text_prefix(step)}", "max_tokens": 1}
            return client.post("completions", json=body, headers={"authorization": key})

        header_variants = ["Bearer sk-secret", b"bearer   sk-secret\xa0", "sk-secret"]
        responses = [post_completion(header_variants[step % 3], step) for step in range(60)]
        assert (responses[0].status_code, responses[-1].status_code) == (200, 429)
        assert 1 < int(responses[-1].headers["retry-after"]) <= 100
        assert post_completion("Bearer another", 60).is_success
        assert get_alarm_counts(url) == {signals.NEIGHBORING_PROMPTS: 1}
    [line] = caplog.messages
    assert f"client=key:{hashlib.sha256(b'sk-secret').hexdigest()[:8]} reason={signals.NEIGHBORING_PROMPTS}" in line
    assert "secret" not in line
    assert "confidential" not in line


def test_memory_is_bounded_and_holds_no_text(monkeypatch):
    monkeypatch.setattr(alarm, "MAX_CLIENTS", 20)
    monkeypatch.setattr(signals, "MAX_RECORDS", 200)
    monitor, sizes = Alarm(), []
    for client in range(2000):
        body = {"prompt": f"confidential {get_text_prefix(client % 9)}", "max_tokens": 1}
        monitor.observe_request(client, "name", fingerprint_request(body, SHORT_OUTPUT_TOKENS))
        if client in (199, 1999):
            sizes.append(len(serialized := pickle.dumps(monitor)))
    assert sizes[1] < 1.1 * sizes[0]
    assert b"confidential" not in serialized
