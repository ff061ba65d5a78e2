"""Remote calls and references, with the interface of torch.distributed.rpc."""

from costep._rpc import is_available
from costep.rpc import functions
from costep.rpc._calls import remote, rpc_async, rpc_sync
from costep.rpc._options import (
    BackendType,
    RpcBackendOptions,
    TensorPipeRpcBackendOptions,
)
from costep.rpc._remote_module import RemoteModule
from costep.rpc._rref import RRef
from costep.rpc._start import init_rpc, shutdown
from costep.rpc._worker import (
    Statistics,
    WorkerInfo,
    get_rpc_timeout,
    get_worker_info,
    statistics,
)

__all__ = [
    "BackendType",
    "RRef",
    "RemoteModule",
    "RpcBackendOptions",
    "Statistics",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "is_available",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
    "statistics",
]
