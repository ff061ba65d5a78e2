"""Training and resuming under PyTorch Lightning, if it is installed."""

import os
from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import costep
from costep.averaging import (
    DiLoCoAverager,
    PeriodicModelAverager,
    post_local_sgd,
)
from costep.optim import PostLocalSGDOptimizer
from tests.averaging.support import (
    assert_identical,
    loss_at,
    make_model,
    on_ranks,
    train,
    weights,
)

lightning = pytest.importorskip("lightning")


def configure(ddp):
    """Lightning saves rank 0 alone, so ranks share all as each epoch ends."""
    optimizer = post_local_sgd(
        ddp,
        costep.optim.AdamW(ddp.parameters(), lr=0.02),
        DiLoCoAverager(3, warmup_steps=2),
        post_local_gradient_allreduce=False,
        average_state=True,
    )
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, _batch):
        return loss_at(self.model, self.global_step, self.global_rank)

    def configure_optimizers(self):
        optimizer, scheduler = configure(self.trainer.model)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(epochs, resume=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), range(6), ckpt_path=resume)
    return trainer


def work(path, rank):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT="0")
    ddp = DistributedDataParallel(make_model())
    optimizer, scheduler = configure(ddp)
    for step in range(12):
        train(ddp, optimizer, [step])
        scheduler.step()
    fit(1).save_checkpoint(path)
    resumed = fit(2, resume=path).lightning_module
    assert_identical(weights(resumed), weights(ddp))


def test_it_trains_and_resumes(tmp_path):
    costep.spawn(partial(work, tmp_path / "last.ckpt"), 2)


class Clipped(lightning.LightningModule):
    """Its gradient is 8, except that the second step may overflow."""

    def __init__(self, overflows):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.overflows = overflows

    def training_step(self, batch):
        return self.weight * (1e38 if self.overflows and batch == 1 else 8)

    def configure_optimizers(self):
        inner = costep.optim.SGD(self.parameters(), lr=1, max_grad_norm=0.5)
        return PostLocalSGDOptimizer(inner, PeriodicModelAverager(2))


@pytest.mark.parametrize("scales", [False, True])
def test_lightning_clips_in_mixed_precision(scales):
    def make_trainer(**options):
        precision = lightning.pytorch.plugins.MixedPrecision(
            "16-mixed" if scales else "bf16-mixed",
            "cpu",
            torch.amp.GradScaler("cpu") if scales else None,
        )
        return lightning.Trainer(
            accelerator="cpu",
            plugins=precision,
            max_epochs=1,
            barebones=True,
            **options,
        )

    def clip(rank):
        with pytest.raises(RuntimeError, match="not allow for gradient clip"):
            make_trainer(gradient_clip_val=0.5).fit(Clipped(False), range(4))
        trainer = make_trainer()
        module = Clipped(overflows=scales)
        trainer.fit(module, range(4))
        assert module.weight.item() == pytest.approx(-1.5 if scales else -2)
        assert trainer.optimizers[0].averager.step == 4

    on_ranks(1, clip)
