"""The oldest dependencies that pyproject.toml allows."""

import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from deployment import run_checked
from support import ROOT, TARGET

IMPORT_ALL_MODULES = """
import importlib, pkgutil
for name in ("smoothmark_shared", "smoothmark_server", "smoothmark_attacker", "smoothmark_audit"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        importlib.import_module(module.name)
"""


def get_lowest_pins():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lower_bounds = {
        requirement.name: [clause.version for clause in requirement.specifier if clause.operator == ">="]
        for requirement in map(Requirement, dependencies)
    }
    assert all(lower_bounds.values()), f"a dependency has no lower bound: {lower_bounds}"
    return [f"{name}=={version}" for name, (version,) in lower_bounds.items()]


@pytest.mark.slow
def test_lowest_dependency_versions_install_and_run_an_audit(tmp_path):
    bin_directory = tmp_path / "venv/bin"
    run_checked(sys.executable, "-m", "venv", bin_directory.parent)
    run_checked(ROOT / "scripts/install-torch", bin_directory / "python", env={"TORCH_VARIANT": "cpu"})
    run_checked(bin_directory / "pip", "install", "--no-compile", *get_lowest_pins(), ROOT)
    run_checked(bin_directory / "python", "-c", IMPORT_ALL_MODULES, cwd=tmp_path)

    settings = f'target = "{TARGET}"\nthreshold_texts = 0\nkl_positions = 8\nedits = []\nsources = ["watermarked"]\n'
    (tmp_path / "study.toml").write_text(settings)
    options = {"cwd": tmp_path, "env": {"SMOOTHMARK_KEY_FILE": str(tmp_path / "key.json")}}
    command = bin_directory / "smoothmark"
    run_checked(command, "audit", "study.toml", "--texts=3", "--max-tokens=40", "--out=out", **options)
    process = run_checked(command, "detect", "out/report.html", f"--model={TARGET}", "--key=15485863", **options)
    assert "z " in process.stdout
