"""The tiered back end beside Gloo: two hosts of two ranks, on a slow link."""

from functools import partial

import torch
import torch.distributed as dist

from benchmarks.harness import alternate, duration, ratio, table
from benchmarks.hosts import link_bytes, run_on_hosts

RATE = "200mbit"
ELEMENTS = 1 << 20


def measure() -> None:
    dist.init_process_group("costep")
    groups = [dist.new_group(backend="gloo"), None]
    whole, part = torch.zeros(ELEMENTS), torch.zeros(ELEMENTS // 4)
    calls = {
        "all-reduce": partial(dist.all_reduce, whole),
        "broadcast": partial(dist.broadcast, whole, 0),
        "all-gather": partial(dist.all_gather_single, whole, part),
        "reduce-scatter": partial(dist.reduce_scatter_single, part, whole),
    }

    def until_all_done(name: str, group: dist.ProcessGroup | None) -> None:
        calls[name](group=group)
        dist.barrier()

    rows = []
    for name in calls:
        contenders = [partial(until_all_done, name, group) for group in groups]
        gloo, ours = alternate(
            dict(zip("ab", contenders, strict=True)), 3
        ).values()
        crossed = []
        for contender in contenders:
            before = link_bytes()
            dist.barrier()
            contender()
            crossed.append(f"{(link_bytes() - before) / 2**20:.1f} MiB")
        rows.append(
            [name, duration(gloo), duration(ours), ratio(gloo, ours), *crossed]
        )
    if dist.get_rank() == 0:
        header = [
            "4 MiB",
            "Gloo",
            "Tiered",
            "Speed-up",
            "Gloo's traffic",
            "Tiered's",
        ]
        table(f"Two hosts of two ranks, {RATE}/s each way", header, rows)
    dist.destroy_process_group()


def main() -> None:
    run_on_hosts(["tiered"], RATE, size=4)


if __name__ == "__main__":
    measure()
