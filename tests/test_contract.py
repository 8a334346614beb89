"""What every transformation must do, whatever its loss and its options."""

import pickle
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import compjax
from tests.helpers import assert_close, normal, pick, stepper, train


def no_marker(params, x):
    return jnp.mean((x @ params["w"] + params["b"] - 1) ** 2)


def one_marker(params, x):
    return (compjax.mean(x @ params["w"] + params["b"]) - 1) ** 2


def all_markers(params, x):
    h = compjax.standardize(x * params["w"], 0, epsilon=0.1, name="h") + params["b"]
    tail = compjax.logmeanexp(h, where=x > 0)
    return tail**2 + compjax.mean(h) * compjax.track(h.T @ h / len(h), len(h)).sum()


def table(params, x):
    scores, ids = x @ params["w"], (x[:, 1] > 0) + 2 * (jnp.arange(len(x)) % 3)
    return compjax.losses.partial_auc(scores, x[:, 0] > 0, 9.0, index=ids, size=6)


PARAMS = {"w": jnp.array([1.0, -0.5]), "b": jnp.float32(0.2)}
BATCHES = normal(0, 6, 4, 2)


def with_adam(loss, **options):
    def build(example=BATCHES[0]):
        head = compjax.compositional_grad(loss, example, **options)
        return optax.chain(head, optax.adam(0.1))

    return build


OPTIMISERS = {
    "no marker": with_adam(no_marker),
    "one marker": with_adam(one_marker, warmup_steps=0),
    "all markers": with_adam(all_markers, warmup_steps=1),
    "table": with_adam(table),
    "fixed rates and aux": with_adam(
        lambda p, x: (one_marker(p, x), {"top": x.max(), "rows": len(x), "one": 1.0}),
        rate=0.3,
        warmup_steps=0,
        adjoint_rate=optax.linear_schedule(1.0, 0.1, 4),
        has_aux=True,
    ),
    "mcsgd": lambda example=BATCHES[0]: compjax.mcsgd(all_markers, example, 0.01),
}


@pytest.fixture(params=OPTIMISERS)
def build(request):
    return OPTIMISERS[request.param]


def loop(step, carry, batches):
    for batch in batches:
        carry, _ = step(carry, batch)
    return carry


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def test_eager_jit_and_scan_agree_with_one_trace_and_donation(build):
    tx = build()
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(stepper(tx), n=1), donate_argnums=0)
    start = jax.tree.map(jnp.array, PARAMS), tx.init(PARAMS)
    jitted = loop(step, start, BATCHES[:3])
    assert start[1][0].counters.is_deleted()
    assert not np.allclose(jitted[0]["w"], PARAMS["w"])
    eager = loop(stepper(tx), (PARAMS, tx.init(PARAMS)), BATCHES[:3])
    assert_close(jitted, eager, atol=1e-4)
    assert_close(jitted, train(tx, PARAMS, BATCHES[:3]), atol=1e-4)


def test_vmap_over_seeds(build):
    streams = jnp.stack([BATCHES, normal(1, *BATCHES.shape)])
    lanes = jax.vmap(lambda batches: train(build(), PARAMS, batches))(streams)
    assert_close(pick(lanes, 1), train(build(), PARAMS, streams[1]), atol=1e-4)


def test_vmap_over_rates():
    def run(rate):
        return train(
            with_adam(all_markers, rate=rate, warmup_steps=0)(), PARAMS, BATCHES
        )

    lanes = jax.vmap(run)(jnp.array([1.0, 0.3]))
    assert_close(pick(lanes, 1), run(0.3), atol=1e-4)
    assert not np.allclose(*lanes[0]["w"], atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "x64"),
    [("float64", True), ("float32", True), ("float32", False), ("bfloat16", False)],
)
def test_the_state_keeps_its_types(build, dtype, x64):
    with jax.enable_x64(x64):
        params, batch = cast((PARAMS, BATCHES[0]), dtype)
        tx = build(jax.ShapeDtypeStruct((7, 2), dtype))
        state = tx.init(params)
        updates, new = jax.eval_shape(tx.update, None, state, params, batch=batch)
        assert jax.eval_shape(lambda: state[0]) == new[0]
        chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
    wide = "float64" if dtype == "float64" else "float32"
    assert {x.dtype.name for x in jax.tree.leaves(new[0].estimates)} <= {wide, "int32"}
    assert all(x.size for x in jax.tree.leaves(state))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-4), ("bfloat16", 0.1)])
def test_other_precisions_give_the_same_parameters(build, dtype, tolerance):
    expected, _ = train(build(), PARAMS, BATCHES)
    with jax.enable_x64(dtype == "float64"):
        params, batches = cast((PARAMS, BATCHES), dtype)
        found = cast(train(build(batches[0]), params, batches)[0], "float32")
    assert_close(found, expected, atol=tolerance)


def test_strict_promotion_is_enough():
    def loss(w, x):
        z = compjax.standardize(w * x, 0, where=x > 0)
        return compjax.logmeanexp(z) * compjax.mean(z) * compjax.track(z[0, 0], len(z))

    tx = compjax.compositional_grad(loss, BATCHES[0])
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        grads, _ = jax.eval_shape(tx.update, None, tx.init(1.0), 1.0, batch=BATCHES[0])
    assert grads.dtype == jnp.float32


def test_optax_tree_utilities(build):
    tx = build()
    state = tx.init(PARAMS)
    ones = optax.tree_map_params(tx, jnp.ones_like, state)
    chex.assert_trees_all_equal(ones[0], state[0])
    assert jax.tree.structure(ones) == jax.tree.structure(state)
    assert optax.tree.get(state, "count") == 0
    for key in ("rate", "learning_rate", "scale", "trace", "step"):
        assert optax.tree.get(state, key) is None


def test_pickle(build):
    state = build().init(PARAMS)
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(state)), state)


def resume(folder):
    """Three more steps for each optimiser saved in ``folder``."""
    for name, build in OPTIMISERS.items():
        tx = build()
        with ocp.StandardCheckpointer() as checkpointer:
            carry = checkpointer.restore(f"{folder}/{name}", (PARAMS, tx.init(PARAMS)))
            carry = loop(jax.jit(stepper(tx)), carry, BATCHES[3:])
            checkpointer.save(f"{folder}/{name} resumed", carry)


@pytest.mark.slow
def test_resuming_in_a_new_process_is_bit_identical(tmp_path, pytestconfig):
    expected = {}
    with ocp.StandardCheckpointer() as checkpointer:
        for name, build in OPTIMISERS.items():
            tx = build()
            step = jax.jit(stepper(tx))
            carry = loop(step, (PARAMS, tx.init(PARAMS)), BATCHES[:3])
            checkpointer.save(tmp_path / name, carry)
            expected[name] = loop(step, carry, BATCHES[3:])
        checkpointer.wait_until_finished()
        code = f"import conftest, {__name__} as t; t.resume({str(tmp_path)!r})"
        subprocess.run(
            [sys.executable, "-c", code], check=True, cwd=pytestconfig.rootpath
        )
        for name, carry in expected.items():
            found = checkpointer.restore(tmp_path / f"{name} resumed", carry)
            chex.assert_trees_all_equal(found, carry)
