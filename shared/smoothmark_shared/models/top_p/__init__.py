"""Kernels that find the top-p cutoff without sorting.

Non-negative floats have the same order as their bit patterns, so a search over the patterns finds the exact weight at
which the cumulative mass, in ascending order, first exceeds 1 - top_p. Each step is one pass over a cached row.
"""
