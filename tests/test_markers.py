"""Outside a transformation, a marker is the ordinary statistic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

import compjax
from tests.helpers import STANDARD_X, X, assert_close, normal

REDUCTIONS = [compjax.mean, compjax.logmeanexp, compjax.moments]


@given(
    seed=st.integers(0, 1000),
    axis=st.sampled_from([None, 0, -1, (0, 2), (2, 0, 1), ()]),
    mask_shape=st.sampled_from([None, (4, 3, 2), (4, 1, 1), (2,)]),
    keepdims=st.booleans(),
)
def test_markers_agree_with_numpy(seed, axis, mask_shape, keepdims):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(4, 3, 2)).astype(np.float32)
    where = None if mask_shape is None else rng.random(mask_shape) < 0.6
    selected = np.broadcast_to(True if where is None else where, x.shape)

    def average(values, keepdims=keepdims):
        count = selected.sum(axis, keepdims=keepdims)
        return (values * selected).sum(axis, keepdims=keepdims) / np.maximum(count, 1)

    options = {"where": where, "keepdims": keepdims}
    variance = average((x - average(x, True)) ** 2)
    exponential = average(np.exp(x))
    assert compjax.mean(x, axis, **options).shape == np.shape(average(x))
    assert_close(compjax.mean(x, axis, **options), average(x))
    assert_close(compjax.moments(x, axis, **options), (average(x), variance))
    assert_close(
        compjax.logmeanexp(x, axis, **options),
        np.log(np.where(exponential > 0, exponential, 1)),
    )


@pytest.mark.parametrize(
    "dtype", [bool, "int8", "int32", "bfloat16", "float16", "complex64"]
)
def test_mean_has_the_type_of_jnp_mean(dtype):
    x = jnp.asarray(X).astype(dtype)
    assert compjax.mean(x).dtype == jnp.mean(x).dtype
    assert compjax.mean(x) == jnp.mean(x)


def test_complex_moments():
    z = normal(0, 6, 2) + 1j * normal(1, 6, 2)
    assert_close(compjax.moments(z, 0), (np.mean(z, 0), np.var(z, 0)))


def test_standardize():
    assert_close(compjax.standardize(X, 0, epsilon=0), STANDARD_X)
    x = normal(0, 5, 3, 2)
    assert_close(
        compjax.standardize(x, (0, 1)), jax.nn.standardize(x, (0, 1)), atol=1e-5
    )


@pytest.mark.parametrize("pad", [0, 1e30, np.nan, np.inf])
def test_padding_changes_nothing(pad):
    x, where = jnp.array([1, 2, 3, pad], float), jnp.arange(4) < 3
    assert_close(compjax.moments(x, where=where), (2, 2 / 3))

    def loss(x, where):
        z = compjax.standardize(x, 0, where=where)
        return compjax.logmeanexp(z, where=where) + sum(compjax.moments(x, where=where))

    grads = jax.grad(loss)(x, where)
    assert grads[3] == 0
    assert_close(grads[:3], jax.grad(loss)(x[:3], None))


def test_zero_is_a_value():
    assert compjax.mean(jnp.array([0, 2, 5]), where=jnp.array([1, 1, 0])) == 1


@pytest.mark.parametrize("marker", REDUCTIONS)
def test_nothing_selected_gives_zero(marker):
    def total(x, where):
        return sum(jax.tree.leaves(marker(x, where=where)))

    assert_close(jax.value_and_grad(total)(X, X < 0), (0, np.zeros(4)))
    assert total(X[:0], None) == 0


def test_a_large_offset_does_not_cancel_the_variance():
    assert compjax.moments(10_000 + jnp.arange(4.0))[1] == 1.25


def test_half_precision_statistics_are_float32():
    x = jnp.array([-300, 300], jnp.float16)
    variance, output = compjax.moments(x)[1], compjax.standardize(x, 0)
    assert (variance, variance.dtype) == (90_000, jnp.float32)
    assert (output.tolist(), output.dtype) == ([-1, 1], jnp.float16)


@pytest.mark.parametrize("x", [[100, 99], [-1000, -1001], [0, -np.inf]])
def test_logmeanexp_has_no_range_limit(x):
    value, grads = jax.value_and_grad(compjax.logmeanexp)(jnp.array(x, float))
    assert_close(value, scipy.special.logsumexp(x, b=0.5))
    assert_close(grads, scipy.special.softmax(x))


def test_track_returns_its_statistic():
    assert_close(compjax.track(X, 3), X)
    assert_close(compjax.track(X, jnp.array([1, 0, 2, 0])), np.array([1, 0, 3, 0]))


def test_jax_transformations_work_on_a_marked_loss():
    def loss(x, mean=compjax.mean, standardize=compjax.standardize):
        return mean(jnp.sin(standardize(x, 0)) * x) ** 2

    def plain(x):
        return loss(x, jnp.mean, jax.nn.standardize)

    xs = normal(0, 3, 5)
    for transform in (
        jax.jit,
        jax.grad,
        jax.hessian,
        jax.checkpoint,
        lambda f: lambda x: jax.jvp(f, (x,), (x**2,)),
        lambda f: lambda x: jax.vmap(jax.grad(f), 1)(jnp.outer(x, xs[1])),
    ):
        assert_close(
            jax.jit(transform(loss))(xs[0]), jax.jit(transform(plain))(xs[0]), atol=1e-4
        )
    check_grads(jax.jit(lambda x: compjax.logmeanexp(x, where=xs[1] > 0)), (xs[0],), 2)


@pytest.mark.parametrize("marker", REDUCTIONS)
@pytest.mark.parametrize("masked", [False, True])
def test_axis_name_pools_by_count(marker, masked):
    x = normal(0, 3, 4, 2) - 200
    where = (jnp.arange(12).reshape(3, 4, 1) < 5) if masked else None
    pooled = jax.vmap(
        lambda x, where: marker(x, 0, where=where, axis_name="i"),
        axis_name="i",
        out_axes=None,
    )
    assert_close(pooled(x, where), marker(x, (0, 1), where=where), rtol=1e-4)


def test_compose_nests_means():
    loss = compjax.compose(
        [
            lambda w, _, x: {"first": w * x},
            lambda w, inner, x: (w * x - inner["first"]) ** 2,
            lambda w, inner, x: jnp.sqrt(inner),
        ]
    )
    assert_close(loss(2.0, X), 2 * X.std())
