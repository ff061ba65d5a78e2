"""One program for each framework, which runs with its class or with ours.

    costep-run -n 2 python -m tests.integrations.programs FRAMEWORK FOLDER

The stock run comes first. Each rank then compares the two.
"""

import os
import sys
from contextlib import nullcontext
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import costep
from costep.integrations import DiLoCo, PostLocalSGD

RANK = int(os.environ.get("RANK", "0"))
ALONE = {"post_local_gradient_allreduce": False, "average_state": True}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 1))


def loader():
    x = torch.randn(64, 6, generator=torch.Generator().manual_seed(1))
    return DataLoader(list(zip(x, x.sum(1, keepdim=True), strict=True)), 4)


def assert_same(ours, stock, precision):
    """Rounding to half precision magnifies the last bits of the weights."""
    loose = {"rtol": 0.05, "atol": 5e-3} if precision else {}
    assert_close(ours, stock, **loose)


def assert_ours(wrapper, optimizer):
    assert dist.get_backend() == "costep"
    assert type(wrapper) is costep.DistributedDataParallel
    assert type(optimizer) is costep.optim.AdamW
    assert wrapper._replica.reducer.fused == [optimizer]


def assert_alike(weights):
    for value in weights.values():
        first = value.clone()
        dist.broadcast(first, 0)
        assert torch.equal(value, first)


def with_accelerate(folder):
    import accelerate
    from accelerate.state import AcceleratorState

    from costep.integrations.accelerate import Accelerator

    def train(kind, precision, epochs, resume=False, alone=False, **options):
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = kind(
            cpu=True,
            mixed_precision=precision,
            gradient_accumulation_steps=2,
            **options,
        )
        net = network()
        inner = torch.optim.AdamW(net.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(inner, 3, 0.8)
        scheduler.note = Fraction(1, 3)  # which only a full unpickler loads
        trusting = {"weights_only": False}
        model, optimizer, data, scheduler = accelerator.prepare(
            net, inner, loader(), scheduler
        )
        if resume:
            accelerator.load_state(folder, trusting)
        norms = []
        for _ in range(epochs):
            for x, y in data:
                with accelerator.accumulate(model):
                    accelerator.backward(nn.functional.mse_loss(model(x), y))
                    if accelerator.sync_gradients:
                        clip = accelerator.clip_grad_norm_
                        norms.append(clip(model.parameters(), 0.5))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            if accelerator.is_main_process or not alone:
                accelerator.save_state(folder)
            dist.barrier()
        if options:
            with pytest.warns(UserWarning, match="one rank's replica"):
                accelerator.get_state_dict(model)
            if not alone:  # a load parts the replicas again, at the same step
                accelerator.synchronize()
                accelerator.load_state(folder, trusting)
        accelerator.wait_for_everyone()
        if kind is Accelerator and not options:
            assert_ours(model, inner)
        weights = accelerator.unwrap_model(model).state_dict()
        with torch.no_grad():
            outputs = [
                accelerator.gather_for_metrics(model(x)) for x, _ in data
            ]
        return weights, norms[-4:], torch.cat(outputs)

    stock = {p: train(accelerate.Accelerator, p, 2) for p in (None, "bf16")}
    train(accelerate.Accelerator, None, 1)
    assert_close(train(Accelerator, None, 1, resume=True), stock[None])
    for precision, expected in stock.items():
        assert_same(train(Accelerator, precision, 2), expected, precision)
    for way in (PostLocalSGD(5, 1, **ALONE), DiLoCo(5, **ALONE)):
        whole = train(Accelerator, None, 2, local_sgd=way)
        train(Accelerator, None, 1, local_sgd=way)  # ends between two turns
        assert_close(train(Accelerator, None, 1, True, local_sgd=way), whole)
        train(Accelerator, None, 1, local_sgd=way)
        train(Accelerator, None, 1, alone=True, local_sgd=way)
        with pytest.warns(match="no replica") if RANK else nullcontext():
            assert_alike(train(Accelerator, None, 1, True, local_sgd=way)[0])
        assert_alike(whole[0])
        assert not torch.allclose(whole[2], stock[None][2])


def with_transformers(folder):
    import transformers

    from costep.integrations.transformers import Trainer

    tokens = torch.randint(
        50, (32, 8), generator=torch.Generator().manual_seed(1)
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]

    def train(kind, bf16=False, resume=None, **options):
        transformers.set_seed(0)
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 50}
        drops = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**sizes, **drops)
        )
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            bf16=bf16,
            max_steps=8,
            learning_rate=0.01,
            adam_epsilon=1e-4,
            weight_decay=0.1,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_grad_norm=0.5,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=4,
            save_steps=4,
            disable_tqdm=True,
        )
        trainer = kind(
            model, arguments, train_dataset=data, eval_dataset=data, **options
        )
        trainer.train(resume and str(folder / resume))
        dist.barrier()
        if kind is Trainer and not options:
            assert_ours(trainer.model_wrapped, trainer.optimizer.optimizer)
        wanted = ("loss", "grad_norm", "learning_rate", "eval_loss")
        logs = [
            {key: torch.tensor(line[key]) for key in wanted if key in line}
            for line in trainer.state.log_history
        ]
        return model.state_dict(), logs

    half = train(transformers.Trainer, bf16=True)
    stock = train(transformers.Trainer)
    assert_close(train(Trainer, resume="checkpoint-4"), stock)
    assert_close(train(Trainer), stock)
    assert_close(train(Trainer, resume="checkpoint-4"), stock)
    assert_same(train(Trainer, bf16=True), half, "bf16")
    way = DiLoCo(3, **ALONE)
    whole = train(Trainer, local_sgd=way)
    resumed = train(Trainer, resume="checkpoint-4", local_sgd=way)
    assert_close((resumed[0], resumed[1][-4:]), (whole[0], whole[1][-4:]))
    assert_alike(whole[0])
    assert whole[1][-2]["eval_loss"] != stock[1][-2]["eval_loss"]


def with_lightning(folder):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.strategies import DDPStrategy

    from costep.integrations.lightning import Strategy

    class Module(lightning.LightningModule):
        def __init__(self, overflows, norm):
            super().__init__()
            self.net, self.overflows, self.norms = network(), overflows, []
            if norm:
                self.net.insert(1, nn.BatchNorm1d(40))

        def training_step(self, batch, index):
            loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
            return loss * (1e38 if self.overflows and index == 2 else 1)

        def on_before_optimizer_step(self, optimizer):
            grads = [param.grad for param in self.parameters()]
            self.norms.append(nn.utils.get_total_norm(grads))

        def validation_step(self, batch):
            loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

        def on_train_end(self):
            strategy = self.trainer.strategy
            if isinstance(strategy, Strategy):
                assert strategy.reduce(torch.tensor(2 * RANK + 1)) == 2
                if not strategy._pairing.local_sgd:
                    assert_ours(strategy.model, strategy.optimizers[0])

    def train(strategy, precision=None, epochs=2, resume=None, **options):
        overflows = options.pop("overflows", False)
        scaler = torch.amp.GradScaler("cpu", 8) if precision == "16" else None
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=strategy,
            plugins=precision
            and MixedPrecision(f"{precision}-mixed", "cpu", scaler),
            max_epochs=epochs,
            gradient_clip_val=0.5,
            accumulate_grad_batches=2,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        module = Module(overflows, "sync_batchnorm" in options)
        trainer.fit(module, loader(), loader(), ckpt_path=resume)
        trainer.save_checkpoint(folder / f"{epochs}.ckpt")
        loss = trainer.callback_metrics["loss"]
        return module.state_dict(), module.norms[-4:], loss

    stock = {p: train(DDPStrategy(), p) for p in (None, "bf16", "16")}
    train(DDPStrategy(), epochs=1)
    dist.destroy_process_group()
    os.environ["MASTER_PORT"] = os.environ["SECOND_PORT"]
    first = folder / "1.ckpt"
    assert_close(train(Strategy(), resume=first), stock[None])
    for precision, expected in stock.items():
        assert_same(train(Strategy(), precision), expected, precision)
    assert_alike(train(Strategy(), sync_batchnorm=True)[0])

    way = DiLoCo(3, **ALONE)
    whole = train(Strategy(local_sgd=way))
    train(Strategy(local_sgd=way), epochs=1)
    assert_close(train(Strategy(local_sgd=way), resume=first), whole)
    assert whole[2] != stock[None][2]
    # One rank's scaler skips a step, and that rank must still join the turn.
    way = PostLocalSGD(1, **ALONE)
    skipping = train(Strategy(local_sgd=way), "16", overflows=RANK == 1)
    assert_alike(skipping[0])
    assert skipping[2].isfinite()


if __name__ == "__main__":
    globals()[f"with_{sys.argv[1]}"](Path(sys.argv[2]))
    dist.barrier()
    print("compared")
