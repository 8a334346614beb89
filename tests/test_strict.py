"""A valid step runs under JAX's debugging flags, and exports."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import compjax
from tests.helpers import X, assert_close, split, squared_gap


@pytest.mark.parametrize("wrap", [lambda f: f, compjax.mark])
def test_no_key_is_reused(wrap):
    def noisy(w, batch):
        return squared_gap(w, batch[0] + jax.random.normal(batch[1], batch[0].shape))

    def batch(seed):
        return X, jax.random.key(seed)

    loss, expected = wrap(noisy), jax.grad(noisy)(1.0, batch(0))
    with jax.debug_key_reuse(True):
        estimator = compjax.gradient_estimator(loss, rate=1)
        state = estimator.init(1.0, batch(0))
        for step in (estimator.value_and_grad, jax.jit(estimator.value_and_grad)):
            assert_close(step(1.0, batch(0), state)[1], expected)
        found = compjax.exact_value_and_grad(loss, 1.0, [batch(0), batch(0)])[1]
    assert_close(found, expected)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_table_makes_no_nan(rows):
    def loss(w, batch):
        x, ids = batch
        scores = jax.nn.sigmoid(w * x)
        return compjax.losses.average_precision(scores, x > 2, index=ids, size=4)

    estimator = compjax.gradient_estimator(loss)
    batches = list(zip(*split((X, jnp.arange(4)), rows), strict=True))
    with jax.debug_nans(True):
        state, step = estimator.init(1.0, batches[0]), jax.jit(estimator.value_and_grad)
        for batch in 2 * batches:
            assert jnp.isfinite(loss(1.0, batch))
            value, _, state = step(1.0, batch, state)
    assert jnp.isfinite(value)


@pytest.mark.parametrize(
    "loss",
    [
        squared_gap,
        lambda w, x: jnp.mean(jnp.sin(w * compjax.standardize(x, 0))),
        lambda w, x: compjax.logmeanexp(w * x, where=x > 1),
        lambda w, x: compjax.covariance(w * x, x).matrix ** 2,
        lambda w, x: compjax.track(w * x @ x / x.shape[0], x.shape[0]) ** 2,
    ],
)
def test_a_step_exports_with_a_symbolic_batch_size(loss):
    estimator = compjax.gradient_estimator(loss, warmup_steps=0)
    state = estimator.init(1.0, X)
    leaves, structure = jax.tree.flatten(state)

    @jax.jit
    def step(x, leaves):
        output = estimator.value_and_grad(1.0, x, structure.unflatten(leaves))
        return *output[:2], jax.tree.leaves(output[2])

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), X.dtype)
    exported = jax.export.export(step)(rows, leaves)
    for x in (X[:3], X[2:]):
        assert_close(exported.call(x, leaves), expected := step(x, leaves))
        leaves = expected[2]


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinox_under_strict_promotion(mode):
    eqx = pytest.importorskip("equinox")
    layer, state = eqx.nn.make_with_state(compjax.equinox.FullNorm)(1, "b", mode=mode)

    def loss(w, x):
        call = jax.vmap(layer, (0, None), (0, None), axis_name="b")
        y, new = call(w * x[:, None], state)
        return jnp.mean(y**2), new

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(compjax.evaluate(loss, 1.0, [X], has_aux=True)[0], 1)


def test_importing_a_framework_module_retraces_nothing():
    pytest.importorskip("flax.linen")
    script = (
        "import flax.linen, jax, compjax; f = jax.jit(lambda: print('traced'));"
        "f(); compjax.linen; f()"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [
        b"traced"
    ]
