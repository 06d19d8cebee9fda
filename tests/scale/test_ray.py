import os
import secrets
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import psutil
import pytest
from drill import KEY, Search, below, end, free_port, until

from warpwright import api
from warpwright.errors import MachineError, UsageError
from warpwright.evaluator.cluster import kind_of, places

HERE = Path(__file__).parent


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Two nodes that listen and connect on loopback only."""
    refused = tmp_path / "refused"
    paths = [HERE / "guard", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, paths)))
    monkeypatch.setenv("RAY_TEST_REFUSED", str(refused))
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # or Ray looks for a route to the outside
    with tempfile.TemporaryDirectory() as scratch:  # the paths of Ray's sockets must be short
        monkeypatch.setenv("RAY_TMPDIR", scratch)
        command = [sys.executable, HERE / "ray_cluster.py", scratch]
        process = psutil.Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=scratch)
        try:
            address, *raylets = process.stdout.readline().split()
            head, other = (psutil.Process(int(pid)) for pid in raylets)
            yield SimpleNamespace(address=address, process=process, head=head, other=other)
        finally:
            end(process)
    assert not refused.exists(), refused.read_text()


def addresses(*processes):
    found = set()
    for process in [child for parent in processes for child in parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            found |= {side.ip for link in process.net_connections() for side in (link.laddr, link.raddr) if side}
    return {address.removeprefix("::ffff:") for address in found}


def test_a_search_survives_losing_a_node(cluster, tmp_path):
    with Search(tmp_path, 6, "--ray", cluster.address, "--target", "cpu") as search:
        search.until(lambda: "Evaluating on 2 devices." in search.notes)
        for process in [*below(cluster.other, ""), *below(search.process, "ray_bridge")]:
            with suppress(psutil.NoSuchProcess):
                assert KEY not in str(process.environ())
        assert addresses(cluster.process, search.process) <= {"127.0.0.1", "::1"}
        search.answering.set()
        search.until(lambda: below(cluster.other, "sleep"))
        end(cluster.other)
        outcome = search.finish()
    assert "Lost node" in search.notes
    assert outcome["devices"] == 2
    until(lambda: not below(cluster.head, "warpwright.evaluator"))


def node(id, **resources):
    return {"id": id, "host": "h", "resources": {name.replace("__", ":"): n for name, n in resources.items()}}


MIXED = [
    node("head", CPU=4),
    node("a", CPU=64, GPU=2, accelerator_type__A100=1),
    node("b", CPU=32, GPU=2, accelerator_type__H100=1),
    node("c", CPU=32, GPU=1, accelerator_type__H100=1),
]


@pytest.mark.parametrize(
    ("target", "nodes"), [(None, "bbc"), ("gpu", "bbc"), ("A100", "aa"), ("cpu", "a"), ("b200", "a")]
)
def test_each_gpu_of_one_model_gets_a_seat(target, nodes):
    assert "".join(places(MIXED, kind_of(MIXED, target)).values()) == nodes


def test_a_cluster_without_the_target_is_refused():
    with pytest.raises(UsageError, match="no node with a GPU"):
        kind_of(MIXED[:1], "gpu")


def test_a_wrong_address_is_refused_before_ray_starts(tmp_path):
    def start(**where):
        api.ask("ue8m0-pack", tmp_path / "prompts", 1, None, api.Where(**where), db=tmp_path / "s.db")

    for address in ("local", "", "head", "head:99999", "-x:1"):
        with pytest.raises(UsageError, match="--ray takes"):
            start(ray=address)
    with pytest.raises(UsageError, match="own nodes"):
        start(ray="auto", target="ssh://box")
    with pytest.raises(MachineError, match="no Ray cluster answers"):
        start(ray=f"127.0.0.1:{free_port()}")
