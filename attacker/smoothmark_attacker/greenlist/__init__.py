"""Estimators of the probability that a token is in the green list, shared by removal and forgery."""
