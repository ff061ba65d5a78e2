"""The future of async_save."""

import atexit
import contextlib
import threading
from concurrent.futures import Future

from costep import _checkpoint

atexit.register(_checkpoint.end_background_saves)


class SaveFuture(Future[None]):
    """Tells the compiled module when somebody has seen the save's error."""

    def __init__(self, native: _checkpoint.SaveFuture) -> None:
        super().__init__()
        self._native = native
        self.set_running_or_notify_cancel()
        # Even a process that ends without running atexit waits for this thread.
        threading.Thread(target=self._follow, daemon=False).start()

    def _follow(self) -> None:
        try:
            self._native.peek()
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(None)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        with contextlib.suppress(Exception):
            self._native.result()
        return error

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error
