"""Each recipe in docs/migration.md, against the recurrence that it replaces."""

import torch
import torch.distributed.checkpoint as dcp

from manual import run_example
from models import Net, adam, outputs, plain_outputs, sharded_net, train
from ranks import on_shared_ranks
from reference import Reference, assert_close

PAGE = "docs/migration.md"


def trainer(model, *references, optimizer=None):
    optimizer = optimizer or adam(model)
    updates = [reference.update for reference in references]
    return lambda *calls: train(model, optimizer, range(9), *updates, *calls)


@on_shared_ranks(2)
def test_a_callback_that_goes_by_the_iteration():
    model = sharded_net()
    optimizer, ema_module = adam(model), Net(seed=1)
    betas = {
        "constant": lambda i: 0.9,
        "power": lambda i: (1 - 1 / i) ** (6.94 + 1),
        "half_life": lambda i: 0.5 ** (256 / min(0.5 * 1000, i * 256 * 0.3)),
    }
    old = {k: Reference(model, lambda i, b=b: b(i) if i > 3 else 0) for k, b in betas.items()}
    names = run_example(
        PAGE,
        "A callback that goes by the iteration",
        model=model,
        optimizer=optimizer,
        ema_module=ema_module,
        train=trainer(model, *old.values(), optimizer=optimizer),
    )
    for name, reference in old.items():
        assert_close(names["emas"][name].weights(), reference.average)
    assert_close(ema_module, old["power"].state())
    assert abs(names["beta"] - betas["power"](9)) < 1e-12


@on_shared_ranks(2)
def test_an_update_interval():
    model = sharded_net()
    old = Reference(model, lambda i: 1 if i % 4 else 0.9)
    ema = run_example(PAGE, "An update interval", model=model)["ema"]
    trainer(model, old)(ema.update)
    assert_close(ema.weights(), old.average)


@on_shared_ranks(2)
def test_a_callers_step_and_decay_and_a_counter_that_restarts():
    model = sharded_net()
    optimizer, old = (
        adam(model),
        Reference(model, lambda i: min(1 - (1 + (i - 1) / 2) ** -0.75, 0.7)),
    )
    names = run_example(PAGE, "`update(model, step, decay)`", model=model)
    for step in range(1, 18):
        decay = 0.25 if step == 3 else None
        train(model, optimizer, [step])
        names["after_step"](step, decay)
        old.update(decay)
        assert_close(names["ema"].weights(), old.average)
        if step == 5:
            names["restart_the_decay"](step)
            old.n = 0
    assert names["ema"].last_decay == 0.7


@on_shared_ranks(2)
def test_apply_shadow_and_restore():
    model = sharded_net()
    old = Reference(model, 0.9)
    given = {"model": model, "train": trainer(model, old), "evaluate": outputs}
    result = run_example(PAGE, "`apply_shadow()` and `restore()`", **given)["result"]
    torch.testing.assert_close(result, plain_outputs(old.state()))


@on_shared_ranks(2)
def test_local_shards_a_config_and_an_old_policy(tmp_path):
    model, old_policy = sharded_net(), sharded_net(seed=1)
    copying = Reference(model, lambda i: 0.9 if i > 3 else 0)
    ramp = Reference(model, lambda i: min(i * 0.1, 0.5), statistics=False)
    given = {"model": model, "train": trainer(model, copying, ramp), "evaluate": outputs}
    heading = "A class with a config, in an RL trainer"
    names = run_example(PAGE, heading, old_policy=old_policy, **given)
    torch.testing.assert_close(names["result"], plain_outputs(copying.state()))
    dcp.save(names["state"], checkpoint_id=tmp_path)
    names["slow"].reset()
    dcp.load(names["state"], checkpoint_id=tmp_path)
    assert_close(old_policy, ramp.state())
