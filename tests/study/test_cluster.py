"""The documented Dask cluster, with real processes, and which GPU a worker or a rank takes."""

import contextlib
import importlib
import os
import re
import shlex
import socket
import subprocess
import sys
import types
from unittest import mock

import psutil
import pytest
import torch
from worker_tasks import die, gpu_among

from stuckat.core.workers import ranks
from stuckat.core.workers.cluster import NO_WORKER, open_workers
from studies import HERE, changing_spec, listening_hosts, rows_of
from support import ROOT, run


def documented(program, port):
    """Return the manual's `dask` command for a `program`, with a free `port` and one worker."""
    page = (ROOT / "docs" / "how-to" / "run-a-study.md").read_text().replace("\\\n", "")
    [line] = re.findall(rf"^dask {program} (.*) &$", page, re.MULTILINE)
    line = line.replace(":8786", f":{port}").replace(":8787", ":0")
    words = shlex.split(re.sub(r"--nworkers \d+", "--nworkers 1", line))
    # Check the addresses first, so that a mistake in the manual never opens a port to the network.
    command = importlib.import_module(f"distributed.cli.dask_{program}").main
    options = command.make_context(program, list(words)).params
    assert options["host"] == "127.0.0.1"
    assert options["dashboard_address"].startswith("127.0.0.1:")
    own_port = ["--port", str(port)] if program == "scheduler" else []
    return [sys.executable, "-m", "dask", program, *words, *own_port]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def stop(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            member.kill()
    process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Start a scheduler and two workers. The second uses no vector instructions in torch."""
    from distributed import Client

    port, folder = free_port(), tmp_path_factory.mktemp("cluster")
    paths = [*map(str, (HERE, HERE.parent)), *filter(None, [os.environ.get("PYTHONPATH")])]
    shared = {"PYTHONPATH": os.pathsep.join(paths), "DASK_TEMPORARY_DIRECTORY": str(folder)}
    shared["CUDA_VISIBLE_DEVICES"] = f"-{port}"  # It hides all GPUs, and is unique to this test.
    starts = [("scheduler", {}), ("worker", {}), ("worker", {"ATEN_CPU_CAPABILITY": "default"})]
    commands = [(documented(program, port), variables) for program, variables in starts]
    with contextlib.ExitStack() as exits:
        processes = []
        for command, variables in commands:
            environment = os.environ | shared | variables
            processes.append(psutil.Popen(command, env=environment, stderr=subprocess.DEVNULL))
            exits.callback(stop, processes[-1])
        with Client(address := f"tcp://127.0.0.1:{port}", timeout=240) as client:
            client.wait_for_workers(2, timeout=240)
        yield types.SimpleNamespace(address=address, processes=processes)


@pytest.mark.slow
def test_the_documented_cluster_listens_only_on_this_machine(cluster):
    assert [listening_hosts(process) for process in cluster.processes] == [{"127.0.0.1"}] * 3


def gpus_of_each_worker(workers, count):
    """Ask each worker which device it would take if there were `count` GPUs."""
    found = {}
    while (reply := next(workers.run(gpu_among, [count], [set(found)]))[1]) is not NO_WORKER:
        found[reply[0]] = reply[1]
    return sorted(found.values())


@pytest.mark.slow
def test_dask_workers_take_the_gpus_in_turn(cluster):
    with open_workers(1, cluster.address) as workers:
        assert gpus_of_each_worker(workers, 4) == ["cuda:0", "cuda:1"]
        assert gpus_of_each_worker(workers, 1) == ["cuda:0", "cuda:0"]


@pytest.mark.slow
def test_local_workers_take_the_gpus_in_turn_whatever_rank_they_inherit(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert gpu_among(4)[1] == "cuda:3"
    with open_workers(2) as workers:
        assert gpus_of_each_worker(workers, 4) == ["cuda:0", "cuda:1"]


@pytest.mark.slow
@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs two kinds"
)
def test_real_workers_that_round_differently_get_their_own_twins(cluster, tmp_path):
    """Twins are the fault-free runs that a run is compared with. This fault changes no bit."""
    command = changing_spec(tmp_path)
    spec = tmp_path / "spec.toml"
    spec.write_text(spec.read_text().replace("[0, 1, 2, 3]", str(list(range(16)))))
    assert run(*command, "--scheduler", cluster.address).exit_code == 0
    rows = rows_of(tmp_path / "out")
    assert all(row["identical"] and row["change"] == 0 for row in rows)
    assert len({row["twins"] for row in rows}) == 2


@pytest.mark.slow
def test_a_task_is_handed_back_when_the_only_worker_that_may_run_it_dies(cluster):
    with open_workers(1, cluster.address) as workers:
        [(_, (spared, _))] = workers.run(gpu_among, [1])
        assert list(workers.run(die, [None], [{spared}])) == [(0, NO_WORKER)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs", "backend"),
    [("A", "B", "nccl"), ("A", "A", "gloo"), ("A", "none", "gloo"), (None, "none", "gloo")],
)
def test_ranks_use_nccl_only_if_each_has_a_gpu_to_itself(monkeypatch, ours, theirs, backend):
    """`ours` and `theirs` are the IDs of the GPUs of ranks 0 and 1. None and "none" mean a CPU."""
    (store := torch.distributed.HashStore()).set("gpu of 1", theirs)
    monkeypatch.setattr(ranks, "_meeting_store", lambda *_: store)
    monkeypatch.setattr(ranks, "rank_and_world", lambda: (0, 2))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(uuid=ours))
    monkeypatch.setattr(torch.distributed, "init_process_group", start := mock.Mock())
    ranks.start_process_group(torch.device("cuda:0" if ours else "cpu"))
    assert start.call_args.args == (backend,)


@pytest.mark.slow
def test_ranks_that_meet_on_this_machine_listen_only_there(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(port := free_port()))
    monkeypatch.setattr(torch.distributed, "rendezvous", None)  # it would listen everywhere
    store = ranks._meeting_store(0, 1)
    assert store.underlying_store.port == port
    assert listening_hosts(psutil.Process()) == {"127.0.0.1"}
