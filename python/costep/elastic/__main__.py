"""Serves the store of one elastic job, outside its ranks, until it is ended."""

import argparse
import signal

import torch.distributed as dist


def main() -> None:
    parser = argparse.ArgumentParser("python -m costep.elastic", None, __doc__)
    parser.add_argument("port", type=int, help="it listens on all interfaces")
    port = parser.parse_args().port
    store = dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False)
    print(f"serving on port {store.port}", flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
