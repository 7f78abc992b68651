"""Defaults that several packages use. This module has no imports, so that --help stays fast."""

TARGET = "openai-community/gpt2-medium"
REFERENCE = "distilbert/distilgpt2"
WATERMARK = "unigram"
GAMMA = 0.5
DELTA = 2.0
TOP_P = 0.9
MAX_LOGPROBS = 20
MAX_LOGIT_BIAS = 300
HOST = "127.0.0.1"
PORT = 8000
URL = f"http://{HOST}:{PORT}/v1"
