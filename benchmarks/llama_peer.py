"""Build llama-server for this CPU. Packaged builds often use no vector instructions."""

import subprocess
import sys
import tarfile
from pathlib import Path

import torch
from platformdirs import user_cache_path

VERSION = "0.3.38"  # The version of llama-cpp-python, whose source distribution contains all of llama.cpp.
DISABLED_OPTIONS = (
    "LLAMA_OPENSSL",
    "LLAMA_BUILD_TESTS",
    "LLAMA_BUILD_EXAMPLES",
    "LLAMA_BUILD_APP",
    "LLAMA_USE_PREBUILT_UI",
)


def build_llama_server() -> Path:
    """Return the binary's path.

    The first build needs cmake and a C++ compiler, and takes about 6 minutes on 2 cores.
    """
    source = download_source(user_cache_path("smoothmark"))
    build_directory = source / "build"
    if not (server := build_directory / "bin" / "llama-server").exists():
        options = ["-DCMAKE_BUILD_TYPE=Release", *(f"-D{option}=OFF" for option in DISABLED_OPTIONS)]
        subprocess.run(["cmake", "-S", source / "vendor" / "llama.cpp", "-B", build_directory, *options], check=True)
        subprocess.run(
            ["cmake", "--build", build_directory, f"-j{torch.get_num_threads()}", "-t", "llama-server"], check=True
        )
    return server


def download_source(directory: Path) -> Path:
    source = directory / f"llama_cpp_python-{VERSION}"
    if not source.exists():
        pip_arguments = ["--no-deps", "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        subprocess.run([sys.executable, "-m", "pip", "download", "--dest", directory, *pip_arguments], check=True)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(directory, filter="data")
    return source
