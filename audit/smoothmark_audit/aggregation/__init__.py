"""Aggregates the records of finished jobs into the metrics of results.json."""
