"""`schedules.Window`, and `merge --steps`, against the explicit weighted sum in float64."""

import math
import os
import shutil

import pytest
from safetensors.torch import load_file

from accelerator import on_an_accelerator, sharded_on
from fsdp_ema import EMA, checkpoint, cli
from fsdp_ema.schedules import Shifted, Uniform, Window
from models import Net, drift, follow, sharded_net, whole
from ranks import on_shared_ranks, run
from reference import assert_close, assert_same, averaged_by_default, pick
from spies import Operations, no_warnings

CURVES = {
    "linear": lambda x: 1 - x,
    "1-sqrt": lambda x: 1 - math.sqrt(x),
    "cosine": lambda x: math.cos(math.pi * x / 2) ** 2,
    "flat at both ends": lambda x: min(max(2 - 3 * x, 0), 1),
}


def live_at(step):
    drift(model := Net(), step)
    return {name: each.double() for name, each in averaged_by_default(model).items()}


def merged(curve, start, sampled):
    """Each sampled step gets what the curve has fallen since the one before."""
    progress = [(step - start) / (sampled[-1] - start) for step in (start, *sampled)]
    total = dict.fromkeys(live_at(0), 0)
    for step, before, now in zip(sampled, progress, progress[1:], strict=False):
        for name, value in live_at(step).items():
            total[name] = total[name] + (CURVES[curve](before) - CURVES[curve](now)) * value
    return total


@pytest.mark.parametrize(("start", "k", "every"), [(0, 1, None), (3, 1, 9), (2, 2, 10)])
@pytest.mark.parametrize("curve", CURVES)
def test_each_window_is_the_weighted_sum_and_stays_until_the_next(curve, start, k, every):
    window = Window(6, every, CURVES[curve] if "flat" in curve else curve)
    ema, every = EMA(model := Net(), window, start_step=start, update_every=k), every or 6
    expected = None
    for step in range(1, start + 2 * every + 1):
        drift(model, step)
        with Operations() as operations, no_warnings():
            ema.update()
        n = step - start
        if n > 0 and n % every == 0:
            expected = merged(curve, step - 6, range(step - 6 + k, step + 1, k))
        elif n > 0 and n % every >= every - 6 + k:
            continue  # inside a window
        else:
            assert not operations.names
        assert_close(ema.weights(), expected or live_at(step))


def leg(folder, until):
    model = sharded_net(until)
    ema = EMA.from_config(
        model, {"decay": {"type": "window", "steps": "6", "every": 8, "anneal": "1-Sqrt"}}
    )
    state = {"model": model, "ema": ema}
    with no_warnings():
        follow(model, range(checkpoint.resume(state, folder) + 1, until + 1), ema)
    checkpoint.save(state, folder, step=until)
    return whole(ema.weights())


def test_a_resume_at_another_world_size_inside_a_window_and_before_one(tmp_path):
    run(2, leg, tmp_path, 1), run(3, leg, tmp_path, 5)
    (resumed, _), unbroken = run(2, leg, tmp_path, 9), leg(tmp_path / "unbroken", 9)
    assert_same(resumed, unbroken)
    assert_close(resumed, merged("1-sqrt", 2, range(3, 9)))


@on_an_accelerator
def test_an_offloaded_window(kind):
    model = sharded_on(kind, Net())
    follow(model, range(1, 12), ema := EMA(model, Window(3, 5, "cosine"), "cpu"))
    assert_close(ema.weights(), merged("cosine", 7, range(8, 11)))


def test_a_jump_gives_the_weights_the_shares_that_it_passes_and_never_mixes_two_windows():
    ema = EMA(model := Net(), Window(4, 6))
    for step in (3, 4, 10, 11, 12):
        drift(model, step), ema.update(step=step)
    assert_close(ema.weights(), merged("linear", 8, [10, 11, 12]))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Window(10, every=5), "cannot end every 5 steps"),
        (lambda: Window(0), "at least 1"),
        (lambda: Window(4, anneal="cosin"), "Did you mean 'cosine'"),
        (lambda: Window(4, anneal=lambda x: 1 - 0.9 * x), "from 1 to 0.1"),
        (lambda: Window(4, anneal=lambda x: x), "from 0 to 1"),
        (lambda: Window(4, anneal=lambda x: 1 - x + (x == 0.5)), "must not rise"),
        (lambda: Window(4, anneal=lambda x: math.nan if x == 0.5 else 1 - x), "must not rise"),
        (lambda: EMA(Net(), Window(6, 9), update_every=2), "update_every=2 does not fit"),
        (lambda: EMA(Net(), Window(5, 10), update_every=2), "update_every=2 does not fit"),
        (lambda: Shifted(Window(4), 2), "start_step"),
    ],
)
def test_a_bad_window_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_a_negative_shift_holds_the_first_decay():
    assert [Shifted(Uniform(), -2)(n) for n in range(1, 6)] == [0, 0, 0, 1 / 2, 1 - 1 / 3]


@pytest.fixture
def root(tmp_path):
    model = Net()
    for step in (10, 20, 25, 45, 50, 60):
        drift(model, step)
        checkpoint.save({"model": model}, tmp_path / "root", step=step)
    return tmp_path / "root"


def merge(root, *flags):
    return cli.main(["merge", str(root), "--out", str(root.parent / "out.safetensors"), *flags])


@pytest.mark.parametrize("curve", ["linear", "1-sqrt", "cosine"])
def test_the_command_gives_the_same_shares_to_unevenly_spaced_checkpoints(curve, root):
    assert merge(root, "--steps", "10:50", "--anneal", curve) == 0
    expected = merged(curve, 10, [20, 25, 45, 50])
    assert_close(pick(load_file(root.parent / "out.safetensors"), expected), expected)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--steps", "15:55"], "no checkpoint of step 15, 55. Its steps: 10, 20"),
        (["--steps", "50:10"], "two rising steps"),
        (["--steps", "10-50"], "two rising steps"),
        (["--anneal", "cosine"], "needs --steps"),
        (["--steps", "10:60"], "different runs"),
    ],
)
def test_the_command_refuses_a_bad_window_and_writes_nothing(flags, words, root, capsys):
    shutil.rmtree(root / "step-45")
    checkpoint.save({"model": Net()}, root, step=45)  # the run went back
    assert merge(root, *flags) == 1
    assert words in capsys.readouterr().err and os.listdir(root.parent) == ["root"]


@on_shared_ranks(2)
def test_a_target_stands_still_between_windows():
    model, teacher = sharded_net(), sharded_net(1)
    follow(model, range(1, 8), EMA(model, Window(2, 5), target=teacher, store_in_target=True))
    expected = merged("linear", 3, [4, 5])
    assert_close(pick(whole(teacher), expected), expected)


@pytest.mark.parametrize(("reset_at", "sampled"), [(15, range(17, 21)), (18, range(19, 21))])
def test_a_reset_does_not_move_the_windows(reset_at, sampled):
    (ema := EMA(model := Net(), Window(4, every=10))).reset(reset_at)
    follow(model, range(reset_at + 1, 27), ema)
    assert_close(ema.weights(), merged("linear", sampled[0] - 1, sampled))
    follow(model, range(27, 31), ema)
    assert_close(ema.weights(), merged("linear", 26, range(27, 31)))
