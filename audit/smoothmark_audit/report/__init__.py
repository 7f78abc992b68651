"""Renders an audit's results as tables, plots and one HTML page."""
