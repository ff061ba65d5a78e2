"""Drives the C++ worker of rpc_table.cpp, which says how to run both."""

import torch

from costep import rpc


def main() -> None:
    rpc.init_rpc("client")
    table = rpc.remote("server", "make_table", args=([10, 2],))
    row = torch.tensor([[1.0, 2.0]])
    rpc.rpc_sync("server", "add", args=(table, torch.tensor([7]), row))
    rows = rpc.rpc_sync("server", "lookup", args=(table, torch.tensor([3, 7])))
    print(rows.tolist())
    print(rpc.rpc_sync("server", "describe", args=(table,)))
    try:
        rpc.rpc_sync("server", "lookup", args=(table, torch.tensor([10])))
    except IndexError as error:
        print(error)
    rpc.shutdown()


if __name__ == "__main__":
    main()
