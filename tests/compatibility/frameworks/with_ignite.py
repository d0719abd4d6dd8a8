import ignite.distributed as idist
import problem
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver
from ignite.metrics import Average

import torch_xla.core.xla_model as xm
from models import mlp


def main(rank):
    model = idist.auto_model(mlp())
    optimizer = torch.optim.SGD(model.parameters(), problem.RATE)

    def step(engine, batch):
        optimizer.zero_grad()
        problem.loss_of(model, batch).backward()
        xm.optimizer_step(optimizer)
        return float(rank)

    engine = Engine(step)
    Average().attach(engine, "rank")
    saver = DiskSaver(problem.FOLDER, require_empty=False)
    engine.add_event_handler(Events.COMPLETED, Checkpoint({"model": model}, saver))
    engine.run(idist.auto_dataloader(problem.ROWS, batch_size=16, shuffle=False))
    problem.check(model)
    assert (engine.state.metrics["rank"], idist.broadcast(f"from {rank}", 1)) == (0.5, "from 1")
    problem.passed()


if __name__ == "__main__":
    with idist.Parallel("xla-tpu", nproc_per_node=2) as parallel:
        parallel.run(main)
    (path,) = problem.FOLDER.glob("*.pt")
    (saved := mlp(seed=5)).load_state_dict(torch.load(path))
    problem.check(saved)
