"""Jobs under each launcher, on one host and on two."""

import contextlib
import os
import re
import shutil
import subprocess

import pytest
import torch.distributed as dist

from tests.support import free_port, run

CPP = ["test_comm", "--gtest_filter=Job.*"]


def python_job(name):
    return ["python", "-m", "tests.comm.job", name]


def trained(output):
    return sorted(re.findall(r"trained as (\d) of (\d) on (\w+)", output))


def everyone(size, backend):
    return [(str(rank), str(size), backend) for rank in range(size)]


@contextlib.contextmanager
def started(commands):
    """Starts each (command, environment) pair, and stops what is left."""
    with contextlib.ExitStack() as stack:
        processes = []
        for command, environment in commands:
            variables = {
                name: str(value) for name, value in environment.items()
            }
            process = subprocess.Popen(
                command,
                env={**os.environ, **variables},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        yield processes


def output_of(commands):
    with started(commands) as processes:
        output = "".join(p.communicate(timeout=120)[0] for p in processes)
        assert [p.returncode for p in processes] == [0] * len(commands), output
    return output


@pytest.mark.parametrize(
    ("variables", "backend"),
    [({}, "local"), ({"COSTEP_BACKEND": "gloo"}, "c10d")],
)
def test_costep_run(variables, backend):
    output = output_of([(["costep-run", "-n", "3", *CPP], variables)])
    assert trained(output) == everyone(3, backend)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_open_mpi():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3"]
    assert trained(output_of([([*mpirun, *CPP], {})])) == everyone(3, "local")


@pytest.mark.skipif(not shutil.which("from_mpi"), reason="needs Open MPI")
def test_a_group_from_an_mpi_communicator():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "4"]
    output = output_of([([*mpirun, "from_mpi"], {})])
    for rank in range(2):
        for slope in (2, 3):
            assert f"rank {rank} of 2: slope {slope}\n" in output


def test_the_variables_of_a_slurm_step():
    step = {
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": free_port(),
    }
    ranks = [(CPP, {**step, "SLURM_PROCID": rank}) for rank in (1, 0)]
    assert trained(output_of(ranks)) == everyone(2, "local")


@pytest.mark.parametrize("on_this_host", ["MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"])
def test_the_variables_of_a_pmi_launcher(on_this_host):
    # Inside Slurm, the launcher's own helper is the one task of a step.
    job = {"SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0}
    job |= {"PMI_SIZE": 2, on_this_host: 2, "MASTER_PORT": free_port()}
    ranks = [(CPP, {**job, "PMI_RANK": rank}) for rank in (1, 0)]
    assert trained(output_of(ranks)) == everyone(2, "local")


def test_white_space_around_a_setting_does_not_count():
    job = {
        "WORLD_SIZE": "2\r",
        "MASTER_ADDR": " 127.0.0.1",
        "MASTER_PORT": f"{free_port()} ",
        "COSTEP_BACKEND": "gloo\n",
    }
    ranks = [(CPP, {**job, "RANK": rank}) for rank in ("+0", " 1")]
    assert trained(output_of(ranks)) == everyone(2, "c10d")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": 0}, "WORLD_SIZE must be a whole number"),
        (
            {"RANK": 2, "WORLD_SIZE": 2},
            "RANK must be a whole number from 0 to 1",
        ),
        ({"RANK": 0, "WORLD_SIZE": 2}, "MASTER_ADDR is not set"),
        ({"PMI_RANK": 1}, "PMI_RANK but not PMI_SIZE"),
        ({"COSTEP_BACKEND": "nccl"}, "COSTEP_BACKEND must be 'gloo' or 'auto'"),
    ],
)
def test_a_bad_environment_is_named(variables, message):
    assert message in run(*CPP, **variables).stdout


@pytest.mark.parametrize(
    "program", [CPP, python_job("train")], ids=["cpp", "python"]
)
def test_two_hosts_train_under_torchrun(hosts, program):
    torchrun = ["torchrun", "--nnodes=2", "--nproc-per-node=2", "--no-python"]
    torchrun += [f"--master-addr={hosts[0].address}"]
    agents = [
        (host.command(*torchrun, f"--node-rank={node}", *program), {})
        for node, host in enumerate(hosts)
    ]
    assert trained(output_of(agents)) == everyone(4, "tiered")


def test_torchrun_restarts_a_job_whose_rank_died_before_it_joined():
    torchrun = ["torchrun", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += [f"--master-port={free_port()}", "--no-python"]
    output = output_of(
        [([*torchrun, *python_job("train_after_a_restart")], {})]
    )
    assert trained(output) == everyone(2, "local")


def test_the_restart_counts_of_two_agents_may_differ():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    job = {"WORLD_SIZE": 2, "TORCHELASTIC_USE_AGENT_STORE": True}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}
    for counts in ((0, 0), (1, 0)):
        ranks = [
            (CPP, {**job, "RANK": rank, "TORCHELASTIC_RESTART_COUNT": count})
            for rank, count in enumerate(counts)
        ]
        assert trained(output_of(ranks)) == everyone(2, "local")


def test_a_rank_may_exit_as_soon_as_it_has_its_result(hosts):
    hosts[0].limit("link0", "50mbit")
    job = {
        "WORLD_SIZE": 2,
        "MASTER_ADDR": hosts[0].address,
        "MASTER_PORT": 29500,
    }
    output = output_of(
        [
            (host.command(*python_job("leave_at_once")), {**job, "RANK": rank})
            for rank, host in enumerate(hosts)
        ]
    )
    assert output.count("summed 2.0") == 2


def test_a_cut_link_ends_in_an_error_on_every_rank(hosts):
    job = {
        "WORLD_SIZE": 3,
        "MASTER_ADDR": hosts[0].address,
        "MASTER_PORT": 29500,
    }
    ranks = [
        (
            hosts[rank % 2].command(*python_job("until_failure")),
            {**job, "RANK": rank},
        )
        for rank in range(3)
    ]
    with started(ranks) as processes:
        for process in processes:
            assert "ready\n" in iter(process.stdout.readline, "")
        hosts[1].cut_link()
        for process in processes:
            assert re.search(
                r"raised all_reduce .* waited 2 s", process.stdout.read()
            )
            assert process.wait() == 0


def test_ctrl_c_ends_a_wait():
    command = ["costep-run", "-n", "2", *python_job("interrupted")]
    assert "[0] interrupted" in output_of([(command, {})])
