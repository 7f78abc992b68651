"""Computes metrics of texts with the key and the target's weights, which the attacker never sees."""
