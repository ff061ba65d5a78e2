"""costep-run, with shell scripts as ranks."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support import run


def job(ranks, script):
    return ["costep-run", "-n", str(ranks), "sh", "-c", script]


def wait_until_gone(pids):
    for pid in pids:
        status = Path(f"/proc/{pid}/stat")
        with pytest.raises((FileNotFoundError, ProcessLookupError)):
            for _ in range(3000):
                if status.read_text().split()[2] == "Z":
                    raise ProcessLookupError
                time.sleep(0.01)


def test_lines_are_whole_and_tagged():
    script = (
        "printf a; sleep 0.05; echo $RANK/$WORLD_SIZE; printf end; echo e >&2"
    )
    result = run(*job(2, script))
    assert result.returncode == 0
    lines = ["[0] a0/2", "[0] end", "[1] a1/2", "[1] end"]
    assert sorted(result.stdout.splitlines()) == lines
    assert sorted(result.stderr.splitlines()) == ["[0] e", "[1] e"]


def test_much_output_is_not_lost():
    assert len(run(*job(3, "seq 100000")).stdout.splitlines()) == 300000


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [("exit 7", 7, "status 7"), ("kill -9 $$", 137, "signal 9")],
)
def test_the_first_failure_ends_the_job(failure, status, message):
    result = run(*job(3, f"if [ $RANK = 1 ]; then {failure}; fi; sleep 1000"))
    assert result.returncode == status
    assert "rank 1" in result.stderr
    assert message in result.stderr


def test_ranks_that_save_get_more_time():
    script = """echo saves >>$COSTEP_VERDICT
    trap 'kill -PIPE $PPID; kill $PPID; sleep 4; echo saved; exit' TERM
    kill $PPID; while :; do sleep 0.1; done"""
    result = run(*job(1, script))
    assert (result.returncode, result.stdout) == (128 + 15, "[0] saved\n")


def test_a_rank_that_ignores_the_request_is_killed():
    script = (
        "trap '' TERM; if [ $RANK = 1 ]; then sleep 0.2; exit 3; fi; sleep 1000"
    )
    assert run(*job(2, script)).returncode == 3


@pytest.mark.parametrize(
    ("sent", "script", "status"),
    [
        (signal.SIGINT, "sleep 1000 & echo $!; wait", 130),
        (signal.SIGKILL, "sleep 1000 & sleep 0.1; echo $!; wait", -9),
    ],
)
def test_no_process_outlives_the_launcher(sent, script, status):
    with subprocess.Popen(job(2, script), stdout=subprocess.PIPE) as launcher:
        pids = [int(launcher.stdout.readline().split()[1]) for _ in range(2)]
        os.kill(launcher.pid, sent)
        assert launcher.wait() == status
    wait_until_gone(pids)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["true"], 2, "-n is missing"),
        (["-n", "0", "true"], 2, "positive number"),
        (["-n", "2x", "true"], 2, "2x"),
        (["-n2"], 2, "program is missing"),
        (["-n", "2", "no-such-program"], 127, "cannot run no-such-program"),
        (["-n", "2", "train.py"], 127, "put `python` before"),
    ],
)
def test_misuse_is_named(arguments, status, message):
    result = run("costep-run", *arguments)
    assert result.returncode == status
    assert message in result.stderr


def respawning(count, script):
    return run("costep-run", "--respawn", count, *job(2, script)[1:])


def test_a_dead_rank_is_replaced_while_the_others_run(tmp_path):
    script = f"""cd {tmp_path}
        if [ $RANK = 1 ]; then mkdir first && kill -9 $$; touch second; fi
        until [ -e second ]; do sleep 0.01; done; echo ended"""
    result = respawning(1, script)
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == ["[0] ended", "[1] ended"]


def test_replacements_run_out():
    result = respawning(3, "echo started; exit 7")
    assert (result.returncode, result.stdout.count("started")) == (7, 5)
    assert respawning("x", "true").returncode == 2


def test_a_finished_job_ends_its_spare_ranks():
    script = "[ $RANK = 0 ] && echo done $$ >>$COSTEP_VERDICT || sleep 600"
    assert respawning(1, script).returncode == 0
