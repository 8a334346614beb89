"""The rate rule, on arrays alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compjax._tracking import rate
from tests.helpers import normal


@jax.jit
def rates(series):
    """The rates of an exponential smoother of a series of shape (steps, 16)."""

    def step(carry, x):
        tuner, estimate = carry
        error = jnp.where(tuner.age > 0, x - estimate, 0)
        estimate += tuner.current_rate * (x - estimate)
        return (rate.update(tuner, error[None]), estimate), tuner.current_rate

    return jax.lax.scan(step, (rate.init(1), series[0]), series)[1]


@pytest.mark.parametrize("drift", [0.01, 0.1, 1.0])
def test_it_finds_the_kalman_gain_of_a_noisy_random_walk(drift):
    series = drift * normal(0, 20_000, 16).cumsum(0) + normal(1, 20_000, 16)
    gain = drift * (np.sqrt(drift**2 + 4) - drift) / 2
    np.testing.assert_allclose(np.median(rates(series)[10_000:]), gain, rtol=0.2)


def test_noise_alone_is_averaged_ever_longer():
    found = rates(normal(0, 20_000, 16))
    assert 1 / 20_000 <= found[-1] < found[2000] / 5 < 1e-3


def test_skewed_noise_is_not_taken_for_lag():
    assert rates(normal(0, 20_000, 16) ** 4)[2000:].max() < 0.05


def test_a_sample_is_evenly_spaced_over_all_parts():
    parts = jnp.arange(8.0), jnp.arange(8.0, 32).reshape(4, 6)
    assert rate.sample(parts).tolist() == list(range(1, 32, 2))
    assert rate.sample([jnp.ones(3)]).tolist() == [1] * 3 + [0] * 13
