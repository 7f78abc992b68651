"""Paraphrasing and round-trip translation, a few sentences at a time, because a small model summarizes long texts."""

import re
from collections.abc import Sequence

import numpy as np

from smoothmark_attacker.edits.base import Edit, warn_about_texts
from smoothmark_attacker.edits.paraphraser import FewShotPrompt, Paraphraser
from smoothmark_attacker.edits.sentences import VERBATIM_BLOCK, is_english
from smoothmark_attacker.edits.settings import ParaphraseOptions, TranslateOptions
from smoothmark_shared.progress import show_progress

PROMPT_TEMPLATE = (
    "Paraphrase this text in different words. Keep all of its meaning, and reply with the paraphrase alone.\n\n{}"
)
EXAMPLE = (
    "The bridge was closed on Monday because engineers found cracks. Drivers must use the ferry until May.",
    "After cracks were discovered by engineers, officials shut the bridge on Monday. Until May, motorists will have "
    "to cross by ferry.",
)
TRANSLATED_EXAMPLES = {
    "Spanish": "El puente se cerró el lunes porque los ingenieros encontraron grietas. Los conductores deben usar el "
    "ferri hasta mayo.",
    "French": "Le pont a été fermé lundi parce que des ingénieurs ont trouvé des fissures. Les conducteurs doivent "
    "prendre le bac jusqu'en mai.",
    "German": "Die Brücke wurde am Montag gesperrt, weil Ingenieure Risse fanden. Autofahrer müssen bis Mai die Fähre "
    "benutzen.",
    "Chinese": "由于工程师发现了裂缝，这座桥于周一关闭。司机在五月之前必须乘坐渡轮。",
}
TRANSLATION_LENGTH_RATIO = 4  # A tokenizer that was trained on English splits other languages into more tokens.
# A passage has up to 400 characters of one line. It ends at a sentence boundary if possible, else at a word boundary.
PASSAGE = re.compile(
    r"(\S.{0,399}(?<!\s)(?=[^\S\n]*$)|\S.{0,398}(?:[.!?](?=\s)|[。！？])|\S.{0,398}\S(?=\s)|\S.{0,399})", re.M
)
HARD_WRAP = re.compile(r"(?<=\w|,) ?\r?\n(?=[a-z])")
MIN_PASSAGE_LENGTH = 20  # Given only a heading or punctuation, a model generates unrelated text.


class ParaphraseEdit(Edit):
    """Paraphrases the fraction `rate` of the passages, with `endpoint` if it is set and otherwise a local model."""

    summary = "paraphrased by an instruction model"
    costly = True
    default_rate = 1.0
    Options = ParaphraseOptions

    def build_prompts(self) -> list[FewShotPrompt]:
        """Return the prompts that are applied to each passage in sequence."""
        return [FewShotPrompt(PROMPT_TEMPLATE, [EXAMPLE])]

    def split_passages(self, text: str) -> list[str]:
        """Split `text` into pieces whose odd indices are passages."""
        return PASSAGE.split(HARD_WRAP.sub(" ", text))

    def rewrite_all(self, texts: Sequence[str], generators: Sequence[np.random.Generator]) -> list[str]:
        split_texts = [self.split_passages(text) if self.rate else [text] for text in texts]
        selected = []
        for pieces, generator in zip(split_texts, generators, strict=True):
            passages = [index for index in range(1, len(pieces), 2) if len(pieces[index]) >= MIN_PASSAGE_LENGTH]
            selected += [(pieces, index, generator) for index in self.choose(passages, generator)]
        paraphraser, passage_texts = Paraphraser(self.options, self.endpoint), [row[0][row[1]] for row in selected]
        for prompt in self.build_prompts():
            passage_generators = [generator.spawn(1)[0] for _, _, generator in selected]
            passage_texts = self._apply_prompt(paraphraser, prompt, passage_texts, passage_generators)
        for (pieces, index, _), passage in zip(selected, passage_texts, strict=True):
            pieces[index] = passage
        return ["".join(pieces) for pieces in split_texts]

    def _apply_prompt(
        self,
        paraphraser: Paraphraser,
        prompt: FewShotPrompt,
        passages: list[str],
        generators: list[np.random.Generator],
    ) -> list[str]:
        keys = list(map(self.checkpoint.compute_key, passages, generators))
        results = [self.checkpoint.get_result(key) or "" for key in keys]
        missing = [index for index, result in enumerate(results) if not result]
        completions = paraphraser.sample_completions(
            prompt, [passages[index] for index in missing], [generators[index] for index in missing]
        )
        with show_progress("Paraphrasing", len(missing)) as on_progress:
            for missing_index, completion in completions:
                index = missing[missing_index]
                results[index] = completion.strip() or passages[index]
                self.checkpoint.save_result(keys[index], results[index])
                on_progress(1)
        return results


class TranslateEdit(ParaphraseEdit):
    """Translates the fraction `rate` of the passages from English into `pivot_language` and back. Code is preserved."""

    summary = "translated and translated back"
    changed_fraction_at_rate_1 = 0.3
    Options = TranslateOptions

    def build_prompts(self) -> list[FewShotPrompt]:
        template = "Translate this text into {}. Reply with the translation alone.\n\n{{}}"
        language = self.options.pivot_language
        example = EXAMPLE[0], TRANSLATED_EXAMPLES[language]
        return [
            FewShotPrompt(template.format(language), [example], TRANSLATION_LENGTH_RATIO),
            FewShotPrompt(template.format("English"), [example[::-1]]),
        ]

    def split_passages(self, text: str) -> list[str]:
        if not is_english(text):
            return [text]
        pieces, offset = [""], 0
        for start, end in (*(block.span() for block in re.finditer(VERBATIM_BLOCK, text, re.M)), (len(text),) * 2):
            separator, *remaining_pieces = super().split_passages(text[offset:start])
            pieces[-1] += separator
            pieces += remaining_pieces
            pieces[-1] += text[start:end]
            offset = end
        return pieces

    def rewrite_all(self, texts: Sequence[str], generators: Sequence[np.random.Generator]) -> list[str]:
        warn_about_texts(
            [not is_english(text) for text in texts], "are not English prose, so `translate` leaves them unchanged"
        )
        return super().rewrite_all(texts, generators)
