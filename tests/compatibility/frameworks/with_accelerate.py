import problem
import torch
from accelerate import Accelerator, notebook_launcher
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

import scripts
import torch_xla
from models import mlp


def main():
    accelerator = Accelerator(gradient_accumulation_steps=2)
    assert (accelerator.distributed_type, accelerator.num_processes) == ("XLA", 2)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), problem.RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(problem.ROWS, 8))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(problem.loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    problem.check(model, rows_in_step=32)

    uneven = accelerator.prepare(DataLoader(range(19), 4))
    assert torch.cat([accelerator.gather_for_metrics(each) for each in uneven]).tolist() == [
        *range(19)
    ]
    if accelerator.process_index == 1:
        accelerator.set_trigger()
    assert accelerator.check_trigger()

    accelerator.save_state(problem.FOLDER / "state")
    accelerator.wait_for_everyone()
    draw = torch.rand(3, device=accelerator.device).tolist()
    model[0].weight.data.zero_()
    accelerator.load_state(problem.FOLDER / "state")
    problem.check(model, rows_in_step=32)
    assert torch.rand(3, device=accelerator.device).tolist() == draw

    AcceleratorState._reset_state(True)
    with Accelerator(mixed_precision="bf16").autocast():
        assert model(batch[0]).dtype == torch.bfloat16
    problem.passed()


if __name__ == "__main__":
    notebook_launcher(main, num_processes=2, use_port=str(scripts.free_port()))
    assert not torch_xla._XLAC._xla_runtime_is_initialized()
