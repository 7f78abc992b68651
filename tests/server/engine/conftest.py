import threading
from contextlib import ExitStack

import pytest

from smoothmark_server.engine.engine import Engine
from smoothmark_server.engine.sequence import SamplingParams, SequenceState
from smoothmark_server.settings import ServerSettings
from support import KEY, load_runner, load_vocabulary


class BlockingEngine(Engine):
    def submit_prompts(self, prompts, max_tokens, seed=1, **params):
        sampling_params = SamplingParams(max_tokens, **params)
        sequences = [SequenceState(index, list(prompt), sampling_params, seed) for index, prompt in enumerate(prompts)]
        for sequence in sequences:
            sequence.on_update = self.updated.set
        self.add_request(sequences)
        return sequences

    def wait_until_finished(self, sequences):
        while not all(sequence.is_finished for sequence in sequences):
            assert self.updated.wait(60)
            self.updated.clear()
        assert not any(sequence.has_failed for sequence in sequences)
        return sequences

    def generate_sequences(self, *arguments, **params):
        return self.wait_until_finished(self.submit_prompts(*arguments, **params))


@pytest.fixture
def start_engine(tiny):
    """Starts engines on the tiny model, without HTTP. They share a runner, so use one at a time."""
    with ExitStack() as stack:

        def create_engine(watermark="2gram", runner=None, noise_seed=None, **flags):
            key = None if "keys" in (flags.get("watermark_config") or {}) else KEY
            settings = ServerSettings(model=tiny, watermark=watermark, key=key, **flags)
            vocabulary, runner = load_vocabulary(tiny), runner or load_runner(tiny)
            engine = BlockingEngine(runner, vocabulary, settings.build_watermark(vocabulary), settings, noise_seed)
            engine.updated = threading.Event()
            engine.start_thread()
            stack.callback(engine.stop_thread)
            return engine

        yield create_engine
