"""Removal attacks that use only sampled text, without logprobs or logit_bias."""
