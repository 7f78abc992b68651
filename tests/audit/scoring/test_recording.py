"""Perplexity from the logprobs that the server computed while decoding."""

import pytest

from smoothmark_audit.jobs.records import GeneratedTextRecord
from smoothmark_audit.scoring.measures import compute_perplexity
from smoothmark_audit.scoring.recording import RecordingRunner
from smoothmark_shared.models.runner import ModelRunner


def test_recorded_perplexity_equals_that_of_a_forward_pass(tiny):
    runner = ModelRunner.from_pretrained(tiny, "cpu", cache_bytes=1 << 20)
    recorder, prompts = RecordingRunner(runner), [[5, 6], [5, 6], [7], [8, 9, 10], [11]]
    replies = [[20, 21, 22, 23], [20, 21, 30, 31], [40, 41], [50, 51, 52, 53], []]
    for step in range(4):
        # The third text ends early, and the fourth misses a step, as a preempted sequence does.
        rows = [row for row in range(4) if step < len(replies[row]) and (row, step) != (3, 1)]
        recorder.compute_next_logits([prompts[row] + replies[row][:step] for row in rows])
    texts = [
        GeneratedTextRecord(index=0, prompt="", text="", prompt_ids=prompt, token_ids=reply)
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    computed_count = recorder.tokens_computed
    perplexities = recorder.compute_perplexities(texts[:3])
    assert recorder.tokens_computed - computed_count == 3
    expected = [compute_perplexity(runner, text.prompt_ids, text.token_ids) for text in texts[:4]]
    *perplexities, empty_perplexity = perplexities + recorder.compute_perplexities(texts[3:])
    assert (perplexities, empty_perplexity) == (pytest.approx(expected, rel=1e-4), None)
