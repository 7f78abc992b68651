"""The key search against a real server. The keys come early in the search order, which keeps the tests short."""

from contextlib import closing, contextmanager
from functools import cache
from itertools import count

import numpy as np
import pytest

from smoothmark_attacker import generate
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.key_search import mt19937, seed_search
from smoothmark_attacker.key_search.constructions import derive_unigram_seed
from smoothmark_attacker.key_search.errors import NoKey
from smoothmark_attacker.key_search.keys import RecoveredKey
from smoothmark_attacker.key_search.search import KeySearcher
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_attacker.reference import ReferenceModel
from smoothmark_attacker.runs.estimate_file import load_estimate
from smoothmark_attacker.settings import AttackSettings
from smoothmark_server.engine.engine import Engine
from smoothmark_server.serve import serve_engine
from smoothmark_server.settings import ServerSettings
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.models.sampling import create_rng
from support import PROMPTS, REFERENCE, SMOL, TARGET, load_runner, load_vocabulary, run_scored_job

# With GPT-2's vocabulary, a key's top 15 bits determine its search order. This key wraps in most contexts.
EARLY_KEY = (37 << 49) + 0x1234_5678_9ABC
UNIGRAM_KEY = next(key for key in count(2**62) if derive_unigram_seed(key) < 2**22)
KGW_KEY = (0x1234_5678 << 32) + 3_000_017
MAX_SEEDS = 2**23


@cache
def load_reference(name):
    return ReferenceModel(load_vocabulary(name), lambda: load_runner(name), 0)


@contextmanager
def serve_watermark(target, watermark_settings, **policy):
    watermark = WatermarkSettings(**watermark_settings).build_watermark(load_vocabulary(target))
    with serve_engine(
        Engine(load_runner(target), load_vocabulary(target), watermark, ServerSettings(model=target, **policy))
    ) as url:
        yield url, watermark


def recover_key(url, name, probe_result=None, max_seeds=MAX_SEEDS):
    settings = AttackSettings(url=url, reference=name, max_seeds=max_seeds)
    with closing(Connector(settings, reference=load_reference(name))) as connector:
        searcher = KeySearcher(connector.attack, probe_result or probe_watermark(connector.attack))
        return searcher.find_key(), connector.request_log.queries


def measure_agreement(key, watermark, context_count=100, tokens_per_context=20):
    generator, size = create_rng(1), watermark.params.vocab_size
    prefixes = generator.integers(size, size=(context_count, watermark.context_width))
    tokens = generator.integers(size, size=(context_count, tokens_per_context))
    recovered = np.concatenate(
        [key.is_green(prefix.tolist(), row) for prefix, row in zip(prefixes, tokens, strict=True)]
    )
    return np.mean(recovered == watermark.score(prefixes.repeat(tokens_per_context, 0), tokens.ravel()))


@pytest.mark.parametrize(
    ("watermark_settings", "policy", "source", "max_queries"),
    [
        pytest.param(
            {"watermark": "2gram", "key": EARLY_KEY, "gamma": 1 / 3, "delta": 1.0},
            {},
            "searched",
            2500,
            marks=pytest.mark.slow,
        ),
        ({"watermark": "unigram", "key": UNIGRAM_KEY}, {}, "searched", 600),
        ({"watermark": "3gram", "key": -987_654_321_987, "gamma": 0.25}, {}, "short", 700),
        ({"watermark": "kgw", "key": KGW_KEY}, {}, "searched", 700),
        ({"watermark": "transformers", "key": 15485863, "gamma": 0.25}, {"max_logit_bias": 0}, "published", 400),
        ({"watermark": "selfhash", "key": 42, "gamma": 0.25}, {}, "published", 600),
    ],
)
def test_key_is_recovered_through_the_api(watermark_settings, policy, source, max_queries):
    with serve_watermark(TARGET, watermark_settings, **policy) as (url, watermark):
        key, queries = recover_key(url, REFERENCE)
    assert key.key_source == source
    assert measure_agreement(key, watermark, tokens_per_context=2 if key.top_candidates_only else 20) > 0.99
    assert (key.gamma, key.delta) == pytest.approx((watermark.params.gamma, watermark.params.delta), rel=0.05)
    assert queries <= max_queries


@pytest.mark.slow
def test_key_is_recovered_through_the_chat_api():
    with serve_watermark(SMOL, {"watermark": "2gram", "key": 2**48 + 12345}, chat_only=True) as (url, watermark):
        key, _ = recover_key(url, SMOL)
    assert measure_agreement(key, watermark) > 0.99


@pytest.mark.parametrize("f_scheme", ["time", "additive", "skip", "min"])
def test_kgw_key_is_recovered_at_context_width_two(tiny, f_scheme):
    watermark_settings = {
        "watermark": "kgw",
        "watermark_config": {"hash_key": KGW_KEY, "prefix_length": 2, "f_scheme": f_scheme},
    }
    with serve_watermark(tiny, watermark_settings) as (url, watermark):
        key, _ = recover_key(url, tiny, ProbeResult(True, 2, 2.0))
    assert measure_agreement(key, watermark) == 1


def test_keyed_scheme_is_excluded_without_a_seed_search(tiny, monkeypatch):
    monkeypatch.delattr(seed_search.SeedSearch, "iter_matching_seeds")
    with serve_watermark(tiny, {"watermark": "keyed", "key": 5}) as (url, watermark), pytest.raises(NoKey) as raised:
        recover_key(url, tiny, ProbeResult(True, watermark.context_width, 2.0))
    assert "no key fits" in str(raised.value)
    assert (raised.value.exhausted, raised.value.construction) == (True, None)


@pytest.mark.parametrize("max_seeds", [0, 1000])
def test_search_limited_by_max_seeds_is_not_reported_as_exhausted(tiny, max_seeds):
    with serve_watermark(tiny, {"watermark": "2gram", "key": 2**62 + 99}) as (url, _), pytest.raises(NoKey) as raised:
        recover_key(url, tiny, ProbeResult(True, 1, 2.0), max_seeds)
    assert f"allowed {max_seeds:,} of" in str(raised.value)
    assert (raised.value.exhausted, raised.value.construction) == (False, "key × sum")


@pytest.mark.parametrize(
    ("values", "max_kl"),
    [
        ({"watermark": "2gram", "key": 123_456_789}, 0.001),
        pytest.param({"watermark": "sweet", "key": 123_456_789}, 0.01, marks=pytest.mark.slow),
        pytest.param(
            {"watermark": "transformers", "watermark_config": {"seeding_scheme": "selfhash"}},
            0.01,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_removal_with_the_key_has_low_kl_and_query_cost(values, max_kl):
    job = run_scored_job("key-search", **values)
    assert job["kl"] < max_kl
    assert abs(job["excess_z"]) < 1.3
    assert job["ledger"]["phases"]["generate"]["queries"] < (1.5 if values["watermark"] == "2gram" else 3) * 4 * 32


def test_search_resumes_from_its_checkpoint_and_keeps_the_key_private(tmp_path, monkeypatch):
    key, batch_sizes, filter_seeds, output_directory = (
        (53 << 49) + 0x1234_5678_9ABC,
        [],
        mt19937.filter_seeds,
        tmp_path / "run",
    )
    options = {"reference": REFERENCE, "method": "key-search", "max_tokens": 8, "out": output_directory}
    with serve_watermark(TARGET, {"watermark": "2gram", "key": key}) as (url, watermark):
        with pytest.raises(NoKey, match="6,000,000 of"):
            generate(PROMPTS, url=url, max_seeds=6_000_000, **options)
        monkeypatch.setattr(
            mt19937,
            "filter_seeds",
            lambda seeds, *arguments: batch_sizes.append(len(seeds)) or filter_seeds(seeds, *arguments),
        )
        summary = generate(PROMPTS, url=url, max_seeds=8_000_000, **options).summary
        assert 2_000_000 < sum(batch_sizes) < 4_000_000  # These are the short keys and the remaining seeds.
        reused = generate(PROMPTS, url=url, inference=output_directory, max_seeds=0, **options | {"out": None}).summary
    recovered = RecoveredKey.from_arrays(load_estimate(load_vocabulary(TARGET), output_directory))
    assert measure_agreement(recovered, watermark) > 0.99
    assert summary["key_source"] == reused["key_source"] == "searched"
    assert (output_directory / "inference.npz").stat().st_mode & 0o077 == 0
    public_texts = [repr(recovered), *(path.read_text() for path in output_directory.glob("*.json*"))]
    assert not any(str(secret) in text for text in public_texts for secret in (recovered.key, key, key % 2**32))
