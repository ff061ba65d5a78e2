"""The transformer's step on 2, 4 and 8 hosts, with a rank on each.

`./dev bench scaling [HOSTS RATE DELAY_MS]`
"""

import sys

import torch.distributed as dist

from benchmarks.harness import duration, ratio, table
from benchmarks.hosts import run_on_hosts
from benchmarks.overlap import join, step_times, traffic
from benchmarks.workloads import trainer

PEER_BUCKETS_MB = (1, 4, 25)
NETWORKS = [
    *((n, rate, 0) for rate in ("1gbit", "100mbit") for n in (2, 4, 8)),
    (2, "1gbit", 20),
    *((n, "100mbit", 20) for n in (2, 4, 8)),
]


def measure(network: str) -> None:
    gloo = join()
    runs = {
        f"DDP, buckets of {size} MiB": trainer(
            "transformer", "tuned", gloo, size
        )
        for size in PEER_BUCKETS_MB
    }
    runs["costep"] = trainer("transformer", "fused", gloo)
    for run in runs.values():
        run.step()  # which lays out the buckets
    sent = {name: traffic(run, 1) for name, run in runs.items()}
    seconds = step_times(runs, rounds=3, steps=1)
    if dist.get_rank() == 0:
        best = min(list(runs)[:-1], key=seconds.__getitem__)
        peer, ours = seconds[best], seconds["costep"]
        cells = duration(peer), duration(ours), ratio(peer, ours)
        header = ["Network", "DDP", "costep", "Ratio", "DDP's traffic", "Ours"]
        row = [network, *cells, sent[best], sent["costep"]]
        table("More hosts", header, [row], partial=True)
    dist.destroy_process_group()


def main() -> None:
    for hosts, rate, delay in [sys.argv[1:]] if sys.argv[1:] else NETWORKS:
        name = f"{hosts} hosts, {rate}, {delay} ms each way"
        count = int(hosts)
        run_on_hosts(["scaling", name], rate, count, count, int(delay) / 1000)


if __name__ == "__main__":
    measure(sys.argv[1])
