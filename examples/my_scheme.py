import numpy as np
from scipy.stats import binom

from smoothmark import ExternalWatermark


class MyScheme(ExternalWatermark):
    def get_green_list(self, previous_id):
        return np.random.default_rng([abs(self.params.key), previous_id]).random(self.params.vocab_size) < 0.25

    def create_logits_processor(self, rng):
        return lambda ids, scores: scores.numpy() + self.params.delta * self.get_green_list(int(ids[0, -1]))

    def compute_p_value(self, token_ids):
        pairs = {(token_ids[index - 1], token_ids[index]) for index in range(1, len(token_ids))}
        return binom.sf(sum(self.get_green_list(first)[second] for first, second in pairs) - 1, len(pairs), 0.25)
