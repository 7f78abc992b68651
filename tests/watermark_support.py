"""Building watermarks from settings, and replaying the server's sampling steps without a server."""

import torch

from smoothmark_server.watermarks.settings import WatermarkSettings
from support import TARGET, load_vocabulary


def build_watermark(scheme, config=None, model=TARGET, **settings):
    settings = WatermarkSettings(watermark=scheme, watermark_config=config, **settings)
    return settings.build_watermark(load_vocabulary(model))


def replay_distributions(watermark, prompt, tokens, logits):
    """Return the distribution that a server at temperature 1 samples each of `tokens` from: [token, vocabulary]."""
    generated_counts = range(len(tokens))
    prefixes = [[*prompt, *tokens[:count]] for count in generated_counts]
    probabilities = watermark.mark_replies(prefixes, generated_counts, logits).softmax(-1)
    return torch.stack(list(map(watermark.steer, prefixes, generated_counts, probabilities)))
