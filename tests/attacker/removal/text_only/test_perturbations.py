"""Prefix perturbation, sampling of multi-token characters, and token substitution."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.estimation.token_sampling import sample_token_pieces
from smoothmark_attacker.method import GenerationState
from smoothmark_attacker.probing.result import ProbeResult, WatermarkFamily
from smoothmark_attacker.removal.text_only.prefix_perturbations import INVISIBLE_CHARACTERS, PrefixPerturber
from smoothmark_attacker.strategy.text_only import TextOnlyAttack
from smoothmark_audit.harness import start_environment
from support import HUMAN_TEXT, SMOL, create_small_scenario


@pytest.fixture(scope="module", params=[False, True], ids=["ids", "strings"])
def attack(request):
    with start_environment(create_small_scenario(no_token_prompts=request.param)) as connector:
        yield connector.attack


def keep_visible_characters(text):
    return "".join(text.translate(dict.fromkeys(map(ord, INVISIBLE_CHARACTERS))).split())


@given(start=st.integers(0, 50_000), width=st.integers(1, 5), replaces_context=st.booleans())
def test_perturbation_changes_the_context_ids_but_no_visible_character(attack, start, width, replaces_context):
    vocabulary = attack.vocabulary
    prefix = vocabulary.encode(HUMAN_TEXT[start : start + 80].encode("ascii", "ignore").decode().strip())
    perturber = PrefixPerturber(attack, width, replaces_context=replaces_context, changes_last_token=False)
    perturbations = perturber.list_perturbations(prefix)
    assert perturbations
    for perturbed in perturbations:
        assert perturbed == attack.retokenize(perturbed)
        assert sorted(perturbed[-width:]) != sorted(prefix[-width:])
        assert keep_visible_characters(vocabulary.decode(perturbed)) == keep_visible_characters(
            vocabulary.decode(prefix)
        )


def test_multi_token_character_is_sampled_as_one_piece(attack):
    prefix = attack.vocabulary.encode("猫 猫 猫 猫 猫 猫 猫 猫 猫 猫 猫 猫")
    ((piece,),) = sample_token_pieces(attack, [CompletionRequest([prefix], top_p=0.1)])
    assert len(piece) > 1
    assert attack.vocabulary.decode(piece) == " 猫"


def test_substitution_changes_most_ngrams_when_continuation_is_unsupported():
    settings = {"target": SMOL, "reference": SMOL, "chat_only": True, "no_continue": True, "watermark": "gumbel"}
    with start_environment(create_small_scenario(**settings, max_tokens=24)) as connector:
        attack = connector.attack
        prompt = attack.build_prompt_ids(attack.vocabulary.encode("Tell me about rivers."))
        (original,) = attack.endpoint.request_completions(CompletionRequest([prompt], max_tokens=24, top_p=0.9))
        method = TextOnlyAttack(attack, ProbeResult(watermark_found=True, family=WatermarkFamily.GUMBEL))
        method.prepare(24)
        (token_ids,) = method.continue_texts([GenerationState(0, prompt)])
    is_changed = np.array(token_ids) != original.token_ids
    assert is_changed.mean() < 0.35
    assert np.mean([is_changed[end - 5 : end].any() for end in range(5, 25)]) > 0.8
    assert "4 is assumed" in method.notes[0]
