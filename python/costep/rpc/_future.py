"""A call's outcome as one of PyTorch's futures."""

from typing import Any

import torch

from costep import _rpc


class Future(torch.futures.Future[Any]):
    """Completes with an outcome. Unlike its base, it yields to Ctrl-C."""

    def __init__(self, outcome: _rpc.Outcome) -> None:
        super().__init__()
        self._outcome = outcome
        outcome.on_done(self._complete)

    def _complete(self) -> None:
        try:
            result = self._outcome.take()
        except Exception as error:
            self.set_exception(error.with_traceback(None))
        else:
            self.set_result(result)

    def wait(self) -> Any:
        if self.done():
            return self.value()
        self._outcome.wait()
        return super().wait()
