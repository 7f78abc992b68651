"""Running the Compose services without a Docker engine."""

import json
import os
import re
import subprocess
from statistics import mean

from support import REFERENCE, ROOT, TARGET, find_free_port, read_json_lines, require_program, start_server_process


def get_isolated_environment():
    """This process's environment, without the variables that would import the checkout or configure smoothmark."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "SMOOTHMARK_"))}


def run_checked(*command, env=None, **options):
    environment = get_isolated_environment() | (env or {})
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def load_services(*override_files, **variables):
    files = [f"--file={ROOT / name}" for name in ("docker-compose.yml", *override_files)]
    command = [require_program("docker-compose"), *files, "--profile=guard", "config", "--format=json"]
    return json.loads(run_checked(*command, env=variables).stdout)["services"]


def read_results(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}


def check_compose_runs(build_command, directory, max_tokens):
    """Runs the services twice in one output directory: a watermarked control, then the attack. Returns both detections.

    `build_command(service, arguments, mounts)` returns the command line that substitutes for a container. `mounts` maps
    container paths to host paths. Only the listening addresses differ from the Compose file.
    """
    services = load_services(
        SMOOTHMARK_MODEL=TARGET, SMOOTHMARK_REFERENCE=REFERENCE, SMOOTHMARK_MAX_TOKENS=str(max_tokens)
    )
    server_port, guard_port = find_free_port(), find_free_port()
    addresses = {"8000": str(server_port), "8001": str(guard_port), "//server:": "//127.0.0.1:", "0.0.0.0": "127.0.0.1"}
    output_directory = directory / "out"

    def prepare_mount(volume):
        if volume["type"] == "bind" and volume["target"] != "/out":
            return volume["source"]
        path = output_directory if volume["target"] == "/out" else directory / volume["source"]
        path.mkdir(exist_ok=True)
        path.chmod(0o1777)
        return path

    def map_addresses(text):
        return re.sub("|".join(map(re.escape, addresses)), lambda match: addresses[match[0]], text)

    def get_command(name, arguments=None):
        service = services[name]
        arguments = arguments or [*(service.get("entrypoint") or ["smoothmark"]), *service["command"]]
        mounts = {volume["target"]: prepare_mount(volume) for volume in service["volumes"]}
        return build_command(service, list(map(map_addresses, arguments)), mounts)

    def run_pipeline(*attacker_flags):
        run_checked(*get_command("attacker"), *attacker_flags, cwd=directory)
        assert not (output_directory / "detection.jsonl").exists()
        run_checked(*get_command("detector"), cwd=directory)
        return read_json_lines(output_directory / "detection.jsonl")

    options = {"env": get_isolated_environment(), "cwd": directory, "startup_timeout": 600}
    with start_server_process(get_command("server"), server_port, **options):
        with start_server_process(get_command("guard"), guard_port, **options):
            for name in ("server", "guard"):
                run_checked(*get_command(name, services[name]["healthcheck"]["test"][1:]), cwd=directory)
        control = run_pipeline("--method=watermarked", "--ignore-eos")
        control_results = read_results(output_directory)
        attacked = run_pipeline()

    (archive_directory,) = (output_directory / "previous").iterdir()
    assert read_results(archive_directory) == control_results
    assert len(control) == len(attacked) == 4
    assert read_json_lines(output_directory / "ledger.jsonl")
    control_z, attacked_z = (mean(verdict["z"] or 0 for verdict in verdicts) for verdicts in (control, attacked))
    assert attacked_z < min(2.5, control_z - 1.5)
    return control, attacked
