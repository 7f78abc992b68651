"""The explanations that the report prints below a table, for each name that occurs in it."""

SOURCE_DESCRIPTIONS = {
    "calibrated": "Estimates which tokens the watermark favors from the endpoint's replies, and cancels that bias.",
    "paper": "The smoothing attack of Chang et al.: mixes the endpoint's probabilities with a small model's.",
    "text-only": "Removes the watermark from reply text alone, without logprobs or logit_bias.",
    "key-search": "Searches for the watermark key, and then cancels the bias exactly.",
    "ask": "Requests unwatermarked text through an opt-out, such as temperature 0.",
    "average": "Samples from the mean of the endpoint's and a small model's logits.",
    "confidence": "Follows the endpoint where it is confident, and a small model elsewhere.",
    "paraphrase": "A small model rewrites the endpoint's text.",
    "resample": "Samples on the client from the endpoint's top logprobs.",
    "steer": "Sends one logit_bias for the whole reply.",
    "forge": "Estimates which tokens the watermark favors, and makes the attacker's own model favor them.",
    "piggyback": "Changes a few words of a watermarked text, which stays flagged.",
    "true-logits": "The smoothing attack, given the endpoint's exact logits.",
    "watermarked": "No attack: the endpoint's own text.",
    "unwatermarked": "No attack: the same model's text without a watermark.",
    "reference": "No attack: the text of the attacker's small model.",
}
EDIT_DESCRIPTIONS = {
    "delete": "Deletes words.",
    "swap": "Exchanges adjacent words.",
    "replace": "Replaces words with similar ones.",
    "typos": "Adds typing errors to words.",
    "homoglyphs": "Replaces letters with look-alikes from another alphabet.",
    "invisible": "Inserts zero-width characters into words.",
    "truncate": "Cuts off the end of the text.",
    "paste": "Embeds the text in human text. The rate is the human fraction of the result.",
    "paraphrase": "A small model rewrites the text freely.",
    "rewrite": "A small model changes just enough to break every run of tokens that a watermark could score.",
    "translate": "Translates the text into another language and back.",
    "plain": "Removes Markdown formatting.",
}
