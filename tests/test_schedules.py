"""Each schedule gives the decays of its formula."""

import dataclasses
import doctest
import math

import pytest

from fsdp_ema import schedules as s


@pytest.mark.parametrize(
    ("schedule", "first"),
    [
        (s.Constant(0.9), [0.9, 0.9, 0.9]),
        (s.Warmup(), [0, 0.370, 0.519]),
        (s.Warmup(max_decay=0.5, min_decay=0.4), [0, 0.4, 0.5]),
        (s.Rational(), [0.182, 0.25, 0.308]),
        (s.Rational(0.2), [0.182, 0.2, 0.2]),
        (s.Power(sigma_rel=0.1), [0, 0.00408, 0.0400]),
        (s.Power(gamma=1), [0, 1 / 4, 4 / 9]),
        (s.HalfLife(1000, rampup=0.05), [9.54e-7, 9.77e-4, 0.00984]),
        (s.HalfLife.from_samples(512, batch_size=256), [0.7071] * 3),
        (s.LinearRamp(0.001, 0.9), [0.001, 0.002, 0.003]),
        (s.LinearRamp(0.4, 0.5, flat=1), [0, 0.4, 0.5]),
        (s.Cosine(0.9, 1, steps=3), [0.9, 0.925, 0.975]),
        (s.Debiased(0.999), [0, 0.49975, 0.66633]),
        (s.Uniform(), [0, 0.5, 0.667]),
        (s.Shifted(s.Uniform(), 3), [3 / 4, 4 / 5, 5 / 6]),
    ],
    ids=repr,
)
def test_decays_follow_the_formula_and_stay_in_range(schedule, first):
    assert [schedule(n) for n in (1, 2, 3)] == pytest.approx(first, rel=2e-3)
    assert all(0 <= schedule(10**power) <= 1 for power in range(10))
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedule.decay = 0.5


@pytest.mark.parametrize(("sigma_rel", "gamma"), [(0.05, 16.972), (0.10, 6.937)])
def test_sigma_rel_is_the_width_of_the_profile(sigma_rel, gamma):
    schedule, steps = s.Power(sigma_rel), 2000
    assert schedule.gamma == pytest.approx(gamma, abs=1e-3)
    mean = square = 0
    for n in range(1, steps + 1):
        mean += (1 - schedule(n)) * (n - mean)
        square += (1 - schedule(n)) * (n * n - square)
    assert math.sqrt(square - mean**2) / steps == pytest.approx(sigma_rel, rel=1e-3)


def test_debiased_equals_a_zero_started_average_with_bias_correction():
    ours = raw = 0
    for n, value in enumerate([3, 1, 4, 1, 5], 1):
        ours += (1 - s.Debiased(0.9)(n)) * (value - ours)
        raw = 0.9 * raw + 0.1 * value
        assert ours == pytest.approx(raw / (1 - 0.9**n))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: s.Constant(1.5), "between 0 and 1"),
        (lambda: s.Constant(float("nan")), "finite"),
        (lambda: s.Constant("0.9"), "number"),
        (lambda: s.Warmup(max_decay=0.5, min_decay=0.6), "min_decay"),
        (lambda: s.Warmup(inv_gamma=0), "inv_gamma"),
        (lambda: s.Power(), "one of"),
        (lambda: s.Power(0.1, 3), "one of"),
        (lambda: s.Power(0.3), "0.2886"),
        (lambda: s.Power(gamma=-1), "gamma"),
        (lambda: s.HalfLife(0), "steps"),
        (lambda: s.Cosine(0.9, 1, steps=0), "steps"),
        (lambda: s.Debiased(1), "Uniform"),
        (lambda: s.Shifted(0.9, 1), "schedule"),
    ],
)
def test_bad_arguments_are_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_docstring_examples_run():
    failed, tried = doctest.testmod(s)
    assert tried and not failed
