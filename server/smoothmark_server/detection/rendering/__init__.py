"""Rendering verdicts as a summary line, a CSV table and an HTML page."""
