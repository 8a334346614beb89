"""The whole default step, against docs/algorithm.md written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

import compjax
from tests.helpers import assert_close, replay


def loss(w, batch):
    x, y, real = batch
    mean, variance = compjax.moments(w * x, where=real, epsilon=0.1)
    z = (w * x - mean) / jnp.sqrt(variance + 0.1)
    return compjax.mean((z - y) ** 2, where=real) + compjax.mean(x + w, where=real) ** 2


def reference(w, batches):
    """Each step's loss and gradient, and the last rate."""
    a, mass, run, runs, mean, var, level, error = 1.0, *[0.0] * 7
    adjoint, trend, rms = np.zeros(2), np.zeros(3), np.zeros(3)
    for k, (x, y, real) in enumerate(zip(*batches, strict=True), 1):
        x, y, n = x[real], y[real], real.sum()
        mass += a * (n - mass)
        if (n - mass) * run < 0:
            run, runs = 0, runs + run**2
        run += n - mass
        gain = a * n / mass
        importance = (n / mass) ** (runs / (run**2 + runs) if run else 1)

        old, shift = np.array([mean, var, level]), np.mean(w * x) - mean
        mean += gain * shift
        var += gain * (np.var(w * x) - var) + gain * (1 - gain) * shift**2
        level += gain * (np.mean(x + w) - level)
        s = np.sqrt(var + 0.1)
        z = (w * x - mean) / s
        error += gain * (np.mean((z - y) ** 2) - error)

        slope = importance * 2 * (z - y) / n  # The derivative with respect to z.
        cotangent = -np.array([slope.sum(), (slope * z).sum() / 2])  # In units.
        b = max(a, 2 / (k + 1))
        own = b * np.array([1, min(gain * max(np.mean(z**2) + 0.1 / s**2, 1), 1)])
        flow = importance * ((1 - own) * adjoint + own * cotangent)
        gradient = (slope @ x + flow @ [x.mean(), 2 * np.mean(z * x)]) / s
        gradient += 2 * level * importance
        waiting = round(mass * k) < 64
        adjoint += 0 if waiting else b * (cotangent - adjoint)

        delta = (np.array([mean, var, level]) - old) / [s, s**2, 1] / a * (k > 1)
        wild = (abs(delta) > 100 * rms) & (rms > 0)
        delta = np.where(wild, np.sign(delta) * 10 * rms, delta)
        rms = np.sqrt(rms**2 + max(min(a, 0.05), 1 / k) * (delta**2 - rms**2))
        votes = delta * trend / rms**2 if k > 1 else np.zeros(3)
        trend += a * (delta - trend)
        change = np.clip([votes[:2].mean() / 2, votes[2] / 2], -0.5, 0.5).mean()
        a = 1 / (k + 1) if waiting else np.clip(a * np.exp(change), 1 / (k + 1), 1)
        yield error + level**2, 0 if waiting else gradient, a


def test_the_default_step_is_the_documented_one():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 200, 6))
    x += np.sin(np.arange(200) / 20)[:, None]
    x[120, 0] = 1000
    real = np.arange(6) < rng.integers(2, 7, size=(200, 1))
    expected = np.array(list(reference(0.7, (x, y, real))))
    with jax.enable_x64():
        losses, grads, state = jax.device_get(replay(loss, 0.7, (x, y, real)))
    assert np.ptp(expected[30:, 2]) > 0.3, "the rate has to move"
    assert_close(np.stack([losses, grads], 1), expected[:, :2], rtol=1e-3, atol=1e-4)
    assert_close(state.shared.tuner.current_rate, expected[-1, 2], rtol=1e-3)
