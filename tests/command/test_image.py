"""The real Dockerfile, built and run with buildah, which needs no Docker engine."""

import os
import shutil
import ssl
from pathlib import Path

import pytest
from platformdirs import user_cache_path

from deployment import check_compose_runs, run_checked
from support import ROOT, require_program

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="debootstrap and chroot need root")]

# The host's download settings apply in the containers too, so that the test works behind a mirror.
FORWARDED_PREFIXES = ("PIP_", "HF_HUB_", "HF_ENDPOINT", "SSL_CERT_", "OMP_", "MKL_")


def create_root_filesystem():
    """Debian 12 with its Python 3.11. It replaces the base image, so that no container registry is needed."""
    directory = user_cache_path("smoothmark", ensure_exists=True) / "bookworm-python"
    if not directory.exists():
        temporary_directory = directory.with_suffix(".tmp")
        shutil.rmtree(temporary_directory, ignore_errors=True)
        packages = "--include=python3,python3-pip,python-is-python3,ca-certificates"
        run_checked(require_program("debootstrap"), "--variant=minbase", packages, "bookworm", temporary_directory)
        temporary_directory.rename(directory)
    return directory


@pytest.fixture
def buildah(tmp_path):
    """The buildah command with a private storage directory."""
    storage = tmp_path / "storage"
    yield [require_program("buildah"), "--storage-driver=vfs", f"--root={storage}/root", f"--runroot={storage}/run"]
    shutil.rmtree(storage, ignore_errors=True)


@pytest.fixture
def container(buildah):
    base = run_checked(*buildah, "from", "scratch").stdout.strip()
    run_checked(*buildah, "add", base, create_root_filesystem(), "/")
    if certificates := ssl.get_default_verify_paths().cafile:
        run_checked(*buildah, "copy", base, Path(certificates).resolve(), certificates)
    variables = {name: value for name, value in os.environ.items() if name.startswith(FORWARDED_PREFIXES)}
    variables |= {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "PIP_BREAK_SYSTEM_PACKAGES": "1"}
    run_checked(*buildah, "config", *(f"--env={name}={value}" for name, value in variables.items()), base)
    run_checked(*buildah, "commit", "--rm", base, "localhost/base")
    wheel_directories = [path for path in os.environ.get("PIP_FIND_LINKS", "").split() if Path(path).is_dir()]
    volumes = [f"--volume={path}:{path}:ro" for path in wheel_directories]
    flags = ["--isolation=chroot", "--pull-never", "--from=localhost/base", "--tag=localhost/smoothmark"]
    run_checked(*buildah, "build", *flags, *volumes, ROOT)
    return run_checked(*buildah, "from", "--pull-never", "localhost/smoothmark").stdout.strip()


def test_image_has_no_cuda_packages_and_removes_the_watermark_as_non_root(buildah, container, tmp_path):
    run_command = [*buildah, "run", "--isolation=chroot"]
    assert run_checked(*run_command, container, "id", "-u").stdout.strip() == "1000"
    packages = run_checked(*run_command, container, "pip", "list", "--format=freeze").stdout.split()
    assert any(package.startswith("torch==") and package.endswith("+cpu") for package in packages)
    assert [package for package in packages if package.startswith(("nvidia", "cuda", "triton"))] == []

    def build_command(service, arguments, mounts):
        modes = {volume["target"]: "ro" if volume.get("read_only") else "rw" for volume in service["volumes"]}
        volumes = [f"--volume={source}:{target}:{modes[target]}" for target, source in mounts.items()]
        variables = [f"--env={name}={value}" for name, value in service.get("environment", {}).items()]
        flags = [f"--user={service['user']}", "--cap-drop=ALL", *volumes, *variables]
        return [*run_command, *flags, container, "--", *arguments]

    control, attacked = check_compose_runs(build_command, tmp_path, max_tokens=120)
    assert sum(verdict["finding"] == "watermarked" for verdict in control) >= 3
    assert not any(verdict["finding"] == "watermarked" for verdict in attacked)
    assert (tmp_path / "out/detection.jsonl").stat().st_uid == 1000
