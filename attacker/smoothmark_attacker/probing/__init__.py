"""Black-box tests of an endpoint's watermark: its family and parameters. The entry point is `probe_watermark`."""
