"""A job under PyTorch's spawn, whose worker 1 raises and is slow to exit."""

import atexit
import time

import torch.multiprocessing


def work(rank):
    atexit.register(time.sleep, 1.5 * rank)  # It runs after costep's handler.
    from costep import rpc

    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
    if rank == 1:
        raise ValueError("the first cause")
    rpc.shutdown()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
