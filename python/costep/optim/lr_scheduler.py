"""`torch.optim.lr_scheduler`, which works with costep's optimizers."""

from torch.optim.lr_scheduler import *  # noqa: F403
