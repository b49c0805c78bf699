"""A PyTorch Lightning training that goes on from its last checkpoint when Slurm has preempted and requeued its job.

It needs `pip install lightning`. Run it as it is for one process, or give it a number of ranks:

    python examples/lightning_training.py 2
"""

import sys
import time

import lightning
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

import slurmfun

EPOCHS = 30


class Line(lightning.LightningModule):
    """Learns that y = 3x + 1."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        time.sleep(0.1)  # This stands in for real work.
        x, y = batch
        loss = torch.nn.functional.mse_loss(self.layer(x), y)
        slurmfun.current().report(epoch=self.current_epoch, loss=loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def train():
    now = slurmfun.current()
    x = torch.linspace(-1, 1, 256).unsqueeze(1)
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, 3 * x + 1), batch_size=32, num_workers=1)
    # A checkpoint after each epoch is there however the job ends. The next attempt has the same directory.
    saver = lightning.pytorch.callbacks.ModelCheckpoint(now.dir, save_last=True, save_top_k=1)
    trainer = lightning.Trainer(
        max_epochs=EPOCHS,
        accelerator="cpu",
        devices=now.size,
        strategy="ddp" if now.size > 1 else "auto",
        plugins=[SLURMEnvironment(auto_requeue=False)] if now.size > 1 else None,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    model, last = Line(), now.dir / "last.ckpt"
    resumed = torch.load(last)["epoch"] + 1 if last.exists() else 0
    trainer.fit(model, data, ckpt_path=last if resumed else None)
    return {"slope": model.layer.weight.item(), "attempt": now.attempt, "first epoch of that attempt": resumed}


if __name__ == "__main__":
    ranks = int(sys.argv[1]) if sys.argv[1:] else 1
    wide = {"ntasks_per_node": ranks, "nodes": 1, "launch": "srun"} if ranks > 1 else {}
    print(slurmfun.options(mem="2G", time="10m", **wide).submit(train).result())
