"""Trains a small model on 2 ranks, and prints its final loss.

Usage: trainers.py trainer|accelerate|lightning|deepspeed BACKEND
"""

import sys

import torch
import torch.distributed as dist

package, backend = sys.argv[1:]
torch.manual_seed(0)
INPUTS = torch.randn(64, 8)
SAMPLES = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in INPUTS]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).square().mean()}


model = Model()
loader = torch.utils.data.DataLoader(SAMPLES, batch_size=4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)


def trainer():
    from transformers import Trainer, TrainingArguments

    dist.init_process_group(backend)
    arguments = TrainingArguments("out", use_cpu=True, learning_rate=0.05, report_to=[])
    assert arguments.world_size == 2
    Trainer(model, arguments, train_dataset=SAMPLES).train()


def accelerate():
    from accelerate import Accelerator

    dist.init_process_group(backend)
    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    wrapped, steps, batches = accelerator.prepare(model, optimizer, loader)
    for batch in batches:
        steps.zero_grad()
        accelerator.backward(wrapped(**batch)["loss"])
        steps.step()


def lightning():
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            assert self.trainer.strategy.reduce(torch.tensor(4)) == 4  # AVG on an integer
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return optimizer

    strategy = DDPStrategy(process_group_backend=backend)
    lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2).fit(
        Module(), loader
    )


def deepspeed():
    import deepspeed

    deepspeed.init_distributed(backend)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in list(loader)[dist.get_rank() :: 2]:
        engine.backward(engine(**batch)["loss"])
        engine.step()


def loss():
    with torch.no_grad():
        return model(INPUTS, INPUTS.sum(1, keepdim=True))["loss"].item()


before = loss()
globals()[package]()
after = loss()
assert after < before / 2, (before, after)
assert dist.get_backend() == backend
sys.stdout.write(f"\nfinal loss {after!r}\n")
dist.destroy_process_group()
