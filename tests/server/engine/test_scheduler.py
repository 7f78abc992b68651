import pytest
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_server.engine.scheduler import TIME_SLICE_TOKENS, Scheduler
from smoothmark_server.engine.sequence import SamplingParams, SequenceState

pytestmark = pytest.mark.quick


def add_request(scheduler, n, max_tokens, prompt_tokens=30):
    params = SamplingParams(max_tokens)
    sequences = [SequenceState(index, [1] * prompt_tokens, params, None) for index in range(n)]
    scheduler.add_request(sequences)
    return sequences


def run_step(scheduler):
    batch = scheduler.schedule_batch()
    for sequence in batch:
        sequence.token_ids.append(1)
        if len(sequence.token_ids) == len(sequence.prompt_token_ids) + sequence.params.max_tokens:
            sequence.finish_reason = "length"
    return batch


def test_sequences_with_large_max_tokens_are_batched_together():
    scheduler = Scheduler(64, 24_576)
    chats = add_request(scheduler, 4, 8162) + [chat for _ in range(8) for chat in add_request(scheduler, 1, 8162)]
    assert set(run_step(scheduler)) == set(chats)


def test_short_sequence_preempts_for_a_slot_and_for_kv_cache():
    for max_running, cache_tokens in ((8, 24_576), (64, 2400)):
        scheduler = Scheduler(max_running, cache_tokens)
        add_request(scheduler, 16, 2000)
        for _ in range(270):
            run_step(scheduler)
        [short] = add_request(scheduler, 1, 4)
        for _ in range(4):
            run_step(scheduler)
        assert short.is_finished


def test_short_sequence_overtakes_long_prompts_waiting_for_kv_cache():
    scheduler = Scheduler(64, 24_576)
    add_request(scheduler, 16, 16, prompt_tokens=7000)
    run_step(scheduler)
    [short] = add_request(scheduler, 1, 4)
    assert short in run_step(scheduler)


def test_long_sequence_yields_when_its_time_slice_expires():
    scheduler = Scheduler(1, 24_576)
    [first], [second] = add_request(scheduler, 1, 8000), add_request(scheduler, 1, 100)
    order = [sequence for _ in range(TIME_SLICE_TOKENS + 101) for sequence in run_step(scheduler)]
    assert order == [first] * TIME_SLICE_TOKENS + [second] * 100 + [first]


def test_short_sequences_do_not_starve_a_long_sequence():
    scheduler = Scheduler(8, 24_576)
    [long] = add_request(scheduler, 1, 100)
    for _ in range(100):
        add_request(scheduler, 4, 4)
        run_step(scheduler)
    assert long.is_finished


@given(st.lists(st.tuples(st.integers(1, 4), st.sampled_from([1, 4, 40, 600]), st.integers(1, 400)), max_size=6))
def test_every_sequence_finishes_and_no_step_exceeds_a_limit(requests):
    scheduler, sequences = Scheduler(4, 1000), []
    while requests or len(scheduler):
        if requests:
            sequences += add_request(scheduler, *requests.pop())
        batch = run_step(scheduler)
        multi_token_sequences = [sequence for sequence in batch if sequence.params.max_tokens > 1]
        assert len(set(batch)) == len(batch) > 0
        assert len(multi_token_sequences) <= 4
        assert sum(len(sequence.token_ids) - 1 for sequence in multi_token_sequences) <= 1000
    assert all(sequence.is_finished for sequence in sequences)
