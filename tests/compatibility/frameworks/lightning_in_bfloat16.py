import lightning
import torch

from models import assert_close, mlp, randn


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, batch, _):
        output = self.net(batch)
        assert output.dtype == torch.bfloat16
        return output.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


def trained(accelerator):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator=accelerator, devices=1, precision="bf16-true", max_epochs=1, **quiet
    )
    trainer.fit(task := Task(), torch.utils.data.DataLoader(randn(24, 6), batch_size=8))
    return task.state_dict()


assert_close(trained("tpu"), trained("cpu"), 1e-2)
fabric = lightning.Fabric(accelerator="tpu", devices=1, precision="bf16-true")
assert fabric.setup_module(mlp()).module[0].weight.dtype == torch.bfloat16
print("passed")
