"""MarkLLM's own code, served and detected through examples/markllm_adapter.py."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import numpy as np
import pytest
from platformdirs import user_cache_path

import smoothmark
from support import HUMAN_TEXT, PROMPTS, REFERENCE, ROOT

pytestmark = pytest.mark.slow
ADAPTER = f"{ROOT}/examples/markllm_adapter.py:MarkLLM"
RELEASED_ALGORITHMS = ["KGW", "Unigram", "SWEET", "EWD", "UPV", "EXP", "EXPEdit"]
# These are only in the repository. The variable MARKLLM_CHECKOUT names a checkout.
UNRELEASED_ALGORITHMS = ["DIP", "SynthID", "MorphMark", "TextSeal", "TextSeal2"]
OVERRIDES = {"UPV": {"detect_mode": "key"}, "EXPEdit": {"pseudo_length": 16, "n_runs": 99}}


def install_markllm():
    """Install MarkLLM in a cache directory without its dependencies, and compile EXPEdit's alignment."""
    root = user_cache_path("smoothmark", ensure_exists=True) / f"markllm-installed-{sys.implementation.cache_tag}"
    if not root.exists():
        with tempfile.TemporaryDirectory(dir=root.parent) as directory:
            target = Path(directory, "packages")
            pip_arguments = ["install", "--quiet", "--no-deps", "--target", target, "markllm==0.1.5", "cython"]
            subprocess.run([sys.executable, "-m", "pip", *pip_arguments], check=True)
            subprocess.run(
                [sys.executable, "-m", "Cython.Build.Cythonize", "--inplace", "--force", "levenshtein.pyx"],
                cwd=target / "markllm/watermark/exp_edit/cython_files",
                env=os.environ | {"PYTHONPATH": str(target), "CFLAGS": f"-O1 -I{np.get_include()}"},
                check=True,
            )
            target.rename(root)
    return root


def check_algorithm(config_path, model):
    config = json.loads(Path(config_path).read_text())
    config |= OVERRIDES.get(config["algorithm_name"], {})
    settings = {"model": model, "watermark": ADAPTER, "watermark_config": config}
    with smoothmark.serve(**settings, cache_mb=128) as server:
        body = {"model": server.model, "prompt": PROMPTS[:2], "max_tokens": 120, "ignore_eos": True, "seed": 1}
        choices = httpx.post(f"{server.url}/completions", json=body, timeout=600).json()["choices"]
    texts = [choice["text"] for choice in choices]
    *marked, human = smoothmark.detect([*texts, HUMAN_TEXT[300:600]], **settings, false_positive_rate=0.01)
    print(config["algorithm_name"], [verdict.p_value for verdict in (*marked, human)])
    assert all(verdict.watermarked for verdict in marked)
    assert human.watermarked is False


def run_checks(import_root, config_paths, models):
    """Use a new process, because both versions of MarkLLM cannot be imported in one."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*sys.path, str(import_root)])}
    subprocess.run([sys.executable, __file__, json.dumps([config_paths, models])], env=environment, check=True)


def test_released_algorithms(tiny):
    root = install_markllm()
    config_paths = [f"{root}/markllm/config/{name}.json" for name in RELEASED_ALGORITHMS]
    # EXPEdit draws its key sequence in pure Python, which takes minutes for a real vocabulary.
    run_checks(root, config_paths, [tiny if name == "EXPEdit" else REFERENCE for name in RELEASED_ALGORITHMS])


@pytest.mark.skipif("MARKLLM_CHECKOUT" not in os.environ, reason="MARKLLM_CHECKOUT is not set")
def test_unreleased_algorithms():
    root = os.environ["MARKLLM_CHECKOUT"]
    config_paths = [f"{root}/config/{name}.json" for name in UNRELEASED_ALGORITHMS]
    run_checks(root, config_paths, [REFERENCE] * len(config_paths))


if __name__ == "__main__":
    for arguments in zip(*json.loads(sys.argv[1]), strict=True):
        check_algorithm(*arguments)
