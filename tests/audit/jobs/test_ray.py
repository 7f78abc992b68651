"""Jobs on a real single-node Ray cluster."""

import os
import signal
import threading

import psutil
import pytest

from smoothmark_audit.api import audit
from smoothmark_audit.jobs import executor
from smoothmark_shared.errors import InputError
from support import KEY, ROOT, build_tiny_study, wait_until


@pytest.fixture
def ray_cluster(tmp_path, monkeypatch):
    # Keep the cluster on loopback. Without a bootstrap file, Ray's head asks cloud metadata addresses where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name, value in {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}.items():
        monkeypatch.setenv(name, value)
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "num_gpus": 1, "include_dashboard": False, "object_store_memory": 80 << 20}
    cluster = Cluster(True, head_node_args=node | {"node_ip_address": "127.0.0.1"})
    yield cluster
    cluster.shutdown()


def test_ray_results_equal_local_results_when_a_worker_is_killed(tiny, tmp_path, ray_cluster):
    study, killed = build_tiny_study(tiny, sources=["watermarked", "unwatermarked"], key=KEY), []

    def kill_busy_worker():
        for child in psutil.Process().children(recursive=True):
            if child.status() != psutil.STATUS_ZOMBIE and "execute_job" in " ".join(child.cmdline()):
                os.kill(child.pid, signal.SIGKILL)
                killed.append(child.pid)
        return killed

    threading.Thread(target=wait_until, args=(kill_busy_worker,), daemon=True).start()
    remote = audit(study, out=tmp_path / "ray", ray_address=ray_cluster.address, gpus_per_cell=1)
    assert killed
    for remote_source, local_source in zip(remote.sources, audit(study, out=tmp_path / "local").sources, strict=True):
        assert (remote_source.samples, remote_source.queries) == (local_source.samples, local_source.queries)
        assert remote_source.excess_z == pytest.approx(local_source.excess_z, abs=1e-4)


@pytest.mark.slow
def test_ray_workers_receive_a_file_and_a_notebook_class(tiny, tmp_path, ray_cluster):
    namespace = {"__name__": "__main__"}
    exec((ROOT / "examples/my_scheme.py").read_text(), namespace)
    watermarks = [namespace["MyScheme"], f"{ROOT}/examples/multi_bit.py:MultiBit"]
    study = build_tiny_study(tiny, key=KEY, delta=5, watermarks=watermarks, max_tokens=128)
    remote = audit(study, out=tmp_path / "ray", ray_address=ray_cluster.address)
    local = audit(study, out=tmp_path / "local")
    assert [max(score.p_value for score in source.scores) < 0.01 for source in remote.sources] == [True, True]
    for remote_source, local_source in zip(remote.sources, local.sources, strict=True):
        assert [score.p_value for score in remote_source.scores] == [score.p_value for score in local_source.scores]


@pytest.mark.slow
def test_connection_waits_for_a_node_with_enough_gpus(ray_cluster, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(executor, "SCALE_UP_SECONDS", 1)
        with pytest.raises(InputError, match=r"no node .* 2 GPUs"), executor.connect_ray(ray_cluster.address, 2):
            pass
    node = {"num_cpus": 1, "num_gpus": 2, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    monkeypatch.setattr(executor, "SCALE_UP_SECONDS", 60)
    monkeypatch.setattr(executor.console, "print", lambda message: ray_cluster.add_node(wait=False, **node))
    with executor.connect_ray(ray_cluster.address, 2):
        assert len(ray_cluster.worker_nodes) == 1
