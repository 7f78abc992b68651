"""The package as the image installs it: built from Docker's build context, and run outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from docker.utils.build import exclude_paths

from deployment import check_compose_runs, load_services, run_checked
from support import ROOT, TARGET

PACKAGES = ["smoothmark", "smoothmark_shared", "smoothmark_server", "smoothmark_attacker", "smoothmark_audit"]


@pytest.fixture(scope="module")
def build_context(tmp_path_factory):
    """A copy of the files that Docker would send, selected by the Docker SDK's own `.dockerignore` matcher."""
    directory = tmp_path_factory.mktemp("context")
    for name in exclude_paths(str(ROOT), (ROOT / ".dockerignore").read_text().splitlines()):
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    return directory


@pytest.fixture(scope="module")
def bin_directory(build_context, tmp_path_factory):
    """The bin directory of a new virtual environment that shares the dependencies, but not the checkout."""
    directory = tmp_path_factory.mktemp("install")
    venv.create(directory)
    site_packages = next(directory.glob("lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install_package(directory / "bin", build_context)
    shutil.copy(build_context / "docker/run-service", directory / "bin")
    script = f"import importlib.util as u; print(*(u.find_spec(name).origin for name in {PACKAGES}), sep='\\n')"
    origins = run_checked(directory / "bin/python", "-c", script, cwd=directory).stdout.splitlines()
    assert [Path(origin).parent for origin in origins] == [site_packages / name for name in PACKAGES]
    copy_numba_caches(site_packages)
    return directory / "bin"


def copy_numba_caches(site_packages):
    """Avoid recompiling the kernels. numba discards an entry whose source file differs."""
    for package in PACKAGES:
        source_root = ROOT / package.removeprefix("smoothmark").lstrip("_")
        for path in (source_root / package).rglob("__pycache__/*.nb[ic]"):
            destination = site_packages / path.relative_to(source_root)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, destination)


def install_package(bin_directory, source):
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run_checked(bin_directory / "python", "-m", "pip", "install", *flags, source)


def test_plugin_example_is_audited_from_the_wheel(bin_directory, tmp_path):
    page = (ROOT / "docs/python.md").read_text()
    for name, content in re.findall(r"^`([\w.]+)`\n\n```\w+\n(.*?)```", page, re.DOTALL | re.MULTILINE):
        (tmp_path / name).write_text(content)
    install_package(bin_directory, tmp_path)
    with (tmp_path / "study.toml").open("a") as study:
        study.write(f'target = "{TARGET}"\nkey = 6364136223846793005\nthreshold_texts = 0\nkl_positions = 8\n')
    process = run_checked(
        bin_directory / "smoothmark", "audit", "study.toml", "--texts=3", "--max-tokens=40", cwd=tmp_path
    )
    blend, watermarked = json.loads((tmp_path / "out/study/results.json").read_text())["sources"]
    report = (tmp_path / "out/study/report.html").read_text()
    assert all(name in report for name in ("lefthash", "blend", "shout"))
    for command, name in (("serve", "lefthash"), ("generate", "blend"), ("edit", "shout")):
        assert name in run_checked(bin_directory / "smoothmark", command, "--help").stdout
    assert watermarked["excess_z"] > 3
    assert (blend["name"], blend["tokens"]) == ("blend", 120)
    assert "\x1b" not in process.stdout + process.stderr
    assert "━" not in process.stdout + process.stderr


def test_build_context_has_the_dockerfile_sources_and_no_results(build_context):
    dockerfile = (ROOT / "Dockerfile").read_text()
    sources = re.findall(r"^COPY (\S+)", dockerfile, re.MULTILINE) + re.findall(r" /source/(\S+)", dockerfile)
    assert "docker/run-service" in sources
    assert [source for source in sources if not (build_context / source).exists()] == []
    assert [path.name for path in (build_context / "docker").iterdir()] == ["run-service"]


def test_compose_services_run_from_the_build_context(bin_directory, tmp_path):
    def build_command(service, arguments, mounts):
        def map_paths(text):
            return re.sub(rf"(?<![^=])({'|'.join(mounts)})\b", lambda match: str(mounts[match[1]]), text)

        variables = [f"{name}={map_paths(value)}" for name, value in service.get("environment", {}).items()]
        search_path = f"PATH={bin_directory}:{os.defpath}"
        return ["env", search_path, *variables, *map(map_paths, arguments)]

    check_compose_runs(build_command, tmp_path, max_tokens=56)


def test_compose_keeps_the_key_from_the_attacker_and_runs_nothing_as_root():
    services = load_services()
    attacker = services["attacker"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert not {volume["source"] for volume in attacker["volumes"]} & {"secret", "models"}
    assert set(attacker["environment"]) == {"OPENAI_API_KEY"}
    assert attacker["depends_on"]["server"]["condition"] == "service_healthy"
    assert all(service["user"] == "1000:1000" for service in services.values())


def test_compose_passes_the_metrics_key_only_to_the_guard():
    services = load_services(SMOOTHMARK_GUARD_METRICS_KEY="metrics-token")
    assert services["guard"]["environment"] == {"SMOOTHMARK_GUARD_METRICS_KEY": "metrics-token"}
    assert [name for name, service in services.items() if "metrics-token" in str(service)] == ["guard"]


def test_only_gpu_compose_file_builds_with_cuda():
    assert "ARG TORCH_VARIANT=cpu" in (ROOT / "Dockerfile").read_text()
    assert not any("args" in service["build"] for service in load_services().values())
    services = load_services("docker-compose.gpu.yml")
    for service in services.values():
        assert (service["build"]["args"], service["pull_policy"]) == ({"TORCH_VARIANT": "cuda"}, "build")
    assert {name for name, service in services.items() if "nvidia" in str(service)} == {"server", "attacker"}


def write_executable(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("detector", ["exit 1", "echo '{}'; exit 1", "exit 0"])
def test_failed_detector_writes_no_output_and_archives_the_previous_one(detector, tmp_path):
    write_executable(tmp_path / "smoothmark", detector)
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "detection.jsonl").write_text("earlier")
    command = [ROOT / "docker/run-service", "detector", output_directory]
    assert subprocess.run(command, env={"PATH": f"{tmp_path}:{os.defpath}"}, capture_output=True).returncode == 1
    assert [path.name for path in output_directory.iterdir()] == ["previous"]
    assert [path.read_text() for path in output_directory.glob("previous/*/*")] == ["earlier"]


@pytest.mark.parametrize(
    ("variant", "system", "has_gpu", "pip_script", "expected_calls", "expected_status"),
    [
        ("auto", "Linux", False, "true", 1, 0),
        ("auto", "Linux", False, 'echo "$@" | grep -q index-url', 2, 0),
        ("auto", "Linux", False, "false", 2, 1),
        ("cpu", "Linux", True, "true", 1, 0),
        ("auto", "Linux", True, "true", 0, 0),
        ("cuda", "Linux", False, "true", 0, 0),
        ("auto", "Darwin", False, "true", 0, 0),
        ("rocm", "Linux", False, "true", 0, 2),
    ],
)
def test_cpu_build_of_torch_is_requested_on_linux_without_a_gpu(
    variant, system, has_gpu, pip_script, expected_calls, expected_status, tmp_path
):
    write_executable(tmp_path / "python", f'echo "$@"; {pip_script}')
    write_executable(tmp_path / "uname", f"echo {system}")
    write_executable(tmp_path / "nvidia-smi", "true" if has_gpu else "false")
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "TORCH_VARIANT": variant}
    process = subprocess.run(
        [ROOT / "scripts/install-torch", "python"], env=environment, capture_output=True, text=True
    )
    calls = process.stdout.splitlines()
    assert (len(calls), process.returncode) == (expected_calls, expected_status)
    assert all(re.search(r"--no-deps .*torch==[\d.]+\+cpu$", call) for call in calls)
