"""A Trainer for Hugging Face Transformers."""

from datetime import timedelta
from typing import Any

from costep.integrations._local_sgd import PostLocalSGD
from costep.integrations._shared import needs

with needs("transformers"):
    import transformers

    from costep.integrations.accelerate import Accelerator

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with costep's back end, wrapper and optimizers.

    With `local_sgd`, the replicas are also averaged before each evaluation and
    checkpoint, and at the end. For another trainer, put this class before it:
    `class Mine(Trainer, transformers.Seq2SeqTrainer)`.
    """

    accelerator: Any

    def __init__(
        self, *args: Any, local_sgd: PostLocalSGD | None = None, **kwargs: Any
    ) -> None:
        self._local_sgd = local_sgd
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # The parent names the class, and has kept some of the object's methods.
        self.accelerator.__class__ = Accelerator
        timeout = timedelta(seconds=self.args.ddp_timeout)
        self.accelerator._take_over(self._local_sgd, timeout)
        if self._local_sgd and self.args.ddp_find_unused_parameters is None:
            # The parent's default would make all ranks meet at every step.
            self.accelerator.ddp_handler.find_unused_parameters = False

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.synchronize()
        return super().evaluate(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.accelerator.synchronize()
        super()._save_checkpoint(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        self.accelerator.synchronize()
        return output
