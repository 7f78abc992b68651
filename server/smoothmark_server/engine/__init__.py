"""The inference engine: scheduling, sampling and the caches for one-token requests."""
