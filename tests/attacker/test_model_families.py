"""Attacks on targets whose padding or chat template differs from what a plain model has."""

from contextlib import closing

import numpy as np
import pytest

from model_families import QWEN3_TEMPLATE, create_family_checkpoint
from smoothmark_attacker.api import generate, probe
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.declarations import Need
from smoothmark_attacker.settings import AttackSettings
from smoothmark_audit.api import audit
from smoothmark_shared.errors import InputError
from smoothmark_shared.text_files import TextRow
from support import KEY, PROMPTS, build_tiny_study, compute_watermarked_logprobs, start_server

# The tokenizer has 401 tokens. As in Gemma 3 1B, the smallest model has no logit for the last one.
SIZE_PAIRS = [(408, 432), (432, 408), (400, 416), (416, 400)]


@pytest.fixture(scope="module")
def checkpoints(tiny, tmp_path_factory):
    return {
        size: create_family_checkpoint(
            tiny, tmp_path_factory.mktemp("padded"), "qwen3", size, ["<image_soft_token>"], seed=size
        )
        for size in (400, 408, 416, 432)
    }


@pytest.mark.parametrize(
    ("target_size", "reference_size", "max_logprobs"),
    [(408, 432, 20), *(pytest.param(*pair, count, marks=pytest.mark.slow) for pair in SIZE_PAIRS for count in (-1, 5))],
)
def test_probe_and_generate_accept_different_padding(checkpoints, target_size, reference_size, max_logprobs):
    with start_server(checkpoints[target_size], delta=4.0, max_logprobs=max_logprobs) as server:
        options = {"url": server.url, "reference": checkpoints[reference_size]}
        assert probe(**options)["watermark_found"]
        [text] = generate(PROMPTS[:1], max_tokens=8, ignore_eos=True, **options).texts
    assert len(text["token_ids"]) == 8


@pytest.mark.parametrize(("target_size", "reference_size"), [(408, 432), (400, 416)])
@pytest.mark.parametrize("policy", [{}, {"max_logprobs": -1, "max_logit_bias": 0}])
def test_discovery_removes_the_padding_that_the_endpoint_lacks(checkpoints, target_size, reference_size, policy):
    with (
        start_server(checkpoints[target_size], **policy) as server,
        closing(Connector(AttackSettings(url=server.url, reference=checkpoints[reference_size]))) as connector,
    ):
        expected = compute_watermarked_logprobs(checkpoints[target_size], [5, 6])
        assert connector.attack.whole([[5, 6]])[0] == pytest.approx(expected, abs=1e-3)
        assert connector.attack.reference.logprobs([[5, 6]]).shape == (1, target_size)


@pytest.mark.parametrize(
    ("target_size", "reference_size"),
    [SIZE_PAIRS[3], *(pytest.param(*pair, marks=pytest.mark.slow) for pair in SIZE_PAIRS[:3])],
)
def test_audit_accepts_different_padding(checkpoints, target_size, reference_size, tmp_path):
    sources = ["watermarked", "unwatermarked", "calibrated", "true-logits"]
    study = build_tiny_study(
        checkpoints[target_size],
        reference=checkpoints[reference_size],
        key=KEY,
        sources=sources,
        texts=2,
        max_tokens=24,
    )
    results = audit(study | {"prefixes": 8}, out=tmp_path / "audit")
    assert [len(source.scores) for source in results.sources] == [2] * len(sources)


def test_prompt_with_a_token_that_has_no_logit_is_refused(checkpoints):
    with start_server(checkpoints[400]) as server, pytest.raises(InputError, match="no embedding for token id 400"):
        generate(["A <image_soft_token>"], url=server.url, reference=checkpoints[400], max_tokens=8)


def test_qwen3_chat_is_continued_after_its_empty_think_block(tiny, tmp_path):
    name = create_family_checkpoint(tiny, tmp_path, "qwen3", 408, ["<|im_start|>"], QWEN3_TEMPLATE)
    with (
        start_server(name, max_logprobs=-1) as server,
        closing(Connector(AttackSettings(url=server.url, reference=name, api="chat"))) as connector,
    ):
        attack, [prompt_ids] = connector.create_attack([TextRow("Hello", "prompt 1")], Need.CONTINUATION, 8)
        assert attack.allowances.continues
        assert attack.vocabulary.decode(prompt_ids).endswith("assistant\n<think>\n\n</think>\n\n")
        word_ids = attack.vocabulary.encode("the", as_prompt=False)
        prefixes = [prompt_ids, prompt_ids + word_ids, attack.build_prompt_ids(word_ids)]
        assert list(map(attack.retokenize, prefixes)) == prefixes
        expected = np.stack([compute_watermarked_logprobs(name, prefix) for prefix in prefixes])
        assert attack.whole(prefixes) == pytest.approx(expected, abs=1e-3)
        assert attack.drop_last_tokens(prefixes[1], len(word_ids) + 1) is None
