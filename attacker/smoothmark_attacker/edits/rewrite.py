"""The minimal rewrite of each sentence that breaks its n-grams and preserves its meaning.

Each round proposes paraphrases of the remaining sentences. A paraphrase is valid if it preserves the names, numbers
and markup, and is accepted if it and the sentence entail each other.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from smoothmark_attacker.edits.base import Edit, warn_about_texts
from smoothmark_attacker.edits.beam_search import BeamSearch, run_searches
from smoothmark_attacker.edits.changes import compute_intact_fraction
from smoothmark_attacker.edits.entailment import classify_pairs
from smoothmark_attacker.edits.paraphraser import FewShotPrompt, Paraphraser
from smoothmark_attacker.edits.sentences import (
    TERM,
    count_markup,
    extract_stems,
    has_literals,
    is_english,
    split_sentences,
)
from smoothmark_attacker.edits.settings import RewriteOptions
from smoothmark_shared.progress import show_progress

EXAMPLES = [
    (
        "The bridge was closed on Monday because engineers found cracks in two of its supports.",
        "The bridge was shut on Monday after engineers discovered cracks in two of the supports.",
    ),
    (
        "Take the ferry until May, but remember that it often adds about 20 minutes to the trip!",
        "Use the ferry through May, but note that it frequently adds roughly 20 minutes to your journey!",
    ),
    ("Why Regular Checks Are Important", "Why Routine Checks Matter"),
]
LOCAL_PROMPT = FewShotPrompt("Reword this slightly. Keep every fact, name and number.\n{}", EXAMPLES)
# An endpoint offers no control over decoding, so its prompt states the constraint.
ENDPOINT_TEMPLATE = (
    "Reword this so that no {} consecutive words remain. Keep its language, its formatting and every fact, name and "
    "number. Reply with the new wording alone.\n{{}}"
)
BEAM_WIDTHS = (2, 2, 3)  # One entry per round. For an endpoint, this is the number of samples.
BATCH_SIZE = 48  # In sentences. The checkpoint is written after each batch.
MIN_WORD_COUNT = 4  # Given less, a model generates unrelated text.
MIN_NEUTRAL_WORD_COUNT = 10  # A shorter sentence carries so little watermark that it can be left unchanged instead.
# A sentence or text with more of its n-grams intact is not considered rewritten.
MAX_SENTENCE_INTACT_FRACTION, MAX_TEXT_INTACT_FRACTION = 0.35, 0.25
UNCONTRADICTED, ENTAILED, ACCEPTED = 1, 2, 3  # The levels of a usable paraphrase.
FINAL_PUNCTUATION = re.compile(r"[.!?:;,。！？]*\Z")


@dataclass
class SentenceState:
    source: str
    generator: np.random.Generator
    checkpoint_key: str
    is_english: bool  # This applies to the entire text, since one sentence is too short to tell.
    intact_prefix_length: int  # See `BeamSearch`.
    result: str  # The best paraphrase so far, or the empty string.
    rank: tuple[int, float] = (0, 0)  # The rank of `result`: its level, and a tiebreaker.
    proposed: list[str] = field(default_factory=list)


class RewriteEdit(Edit):
    """Rewrites the fraction `rate` of the sentences, with `endpoint` if it is set and otherwise a local model."""

    summary = "minimally reworded by a small model, to break every n-gram"
    costly = True
    default_rate = 1.0
    changed_fraction_at_rate_1 = 0.3
    Options = RewriteOptions

    @cached_property
    def _paraphraser(self) -> Paraphraser:
        return Paraphraser(self.options, self.endpoint)

    def rewrite_all(self, texts: Sequence[str], generators: Sequence[np.random.Generator]) -> list[str]:
        split_texts = [split_sentences(text) for text in texts]
        selected, width = [], self.options.context_width
        for text, pieces, generator in zip(texts, split_texts, generators, strict=True):
            indices = [index for index in range(1, len(pieces), 2) if count_words(pieces[index]) >= MIN_WORD_COUNT]
            is_english_text = is_english(text)
            for index in self.choose(indices, generator):
                (sentence_generator,) = generator.spawn(1)
                key = self.checkpoint.compute_key(source := pieces[index], sentence_generator)
                result = self.checkpoint.get_result(key) or ""
                # A rewritten sentence ends in a few intact tokens, and a short label is intact as a whole.
                follows_label = index > 1 and count_words(pieces[index - 2]) < MIN_WORD_COUNT
                prefix_length = max(width - 1, 0) if follows_label else width // 2
                state = SentenceState(source, sentence_generator, key, is_english_text, prefix_length, result)
                selected.append((pieces, index, state))
        # Sentences of similar length finish together, which keeps the model's batches full.
        waiting = sorted((state for _, _, state in selected if not state.result), key=lambda state: len(state.source))
        with show_progress("Rewriting", len(waiting)) as on_progress:
            for start in range(0, len(waiting), BATCH_SIZE):
                self._rewrite_batch(batch := waiting[start : start + BATCH_SIZE])
                on_progress(len(batch))
        for pieces, index, state in selected:
            pieces[index] = state.result
        edited = ["".join(pieces) for pieces in split_texts]
        self._warn_about_results(texts, edited)
        return edited

    def _rewrite_batch(self, batch: list[SentenceState]) -> None:
        remaining = batch
        for beam_width in BEAM_WIDTHS:
            candidates = [
                self._filter_paraphrases(state, paraphrases)
                for state, paraphrases in zip(remaining, self._propose_paraphrases(remaining, beam_width), strict=True)
            ]
            # A sentence's next candidate is classified only if its previous one was not accepted.
            for candidate_index in range(beam_width):
                self._evaluate_candidates(
                    [
                        (state, paraphrases[candidate_index])
                        for state, paraphrases in zip(remaining, candidates, strict=True)
                        if candidate_index < len(paraphrases) and state.rank[0] < ACCEPTED
                    ]
                )
            remaining = [state for state in remaining if state.rank[0] < ACCEPTED]
        for state in batch:
            state.result = state.result or state.source
            self.checkpoint.save_result(state.checkpoint_key, state.result)

    def _propose_paraphrases(self, states: list[SentenceState], count: int) -> list[list[str]]:
        """Return up to `count` paraphrases of each sentence, the most promising first."""
        if self.endpoint:
            prompt = FewShotPrompt(ENDPOINT_TEMPLATE.format(max(2, self.options.context_width)), EXAMPLES)
            sources = [state.source for state in states for _ in range(count)]
            generators = [generator for state in states for generator in state.generator.spawn(count)]
            samples = dict(self._paraphraser.sample_completions(prompt, sources, generators))
            return [[samples[row * count + column] for column in range(count)] for row in range(len(states))]
        searches = []
        for state in states:
            vocabulary = self._paraphraser.vocabulary
            prompt_ids = LOCAL_PROMPT.build_conversation(state.source).encode_tokens(vocabulary)
            searches.append(
                BeamSearch(
                    vocabulary,
                    prompt_ids,
                    state.source,
                    state.proposed,
                    self.options.context_width,
                    count,
                    state.intact_prefix_length,
                )
            )
        run_searches(self._paraphraser.runner, searches)
        return [search.get_paraphrases() for search in searches]

    @staticmethod
    def _filter_paraphrases(state: SentenceState, paraphrases: list[str]) -> list[str]:
        """Record `paraphrases` as proposed. Return the valid ones, with the source's final punctuation."""
        state.proposed += paraphrases
        punctuation = FINAL_PUNCTUATION.findall(state.source)[0]
        normalized = (FINAL_PUNCTUATION.sub(punctuation, paraphrase.strip(), count=1) for paraphrase in paraphrases)
        return [
            paraphrase
            for paraphrase in dict.fromkeys(normalized)
            if is_valid_paraphrase(state.source, paraphrase)
            and (state.is_english or has_same_language(state.source, paraphrase))
        ]

    def _evaluate_candidates(self, candidates: list[tuple[SentenceState, str]]) -> None:
        """Make each paraphrase its sentence's result if it outranks the current result."""
        preserved = classify_pairs([(paraphrase, state.source) for state, paraphrase in candidates])
        # The reverse direction matters only if the paraphrase entails the source.
        reverse_pairs = [
            (state.source, paraphrase)
            for (state, paraphrase), inference in zip(candidates, preserved, strict=True)
            if inference.is_entailed
        ]
        supported = iter(classify_pairs(reverse_pairs))
        for (state, paraphrase), inference in zip(candidates, preserved, strict=True):
            inferences = [inference, next(supported)] if inference.is_entailed else [inference]
            intact_fraction = compute_intact_fraction(state.source, paraphrase, self.options.context_width)
            allows_neutral = state.is_english and count_words(state.source) >= MIN_NEUTRAL_WORD_COUNT
            if all(inference.is_entailed for inference in inferences):
                rank = (ACCEPTED if intact_fraction <= MAX_SENTENCE_INTACT_FRACTION else ENTAILED, -intact_fraction)
            elif allows_neutral and not any(inference.is_contradicted for inference in inferences):
                rank = (UNCONTRADICTED, sum(inference.entailment for inference in inferences))
            else:
                continue
            if rank > state.rank:
                state.rank, state.result = rank, paraphrase

    def _warn_about_results(self, texts: Sequence[str], edited: Sequence[str]) -> None:
        width = self.options.context_width
        max_intact_fraction = 1 - self.rate * (1 - MAX_TEXT_INTACT_FRACTION)
        warn_about_texts(
            [compute_intact_fraction(*pair, width) > max_intact_fraction for pair in zip(texts, edited, strict=True)],
            f"have over {max_intact_fraction:.0%} of their {width + 1}-grams intact, and may still be flagged: code, "
            "short lines and sentences without a faithful paraphrase are left unchanged",
        )
        warn_about_texts(
            [text != result and not is_english(text) for text, result in zip(texts, edited, strict=True)],
            "are not English prose. The entailment check is reliable only in English, so proofread their rewrites, "
            "and use a multilingual --paraphraser",
        )


def count_words(sentence: str) -> int:
    return sum(word.isalpha() for word in TERM.findall(sentence))


def has_same_language(source: str, paraphrase: str) -> bool:
    """A small model tends to translate other languages into English, and the translation is entailed."""
    stems = extract_stems(source)
    is_translated = is_english(paraphrase) and not is_english(source)
    return not is_translated and len(stems & extract_stems(paraphrase)) >= len(stems) / 2


def is_valid_paraphrase(source: str, paraphrase: str) -> bool:
    return (
        TERM.findall(paraphrase.lower()) != TERM.findall(source.lower())
        and len(source) / 2 <= len(paraphrase) <= 2 * len(source)
        and count_markup(paraphrase) == count_markup(source)
        and has_literals(source, paraphrase)
        and has_literals(paraphrase, source)
        and paraphrase.count("\ufffd") <= source.count("\ufffd")
    )
