"""Attacks that generate the target model's text without its watermark."""
