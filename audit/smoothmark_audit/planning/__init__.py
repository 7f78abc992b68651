"""Turns a study into jobs: keys, repetitions, additional texts and the output directory."""
