import os
import random
from types import SimpleNamespace

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import numpy as np
import pytest
from hypothesis import settings

from smoothmark_audit.jobs import store
from smoothmark_server.engine import sequence
from smoothmark_server.keys import registration
from support import ROOT, SMOL, TARGET, create_tiny_checkpoint, start_server

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Seed keys, secrets and unseeded sampling from the test id. As a hook, this also covers fixtures."""
    rng = random.Random(item.nodeid.replace(str(ROOT), ""))  # The seed must not depend on the checkout's path.
    seeded_secrets = SimpleNamespace(randbits=rng.getrandbits, token_hex=lambda size: rng.randbytes(size).hex())
    registration.secrets = store.secrets = seeded_secrets
    sequence.UNSEEDED_RNG = np.random.default_rng(rng.getrandbits(64))


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("SMOOTHMARK_KEY_FILE", str(tmp_path / "private" / "key.json"))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture(scope="session", autouse=True)
def private_state_directory(tmp_path_factory):
    """Isolate the audit's job cache. The session scope also covers module-scoped fixtures."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The path of a random GPT-2 checkpoint with 400 tokens, for tests that need no real language model."""
    return create_tiny_checkpoint("gpt2", tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def gpt2_url():
    with start_server(TARGET) as server:
        yield server.url


@pytest.fixture(scope="module")
def smol_url():
    with start_server(SMOL, watermark="2gram") as server:
        yield server.url
