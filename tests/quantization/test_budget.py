"""The chooser of --quant auto, against trying every choice."""

import itertools

import numpy as np
import pytest

from weightcast.quantization.budget import Option, choose, loss_of, size_of, smallest_within

BITS = (2.6, 3.4, 4.5, 5.5, 6.6, 8.5)


def random_options(seed, units):
    """The first unit is as large as an embedding."""
    random = np.random.default_rng(seed)
    weights = [20_000, *random.integers(500, 4000, units - 1)]
    sensitivities = random.lognormal(0, 1.5, units)
    return {
        f"unit {index}": [Option(bits, int(count * bits), sensitivity * 4.0**-bits) for bits in BITS]
        for index, (count, sensitivity) in enumerate(zip(weights, sensitivities, strict=True))
    }


@pytest.mark.parametrize("seed", range(8))
def test_the_choice_fits_and_is_close_to_the_best(seed):
    options = random_options(seed, units=5)
    every = [dict(zip(options, each, strict=True)) for each in itertools.product(*options.values())]
    for share in (0.35, 0.5, 0.8):
        room = int(share * size_of(every[-1]))
        chosen = choose(options, room)
        assert size_of(chosen) <= room
        assert loss_of(chosen) <= 1.25 * min(loss_of(each) for each in every if size_of(each) <= room)


@pytest.mark.parametrize("times_expected", [0.05, 1, 30])
def test_a_few_trials_find_the_smallest_choice_within_a_bound(times_expected):
    options, trials = random_options(0, units=100), []
    losses = {(name, option.scheme): option.loss for name in options for option in options[name]}

    def measure(choice):
        trials.append(choice)
        return times_expected * sum(map(losses.get, choice.items())) + 0.01

    bound = 0.2 * times_expected + 0.01
    found = smallest_within(options, bound, 10**9, measure)
    assert len(trials) <= 6
    smaller = choose(options, int(0.97 * size_of(found)))
    assert times_expected * loss_of(found) + 0.01 <= bound < times_expected * loss_of(smaller) + 0.01 * 1.5


def test_a_bound_that_nothing_meets_gives_the_best_within_the_room():
    options = random_options(1, units=20)
    assert smallest_within(options, 0.5, 300_000, lambda choice: 1) == choose(options, 300_000)
