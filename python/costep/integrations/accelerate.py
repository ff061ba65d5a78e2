"""An Accelerator for Hugging Face Accelerate."""

import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from costep import _backend, _groups
from costep._data_parallel import DistributedDataParallel
from costep._errors import UsageError
from costep._torch_private import count_process_groups
from costep.integrations._local_sgd import PostLocalSGD
from costep.integrations._replica_files import ReplicaFiles
from costep.integrations._shared import (
    Pairing,
    backend_for,
    become_twin,
    needs,
)

with needs("accelerate"):
    import accelerate
    from accelerate.utils import DistributedType, DynamoBackend, compile_regions

__all__ = ["Accelerator"]

_REPLICATED = (DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator`, with costep's back end, wrapper and optimizers.

    `prepare` turns each of PyTorch's optimizers into its twin, in place. Under
    FSDP2 only that happens, and under DeepSpeed or Megatron nothing does.

    With `local_sgd`, the replicas are also averaged in `wait_for_everyone` and
    `end_training`. Before an evaluation or an export, every rank calls one of
    those or `synchronize`. `save_state` keeps the replica of each rank that
    calls it, so `load_state` restores them all exactly if all do.
    """

    def __init__(
        self, *args: Any, local_sgd: PostLocalSGD | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._take_over(local_sgd, getattr(self.init_handler, "timeout", None))

    def _take_over(
        self, local_sgd: PostLocalSGD | None, timeout: timedelta | None
    ) -> None:
        self._pairing = Pairing(local_sgd)
        self._wrappers: list[DistributedDataParallel] = []
        self._group: dist.ProcessGroup | None = None
        self._replica_files: ReplicaFiles | None = None
        backend = backend_for(self.device)
        parallelism = self.parallelism_config
        is_divided = parallelism and parallelism.non_data_parallel_size > 1
        if backend and self.distributed_type in _REPLICATED and not is_divided:
            self._group = _group_of(backend, timeout)
            if local_sgd:
                self._replica_files = ReplicaFiles(self._group)
        elif local_sgd and self.num_processes > 1:
            raise UsageError(
                "local_sgd needs plain data parallelism on CPUs or GPUs, but "
                f"this is {self.distributed_type.value}"
            )

    def prepare_model(
        self,
        model: nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> Any:
        inner = getattr(model, "_orig_mod", model)
        if (
            self._group is None
            or evaluation_mode
            or isinstance(inner, nn.parallel.DistributedDataParallel)
            or not any(param.requires_grad for param in model.parameters())
        ):
            return super().prepare_model(
                model, device_placement, evaluation_mode
            )
        # As for an evaluation, the parent does all but wrap. It compiles last.
        compiler = self.state.dynamo_plugin
        backend, compiler.backend = compiler.backend, DynamoBackend.NO
        try:
            model = super().prepare_model(model, device_placement, True)
        finally:
            compiler.backend = backend
        vars(model).pop("_is_accelerate_prepared", None)
        model = self._wrap(model)
        if backend != DynamoBackend.NO:
            regional = compiler.use_regional_compilation
            compiling: Any = compile_regions if regional else torch.compile
            model = compiling(model, **compiler.to_kwargs())
        vars(model)["_is_accelerate_prepared"] = True
        return model

    def _wrap(self, model: nn.Module) -> DistributedDataParallel:
        handler = self.ddp_handler
        wrapper = DistributedDataParallel(
            model,
            None if self.device.type == "cpu" else [self.device],
            process_group=self._group,
            **(handler.to_kwargs() if handler else {}),
        )
        if handler:
            handler.register_comm_hook(wrapper)
        self._wrappers.append(wrapper)
        self._pair()
        return wrapper

    def prepare_optimizer(
        self, optimizer: Any, device_placement: bool | None = None
    ) -> Any:
        is_alone = self.distributed_type == DistributedType.NO
        if self._group is not None or self.is_fsdp2 or is_alone:
            become_twin(optimizer)
        prepared = super().prepare_optimizer(optimizer, device_placement)
        self._pair()
        return prepared

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        prepared = super().prepare(*args, device_placement=device_placement)
        self._pair()  # it may have given the optimizers other parameters
        return prepared

    def _pair(self) -> None:
        for prepared in self._optimizers:
            for wrapper in self._wrappers:
                adopted = self._pairing.pair(wrapper, prepared.optimizer)
                if adopted is not prepared.optimizer:
                    # This also renews the step that a scaler calls.
                    prepared.__setstate__({"optimizer": adopted})

    def synchronize(self) -> None:
        """Under `local_sgd`, average the replicas now. Every rank calls it."""
        self._pairing.synchronize()

    def wait_for_everyone(self) -> None:
        self.synchronize()
        super().wait_for_everyone()

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        folder = super().save_state(*args, **kwargs)
        if self._replica_files:
            self._replica_files.save(self, Path(folder))
        return folder

    def load_state(
        self,
        input_dir: str | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        folders: list[str] = []  # the parent may choose it
        with self.register_load_state_pre_hook(
            lambda _, folder: folders.append(folder)
        ):
            super().load_state(input_dir, load_kwargs, **kwargs)
        if self._replica_files:
            options = (load_kwargs or {}) | {"map_location": "cpu"}
            read = partial(accelerate.utils.load, **options)
            self._replica_files.load(self, Path(folders[0]), read)
            self._pairing.note_load()

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        # Many programs export on one rank alone, so an averaging could hang.
        if unwrap and not self._pairing.is_synchronized():
            warnings.warn(
                "this exports one rank's replica; for the average of all, let "
                "every rank call accelerator.synchronize() first",
                stacklevel=2,
            )
        return super().get_state_dict(model, unwrap)

    def end_training(self) -> None:
        self.synchronize()
        super().end_training()

    def free_memory(self, *objects: Any) -> Any:
        self._wrappers.clear()
        return super().free_memory(*objects)


def _group_of(backend: str, timeout: timedelta | None) -> dist.ProcessGroup:
    """A group of all ranks on `backend`: the default one, if it can be.

    Accelerate has made that by now, and would not take the name "costep".
    """
    world = _groups.process_group(None)
    if _groups.is_ours(world):
        return world
    # To destroy the default group would also end any others that a rank has.
    counts = [0] * world.size()
    dist.all_gather_object(counts, count_process_groups())
    if max(counts) > 1:
        return _groups.process_group(dist.new_group(None, timeout, backend))
    store = dist.PrefixStore("costep-world", world.get_group_store())
    rank, size = world.rank(), world.size()
    dist.destroy_process_group()
    _backend.init_again(backend, store, rank, size, timeout)
    return _groups.process_group(None)
