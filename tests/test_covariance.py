"""`covariance`, against NumPy and against `jax.grad` on the full data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import compjax
from tests.helpers import (
    assert_close,
    assert_settles,
    cpu_mesh,
    normal,
    replay,
    settle,
    split,
    values,
)
from tests.test_devices import put

A, B, REAL = 100 + normal(0, 12, 3), normal(1, 12, 2), np.arange(12) % 3 != 1


def oracle(x, y):
    x, y = np.asarray(x, float), np.asarray(y, float)
    matrix = np.cov(x.T, y.T, bias=True)[: x.shape[1], x.shape[1] :]
    return compjax.Covariance(matrix, x.mean(0), x.var(0), y.mean(0), y.var(0))


@settings(max_examples=8)
@given(real=st.lists(st.booleans(), min_size=12, max_size=12).filter(any))
def test_the_value_is_numpys_whatever_the_padding(real):
    real = np.array(real)
    found = compjax.covariance(jnp.where(real[:, None], A, jnp.nan), B, where=real)
    assert_close(found, oracle(A[real], B[real]), atol=1e-4)


def test_shapes_and_correlations():
    assert_close(compjax.covariance(A).correlation(), np.corrcoef(A.T), atol=1e-4)
    pearson = compjax.covariance(B[:, 0], B[:, 1]).correlation()
    assert_close(pearson, np.corrcoef(B.T)[0, 1])
    found = compjax.covariance(A.reshape(6, 2, 3), B[:6].astype(jnp.bfloat16))
    assert (found.matrix.shape, found.mean_y.dtype) == ((2, 3, 2), jnp.float32)
    assert not any(map(np.any, compjax.covariance(A, where=np.zeros(12, bool))))


@pytest.mark.parametrize("size", [1, 4])
def test_batches_pool_to_the_full_data_statistic(size):
    def total(w, batch):
        return compjax.covariance(w * batch[0], batch[1], where=batch[2]).matrix.sum()

    state = settle(total, 1.0, split((A, B, REAL), size), passes=1)[2]
    assert_close(values(state), [oracle(A[REAL], B[REAL])], atol=1e-4)


def loss(w, batch, axis_name=None):
    """The covariance meets the rows again, so its adjoints matter."""
    x, real = batch
    z = jnp.tanh(x @ w)
    found = compjax.covariance(z, x, where=real, epsilon=0.1, axis_name=axis_name)
    errors = (z - found.mean_x) @ found.correlation(0.1) - x**2
    return compjax.mean(errors**2, axis_name=axis_name)


W = jnp.eye(2) + normal(2, 2, 2) / 2


@pytest.mark.parametrize("real", [None, REAL])
def test_the_settled_gradient_is_the_full_data_gradient(real):
    assert_settles(loss, W, (B, real), 1)


def test_lanes_and_scans_have_an_estimate_each():
    def stacked(w, batch):
        return jax.lax.map(jax.vmap(lambda w: loss(w, batch)), w).sum()

    w = jnp.stack([W, -W, 2 * W, W.T]).reshape(2, 2, 2, 2)
    assert_settles(stacked, w, (B, REAL), 3)


def test_the_exact_passes():
    batches = [(B[:5], REAL[:5]), (B[5:], REAL[5:])]
    expected = jax.value_and_grad(loss)(W, (B, REAL))
    assert_close(compjax.exact_value_and_grad(loss, W, batches), expected, atol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_devices(kind):
    mesh, named = cpu_mesh(4, kind=kind), kind == AxisType.Auto
    estimator = compjax.gradient_estimator(
        loss, rate=1, axis_name="data" if named else None
    )
    step, state = estimator.value_and_grad, estimator.init(W, (B, REAL))
    if named:
        step = jax.shard_map(
            step, mesh=mesh, in_specs=(P(), P("data"), P()), out_specs=P()
        )
    batch = put((B, REAL), mesh, "data")
    with jax.set_mesh(mesh):
        found = jax.device_get(jax.jit(step)(W, batch, state)[:2])
    assert_close(found, jax.value_and_grad(loss)(W, (B, REAL)), atol=1e-5)


@pytest.mark.parametrize("marker", ["covariance", "track"])
def test_the_logarithm_of_a_wide_matrix_starts_calmly(marker):
    def volume(w, x):
        z = w * x
        if marker == "track":
            return jnp.linalg.slogdet(compjax.track(z.T @ z / len(z), len(z)))[1]
        return jnp.linalg.slogdet(compjax.covariance(z).matrix)[1]

    _, grads, _ = replay(volume, 1.0, normal(0, 300, 1, 24))
    assert 48 < np.abs(grads).max() < 4 * 48  # The true gradient is 48.


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((A, B.T), {}, "same rows on axis 0"),
        ((1.0,), {}, "same rows on axis 0"),
        ((1j * A,), {}, "real arrays"),
        ((A,), {"where": A > 0}, "selects whole rows"),
        ((A,), {"where": 1.0 * REAL}, "must be boolean"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compjax.covariance(*arguments, **options)
