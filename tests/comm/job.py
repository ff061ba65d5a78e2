"""What test_jobs.py starts as the ranks of a job: `python job.py NAME`."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

# A later PyTorch finds the back end by its entry point.
if torch.__version__ < "2.14":
    import costep  # noqa: F401


def say(text):
    os.write(1, f"{text}\n".encode())


def train():
    dist.init_process_group("costep")
    from costep._groups import native
    from tests.comm.test_backend import stock_ddp

    stock_ddp(dist.get_rank())
    size = dist.get_world_size()
    say(f"trained as {dist.get_rank()} of {size} on {native(None).backend()}")
    dist.destroy_process_group()


def train_after_a_restart():
    """In the first attempt, rank 1 dies while rank 0 waits for it to join."""
    is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if is_first and os.environ["RANK"] == "1":
        store = dist.TCPStore(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        )
        while not any("costep" in key for key in store.list_keys()):
            time.sleep(0.01)
        os._exit(1)
    train()


def until_failure():
    dist.init_process_group("costep", timeout=timedelta(seconds=30))
    dist.group.WORLD.set_timeout(timedelta(seconds=2))
    say("ready")
    try:
        while True:
            dist.all_reduce(torch.ones(1000))
    except dist.DistBackendError as error:
        say(f"raised {error}")


def leave_at_once():
    """Rank 0 has its result while much of what it sent is still on its way."""
    dist.init_process_group("costep")
    for _ in range(4):
        ones = torch.ones(300_000)
        time.sleep(0.2 * (dist.get_rank() == 0))
        dist.all_reduce(ones)
    say(f"summed {ones.mean()}")
    os._exit(0)


def interrupted():
    dist.init_process_group("costep")
    if dist.get_rank() == 1:
        time.sleep(1)
    else:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            dist.barrier()
        except KeyboardInterrupt:
            say("interrupted")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
