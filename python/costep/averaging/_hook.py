"""The gradient hook of post-local SGD, for costep's DDP and PyTorch's."""

from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from costep import _averaging, _comm, _groups
from costep._errors import UsageError
from costep.averaging._averagers import integer
from costep.optim._post_local_registry import registry


class PostLocalSGDState:
    """Says which ranks average their gradients.

    All of `process_group` do for the first `start_localSGD_iter` steps. From
    then on those of `subgroup` do, by default the ranks of this host, or none
    without `post_local_gradient_allreduce`. Every rank constructs it.

    If a `PostLocalSGDOptimizer` trains the model, the hook finds it, refuses
    another warm-up, and follows its count of steps, which is saved. A newer
    one takes over. Without any, the hook counts backward passes.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        subgroup: dist.ProcessGroup | None,
        start_localSGD_iter: int,  # noqa: N803
        post_local_gradient_allreduce: bool = True,
    ) -> None:
        self.process_group = process_group
        self.subgroup = subgroup
        self.start_localSGD_iter = integer(
            "start_localSGD_iter", start_localSGD_iter
        )
        self.post_local_gradient_allreduce = post_local_gradient_allreduce
        self._averager: Any = None
        self._number = 0  # of the optimizer whose averager that is
        # By bucket: the registry's count, and the ids of the parameters.
        self._searched: dict[int, tuple[int, list[int]]] = {}
        self._orphans: dict[int, list[torch.Tensor]] = {}  # in no optimizer
        # A trainer may take the state before it starts the ranks.
        if dist.is_initialized():
            self.iter = 0

    @cached_property
    def _group(self) -> _comm.Group:
        return _groups.native(self.process_group)

    # Not a cached_property: before Python 3.12 all instances share its lock, so
    # thread ranks could not meet in it.
    @property
    def _native(self) -> _averaging.HookState:
        if "_native" not in vars(self):
            subgroup = self.subgroup
            vars(self)["_native"] = _averaging.HookState(
                self._group,
                None if subgroup is None else _groups.native(subgroup),
                self.start_localSGD_iter,
                bool(self.post_local_gradient_allreduce),
            )
        native: _averaging.HookState = vars(self)["_native"]
        return native

    @property
    def iter(self) -> int:
        """The steps so far, up to `start_localSGD_iter`."""
        return self._current().iter if dist.is_initialized() else 0

    @iter.setter
    def iter(self, count: int) -> None:
        self._native.iter = integer("iter", count)

    def _current(self) -> _averaging.HookState:
        if self._averager is not None:
            self._native.iter = self._averager.step
        return self._native

    def _follow(self, averager: Any) -> None:
        # A user's own averager need not state its warm-up.
        warmup = getattr(averager, "warmup_steps", None)
        if warmup is not None and warmup != self.start_localSGD_iter:
            followed = self._averager is not None
            if followed and self.iter == self.start_localSGD_iter:
                return  # a later phase of training, which stays local
            self._native.check_warmup(warmup)
        self._averager = averager

    def _search(self, bucket: dist.GradBucket) -> None:
        """Looks for the bucket's optimizers, unless nothing is new since."""
        params = bucket.parameters()
        known = (registry.count, list(map(id, params)))
        if self._searched.get(bucket.index()) == known:
            return
        averagers, orphans = registry.averagers_of(params)
        for number, averager in sorted(averagers.items()):
            if number > self._number:
                self._follow(averager)
                self._number = number
        self._searched[bucket.index()] = known
        self._orphans[bucket.index()] = [p for p in params if id(p) in orphans]

    def _refuse_orphans(self, buckets: int) -> None:
        """After the warm-up, only an optimizer's averager joins the ranks."""
        params = [p for i in range(buckets) for p in self._orphans.get(i, ())]
        if not (params and self._number):
            return
        if self.iter < self.start_localSGD_iter:
            return
        _, orphans = registry.averagers_of(params)  # a group may have joined
        for param in params:
            if id(param) in orphans and param.requires_grad:
                raise UsageError(
                    f"a trainable parameter of shape {tuple(param.shape)} "
                    "belongs to no PostLocalSGDOptimizer, so nothing would "
                    "average it over all ranks; wrap each optimizer in one, "
                    "with an averager of its own, or freeze what is not trained"
                )
        if not orphans:
            self._orphans.clear()


def post_localSGD_hook(  # noqa: N802
    state: PostLocalSGDState, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Pass this and a `PostLocalSGDState` to `register_comm_hook`."""
    state._search(bucket)
    if bucket.is_last():
        state._refuse_orphans(bucket.index() + 1)
    buffer = bucket.buffer()
    work = state._current().start_bucket(state._group, buffer, bucket.is_last())
    if work is not None:
        return work.get_future().then(lambda done: done.value()[0])
    devices = None if buffer.is_cpu else [buffer.device]
    kept: torch.futures.Future[torch.Tensor]
    kept = torch.futures.Future(devices=devices)  # type: ignore[arg-type]
    kept.set_result(buffer)
    return kept
