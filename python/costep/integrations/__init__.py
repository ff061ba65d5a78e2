"""costep inside Lightning, Accelerate and the Transformers Trainer.

Each submodule has one subclass, which takes its parent's arguments and one
more: `local_sgd`, a `PostLocalSGD` or a `DiLoCo`.
"""

from costep.integrations._local_sgd import DiLoCo, PostLocalSGD

__all__ = ["DiLoCo", "PostLocalSGD"]
