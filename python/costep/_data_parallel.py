"""DistributedDataParallel: PyTorch's interface over costep's reducer.

The work is done by a `Replica`, and to make one *connects* the wrapper to the
other ranks. A pickled or copied wrapper has none, since one rank may make and
evaluate a copy alone. It connects when it first needs the others, as in its
first backward pass.
"""

import copy
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from costep import _groups, _parallel
from costep._errors import UsageError
from costep._replica import CommHook, Replica
from costep._torch_private import tree_leaves, tree_map_only
from costep.optim import Optimizer, ZeroRedundancyOptimizer, _fusing
from costep.optim._optimizer import unwrapped
from costep.optim._zero import rule_optimizer

_Device = int | str | torch.device


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Averages a module's gradients over the ranks while backward runs.

    It follows `torch.nn.parallel.DistributedDataParallel`, on a process group
    of any back end, and adds `fuse_optimizer`. Unused parameters and reentrant
    checkpointing need no option, and the arguments that only tune PyTorch's
    reducer change nothing. It derives from PyTorch's class so that `isinstance`
    finds it, and runs none of that class's logic.

    It raises if the ranks' weights come to differ. `check_replicas=False` is
    for scripts that part them on purpose.

    `static_graph` matters only under NCCL, if backward makes collective calls
    of its own. It promises that all ranks run the same graph. Without it,
    gradients are then sent after backward, so that ranks cannot launch calls
    in different orders.

    >>> import costep
    >>> def train(rank):
    ...     model = DistributedDataParallel(nn.Linear(4, 1))
    ...     optimizer = costep.optim.AdamW(model.parameters())
    ...     model.fuse_optimizer(optimizer)
    ...     model(torch.rand(8, 4) + rank).sum().backward()
    ...     optimizer.step()
    ...     return model.module.weight
    >>> torch.equal(*costep.spawn(train, 2, threads=True))
    True
    """

    device_ids: Any
    output_device: Any
    _check_replicas = True
    require_forward_param_sync = True  # some trainers set it, to no effect
    use_side_stream_for_tensor_copies = False  # for the inherited to_kwargs

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[_Device] | None = None,
        output_device: _Device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: nn.Parameter | None = None,
        mixed_precision: None = None,
        device_mesh: dist.DeviceMesh | None = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        *,
        check_replicas: bool = True,
    ) -> None:
        nn.Module.__init__(self)
        if not isinstance(module, nn.Module):
            raise TypeError(f"expected a module, but got {type(module)}")
        if isinstance(module, DistributedDataParallel):
            raise UsageError("this model is wrapped already; wrap its .module")
        if mixed_precision is not None:
            raise UsageError(
                "mixed_precision is not supported; use torch.autocast, or a "
                "half-precision model and the optimizer's master_weights"
            )
        if process_group is not None and device_mesh is not None:
            raise UsageError("give process_group or device_mesh, not both")
        self.module = module
        self.device = next((p.device for p in module.parameters()), None)
        self.device_type = self.device.type if self.device else "cpu"
        if device_ids and (len(device_ids) > 1 or str(self.device) == "cpu"):
            raise UsageError(
                "device_ids names the one accelerator that the module is on, "
                f"but is {device_ids} for a module on {self.device}"
            )
        self.device_ids = list(device_ids) if device_ids else None
        self.output_device = output_device
        self.dim = dim
        self.process_group = _groups.process_group(
            process_group if device_mesh is None else device_mesh
        )
        _groups.note_device(self.device)
        self.bucket_cap_mb = bucket_cap_mb
        self.find_unused_parameters = bool(find_unused_parameters)
        self.gradient_as_bucket_view = bool(gradient_as_bucket_view)
        self.static_graph = bool(static_graph)
        self._check_replicas = bool(check_replicas)
        starts_buffers = broadcast_buffers is None or bool(broadcast_buffers)
        self._broadcast_buffers = starts_buffers
        if forward_sync_buffers is not None:
            starts_buffers = True
            self._broadcast_buffers = bool(forward_sync_buffers)
        self._forget_ranks()
        self._replica: Replica | None = self._connect(init_sync, starts_buffers)

    def _forget_ranks(self) -> None:
        """Resets all that a copy of the wrapper does not share."""
        self._replica = None
        self._syncs = True
        self._divide_by_initial_world_size = True
        Joinable.__init__(self)

    def _connect(self, init_sync: bool, starts_buffers: bool) -> Replica:
        options = _parallel.Options(
            bucket_cap_mb=self.bucket_cap_mb,
            broadcast_buffers=self._broadcast_buffers,
            init_sync=bool(init_sync),
            gradient_as_bucket_view=self.gradient_as_bucket_view,
            find_unused_parameters=self.find_unused_parameters,
            check_replicas=self._check_replicas,
            static_graph=self.static_graph,
        )
        return Replica(self.module, self.process_group, options, starts_buffers)

    def _connected(self) -> Replica:
        """The replica. A copy of a wrapper makes its own when it needs one."""
        if self._replica is None:
            self.process_group = _groups.process_group(self.process_group)
            self._replica = self._connect(False, False)
            self._replica.reducer.suspend(not self._syncs)
        return self._replica

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Call the module. Without gradients one rank may do so alone."""
        if not torch.is_grad_enabled():
            return self._call_module(inputs, kwargs)
        if torch.compiler.is_compiling():
            from costep import _compiled

            return _compiled.forward(self, inputs, kwargs)
        with self._before_forward():
            output = self._call_module(inputs, kwargs)
        self._after_forward(output)
        return output

    def _call_module(self, inputs: Any, kwargs: Any) -> Any:
        if self.device_ids:
            inputs, kwargs = tree_map_only(
                torch.Tensor, lambda x: x.to(self.device), (inputs, kwargs)
            )
        return self.module(*inputs, **kwargs)

    def _before_forward(self) -> AbstractContextManager[None]:
        """Returns the context for the module's call."""
        if self._replica is None:
            return nullcontext()
        if self._join_config.throw_on_early_termination:
            Join.notify_join_context(self)
        self._replica.before_forward()
        return self._replica.splitting

    def _after_forward(self, output: Any) -> None:
        if self._replica is not None:
            if self.training and self._replica.reducer.is_frozen():
                self._replica.native.after_forward()
        elif any(param.requires_grad for param in self.module.parameters()):
            # One rank may evaluate a copy alone, so it connects in backward.
            tensors = _tensors_in(output, set())
            nodes = [x.grad_fn for x in tensors if x.grad_fn is not None]
            for node in nodes:
                node.register_prehook(self._connect_in_backward)
            if not nodes:
                self._connected().before_forward()

    def _connect_in_backward(self, _: object) -> None:
        self._connected()

    def fuse_optimizer(
        self,
        optimizer: Optimizer | ZeroRedundancyOptimizer,
        in_backward: bool = False,
        shard_gradients: bool = False,
    ) -> None:
        """Share out a costep optimizer's update among the ranks.

        Each rank of a host then updates a shard of every parameter, and keeps
        only that shard's state. By default the results are those of an ordinary
        step, bit for bit. Every rank calls this, and each `step()`.

        `shard_gradients` divides the state among all ranks. No rank then has
        the whole average, so any use of the values in `.grad` raises: clip with
        `max_grad_norm`, and scale with `costep.GradScaler`.

        `in_backward` implies that, and runs the update while backward does.
        `step()` must still follow. Accumulate under `no_sync()`, and set the
        rate before backward; clipping and scaling are refused.
        """
        timing = _parallel.Timing
        _fusing.fuse(
            self._connected().reducer,
            _costep_optimizer(optimizer),
            timing.IN_BACKWARD if in_backward else timing.IN_STEP,
            bool(shard_gradients),
        )

    def unfuse_optimizer(
        self, optimizer: Optimizer | ZeroRedundancyOptimizer
    ) -> None:
        """Undo `fuse_optimizer`, on every rank."""
        _fusing.unfuse(self._connected().reducer, _costep_optimizer(optimizer))

    def register_comm_hook(self, state: Any, hook: CommHook) -> None:
        """Replace the averaging with `hook(state, bucket)`, as in PyTorch.

        `allreduce_hook`, `fp16_compress_hook` and `bf16_compress_hook` of
        PyTorch's `default_hooks` run in C++, on the CPU too, and are the only
        ones that go with `shard_gradients`.
        """
        if not callable(hook):
            raise TypeError(f"the hook must be callable, but is {hook!r}")
        self._connected().register_comm_hook(state, hook)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate the gradients of the passes inside on this rank alone."""
        before = self.require_backward_grad_sync
        self.require_backward_grad_sync = False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    @property
    def require_backward_grad_sync(self) -> bool:
        """False under `no_sync()`. Some trainers set it themselves."""
        return self._syncs

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        if self._replica is not None:
            self._replica.reducer.suspend(self._syncs - bool(value))
        self._syncs = bool(value)

    @property
    def broadcast_buffers(self) -> bool:
        """Whether each synchronised pass ends by copying rank 0's buffers."""
        return self._broadcast_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self._broadcast_buffers = bool(value)
        if self._replica is not None:
            self._replica.reducer.set_broadcast_buffers(bool(value))

    forward_sync_buffers = broadcast_buffers

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Join:
        """A context for a training loop that may be shorter on some ranks.

        Those go on with zero gradients, and with their shards of the fused
        optimizers, until all are done. Then all have the model of a rank that
        trained to the end.
        """
        return Join(
            [self],
            enable,
            throw_on_early_termination,
            divide_by_initial_world_size=divide_by_initial_world_size,
        )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For `torch.distributed.algorithms.Join`."""
        divide = kwargs.get("divide_by_initial_world_size", True)
        self._divide_by_initial_world_size = bool(divide)
        return _Shadow(self._connected())

    @property
    def join_device(self) -> torch.device:
        return self.device or torch.device("cpu")

    @property
    def join_process_group(self) -> dist.ProcessGroup:
        return self.process_group

    @property
    def _join_config(self) -> Any:
        return self._join

    @_join_config.setter
    def _join_config(self, config: Any) -> None:
        self._join = config
        if self._replica is not None:
            reference = weakref.ref(self)
            self._replica.reducer.set_join(
                bool(config.enable and not config.throw_on_early_termination),
                self._divide_by_initial_world_size,
                lambda: (own := reference()) and Join.notify_join_context(own),
            )

    # The inherited forms of these need PyTorch's own reducer.

    @property
    def reducer(self) -> Any:  # type: ignore[override]
        """For libraries that reach into PyTorch's class."""
        return _ReducerStandIn(self)

    def will_sync_module_buffers(self) -> bool:
        """Whether a forward pass copies buffers: no, since backward does."""
        return False

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        raise UsageError("hooks on the buffers' broadcast are not supported")

    def _register_fused_optim(self, *args: Any, **kwargs: Any) -> None:
        raise UsageError("call fuse_optimizer(optimizer, in_backward=True)")

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError("this method needs PyTorch's own reducer")

    _register_builtin_comm_hook = _remove_autograd_hooks = _refuse
    _sync_buffers = _update_process_group = _refuse

    def _set_static_graph(self) -> None:
        self.static_graph = True

    @staticmethod
    def _set_params_and_buffers_to_ignore_for_model(
        module: nn.Module, params_and_buffers_to_ignore: Iterable[str]
    ) -> None:
        """Names the tensors of `module` that each rank keeps for itself."""
        names = list(params_and_buffers_to_ignore)
        vars(module)["_ddp_params_and_buffers_to_ignore"] = names

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        return state | {"process_group": None, "_replica": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._forget_ranks()

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedDataParallel":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.process_group = self.process_group
        return twin


def _tensors_in(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    """Those in containers, and in the attributes of any other object."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif id(leaf) not in seen and not callable(leaf):
            seen.add(id(leaf))
            attributes = getattr(leaf, "__dict__", {})
            yield from _tensors_in(list(attributes.values()), seen)


class _Shadow(JoinHook):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def main_hook(self) -> None:
        self._replica.native.follow()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._replica.native.end_join(is_last_joiner)


class _ReducerStandIn:
    """What PyTorch's pipelines and Lightning ask of a wrapper's `reducer`."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = wrapper

    def prepare_for_backward(self, outputs: object) -> None:
        with torch.enable_grad():
            self._wrapper._connected().before_forward()

    def _rebuild_buckets(self) -> bool:
        return False


def _costep_optimizer(optimizer: object) -> Optimizer:
    ours = rule_optimizer(optimizer)
    if ours is None:
        optimizer = unwrapped(optimizer)
        kind = type(getattr(optimizer, "optim", optimizer))
        raise UsageError(
            "only costep.optim's rules can be fused, not "
            f"{kind.__module__}.{kind.__qualname__}"
        )
    return ours
