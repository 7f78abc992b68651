"""Runs the manual's recipe for vLLM against a chat-only server, and prints the client's CPU time and queries.

The server is smoothmark's, with vLLM's watermark, opt-outs and raw logprobs. Further arguments go to `audit`.
"""

import argparse
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx

SMOOTHMARK = [sys.executable, "-m", "smoothmark"]
VLLM_FLAGS = ["--chat-only", "--allow-opt-out", "--unmarked-greedy", "--unmarked-tokens", "4", "--logprobs-mode", "raw"]
WATERMARK_CONFIG = '{"algorithm": "gumbel", "key": 5804419326750911, "context_width": 4}'
SYSTEM_PROMPT = "You are a helpful assistant. Answer clearly and accurately."


def wait_until_healthy(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with suppress(httpx.TransportError):
            if httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                return
        time.sleep(0.5)
    sys.exit("the server exited")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--served", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments, audit_flags = parser.parse_known_args()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url, watermark = f"http://127.0.0.1:{port}/v1", ["--watermark", "vllm", "--watermark-config", WATERMARK_CONFIG]
    serve_command = [*SMOOTHMARK, "serve", "--model", arguments.served, "--port", str(port), *watermark, *VLLM_FLAGS]
    audit_command = [*SMOOTHMARK, "audit", "--url", url, *watermark, "--tokenizer", arguments.served]
    audit_command += ["--system", SYSTEM_PROMPT, "--temperature", "0.7"]
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"SMOOTHMARK_KEY_FILE": str(Path(directory) / "key.json")}
        with subprocess.Popen(serve_command, env=environment) as server:
            try:
                wait_until_healthy(server, port)
                subprocess.run([*audit_command, "--out", f"{directory}/out", *audit_flags], env=environment, check=True)
                usage = resource.getrusage(resource.RUSAGE_CHILDREN)  # This excludes the server, which still runs.
                queries = httpx.get(f"{url}/usage").json()["queries"]
                print(f"Client: {usage.ru_utime + usage.ru_stime:.0f} CPU seconds. Server: {queries:,} queries.")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
