import sys

import lightning
import problem
import torch
from torch.utils.data import DataLoader

from models import mlp


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, batch, _):
        self.log("rank", float(self.global_rank), on_step=False, on_epoch=True, sync_dist=True)
        return problem.loss_of(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), problem.RATE)

    def train_dataloader(self):
        return DataLoader(problem.ROWS[self.global_rank :: 2], 8)

    def on_train_end(self):
        problem.check(self.net)
        problem.passed()


def with_trainer():
    trainer = lightning.Trainer(
        accelerator="tpu",
        devices=2,
        max_epochs=1,
        default_root_dir=problem.FOLDER,
        use_distributed_sampler=False,
    )
    trainer.fit(task := Task())
    assert trainer.callback_metrics["rank"] == 0.5
    problem.check(task.net)
    problem.check(Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).net)


def with_fabric(fabric):
    net = mlp(seed=fabric.global_rank)
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), problem.RATE))
    for batch in fabric.setup_dataloaders(DataLoader(problem.ROWS, 8)):
        optimizer.zero_grad()
        fabric.backward(problem.loss_of(model, batch))
        optimizer.step()
    problem.check(model)
    assert fabric.all_gather(fabric.global_rank).flatten().tolist() == [0, 1]
    assert fabric.broadcast(f"from {fabric.global_rank}", 1) == "from 1"
    fabric.save(path := problem.FOLDER / "fabric.ckpt", {"model": model})
    fabric.load(path, {"model": (loaded := mlp(seed=5))})
    problem.check(loaded)
    problem.passed()


if __name__ == "__main__":
    if sys.argv[1] == "trainer":
        with_trainer()
    else:
        lightning.Fabric(accelerator="tpu", devices=2).launch(with_fabric)
