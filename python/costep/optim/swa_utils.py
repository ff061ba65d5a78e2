"""`torch.optim.swa_utils`, which works with costep's optimizers."""

from torch.optim.swa_utils import *  # noqa: F403
