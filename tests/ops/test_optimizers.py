"""Every optimizer, in each of its forms, steps as on the CPU and stops compiling."""

import copy
import inspect

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

import torch_xla
from models import assert_as_eager, assert_close, compiles, loss_of, mlp, randn
from torch_xla.amp import syncfree

pytestmark = pytest.mark.usefixtures("no_fallback")

OPTIONS = {
    optim.ASGD: {},
    optim.Adadelta: {},
    optim.Adafactor: {},
    optim.Adagrad: {"lr_decay": 0.1, "weight_decay": 0.1},
    optim.Adam: {"amsgrad": True, "weight_decay": 0.1},
    optim.AdamW: {"maximize": True},
    optim.Adamax: {},
    optim.Muon: {},
    optim.NAdam: {},
    optim.RAdam: {},
    optim.RMSprop: {"centered": True, "momentum": 0.5},
    optim.Rprop: {},
    optim.SGD: {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
}


def forms_of(kind):
    accepted = [name for name in ("foreach", "fused") if name in inspect.signature(kind).parameters]
    return [{"foreach": False} if accepted else {}, *({name: True} for name in accepted)]


def test_the_table_has_every_dense_optimizer():
    kinds = {kind for kind in vars(optim).values() if inspect.isclass(kind)}
    assert kinds - {optim.Optimizer, optim.SparseAdam, optim.LBFGS} == OPTIONS.keys()


def give_gradients(parameters, step):
    for index, parameter in enumerate(parameters):
        parameter.grad = randn(*parameter.shape, seed=10 * step + index).to(parameter.device)


@pytest.mark.parametrize(
    ("kind", "form"), [(kind, form) for kind in OPTIONS for form in forms_of(kind)], ids=str
)
def test_steps_and_resumes(kind, form):
    def train(device):
        parameters = [randn(3, size).to(device).requires_grad_() for size in (4, 5)]
        optimizer = kind(parameters, lr=0.01, **OPTIONS[kind], **form)
        for step in range(16):
            if step == 10:
                saved = copy.deepcopy(optimizer.state_dict())
                optimizer = kind(parameters, lr=0.01, **OPTIONS[kind], **form)
                optimizer.load_state_dict(saved)
            optimizer.param_groups[0]["lr"] *= 0.9
            before = compiles()
            give_gradients(parameters, step)
            optimizer.step()
            torch_xla.sync(wait=True)
            # RAdam changes its formula after five steps.
            assert compiles() == before or step < 7 or step == 10
        return parameters

    # Muon orthogonalises in bfloat16.
    assert_as_eager(train, 1e-3 if kind is optim.Muon else 1e-5)


def test_lbfgs():
    def train(device):
        model = mlp().to(device)
        optimizer = optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, 0)).backward()
            return loss

        optimizer.step(closure)
        return model.state_dict()

    assert_as_eager(train, 1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, 12),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: min(step / 3, 1)),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
        lambda o: lr_scheduler.PolynomialLR(o, 6),
    ],
)
def test_a_schedule_never_compiles(make):
    def train(device):
        parameters = [randn(6).to(device).requires_grad_()]
        schedule = make(optimizer := optim.AdamW(parameters))
        for step in range(11):
            before = compiles()
            give_gradients(parameters, step)
            optimizer.step()
            schedule.step()
            torch_xla.sync(wait=True)
            assert compiles() == before or step < 2
        return parameters

    assert_as_eager(train)


@pytest.mark.parametrize("name", syncfree.__all__)
def test_syncfree_skips_on_the_device(name):
    ours, eager = ([randn(4).to(device).requires_grad_()] for device in ("xla", "cpu"))
    options = {"lr": 0.1} | ({"momentum": 0.9} if name == "SGD" else {})
    skipping, plain = (
        getattr(syncfree, name)(ours, **options),
        getattr(optim, name)(eager, **options),
    )
    for step, found in enumerate([2.0, 0.0, 1.0, 0.0]):
        give_gradients(ours, step)
        give_gradients(eager, step)
        ours[0].grad.mul_(torch.inf if found else 1)
        with torch_xla.compile(full_graph=True):
            skipping.step(found_inf=torch.tensor(found, device="xla"))
        if not found:
            plain.step()
    assert_close(ours, eager)
