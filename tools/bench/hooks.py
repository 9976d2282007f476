"""What the hooks add to `optimizer.step()`, with and without an update."""

import gc
from collections.abc import Iterator

import torch

from fsdp_ema import EMA

from . import contenders, shapes
from .contenders import DECAY, Contender
from .measure import Row, Setup, interleave, ratio


class _EmptyOptimizer(torch.optim.Optimizer):
    """An optimizer whose step runs only the hooks. All of its time is counted as ours."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1.0})

    def step(self, closure=None):
        return None


def _attached(model, **options) -> Contender:
    optimizer, ema = _EmptyOptimizer(model.parameters()), EMA(model, DECAY, **options)
    ema.attach(optimizer)
    return Contender(optimizer.step, lambda: ema.weights().values())


def _beside(ema: EMA, model) -> Contender:
    """A step of an optimizer that `ema` is not attached to."""
    optimizer = _EmptyOptimizer(model.parameters())
    return Contender(lambda: (ema, optimizer.step()), None)


def _loaded(model) -> Contender:
    ema = EMA(model, DECAY)
    ema.load_weights(model.state_dict(), step=100)
    return _beside(ema, model)


def optimizer_steps(setup: Setup) -> Iterator[Row]:
    """Each average has a model of its own, so that no other average hears of its steps."""
    makers = {
        "an attached step": (_attached, 1.7),
        "a step that update_every skips": (
            lambda model: _attached(model, update_every=10**6)._replace(shards=None),
            0.1,
        ),
        "a step beside a loaded average that stands idle": (_loaded, 0.1),
        "a step before start_step, with no attach": (
            lambda model: _beside(EMA(model, DECAY, start_step=10**6), model),
            0.1,
        ),
        # This one must copy the weights, since it starts from those before its first update's step.
        "a step beside a new average, before its first update": (
            lambda model: _beside(EMA(model, DECAY), model),
            None,
        ),
    }
    for name, (make, target) in makers.items():
        gc.collect()  # the average of the last round is in a cycle with its optimizer
        model = shapes.linears(max(2000 // setup.shrink, 20), 16, setup.mesh)
        entrants = {"limit": contenders.bare_foreach(model), name: make(model)}
        times = contenders.race(model, entrants, 5 * setup.rounds)
        case, unit = "optimizer.step() on 2,000 tiny tensors", "x _foreach_lerp_"
        yield ratio(case, name, times[name], times["limit"], unit, at_most=target)
        del entrants


def optimizer_for_each_parameter(setup: Setup) -> Iterator[Row]:
    def training_step(count: int):
        model = torch.nn.ParameterList(torch.zeros(16) for _ in range(count))
        optimizers = [_EmptyOptimizer([parameter]) for parameter in model]
        EMA(model, DECAY).attach(optimizers)

        def step() -> None:
            for optimizer in optimizers:
                optimizer.step()

        step()
        return step

    few = max(200 // setup.shrink, 2)
    times = interleave({"few": training_step(few), "many": training_step(10 * few)}, setup.rounds)
    case, what = "an optimizer for each parameter", "2,000 parameters"
    yield ratio(case, what, times["many"], times["few"], "x 200 parameters", at_most=12)
