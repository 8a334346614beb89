"""Markers with ``index=``."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import compjax
from tests.helpers import assert_close, cpu_mesh, normal, pick, replay, settle, values
from tests.test_devices import put

SIZE = 4


def rows(w, batch, marker=compjax.mean):
    x, ids, *where = batch
    return marker(
        w * x, 1, where=where[0] if where else None, index=ids, size=SIZE, name="rows"
    )


def loss(w, batch, marker=compjax.mean):
    return jnp.mean(
        jnp.prod(jnp.stack(jax.tree.leaves(rows(w, batch, marker))), 0) ** 2
    )


def visit(*steps, **options):
    """The state after steps of (values, ids)."""
    x, ids = map(np.array, zip(*steps, strict=True))
    return replay(loss, 1.0, (np.float32(x[..., None]), ids), **options)[2]


def visits(state):
    return state.tables[0].memory[..., 0].tolist()


def test_duplicate_ids_pool():
    state = visit(([1, 3, 5], [2, 2, 0]))
    assert values(state)[0].tolist() == [5, 0, 2, 0]
    assert visits(state) == [1, 0, 1, 0]


def test_bad_ids_are_reported_and_change_no_row():
    state = visit(([1, 2], [0, 3]), ([7, 8], [4, -1]))
    assert values(state)[0].tolist() == [1, 0, 0, 2]
    assert state.tables[0].bad_ids == 2
    assert "rows: 2 ids out of range" in compjax.summary(state)


def test_a_first_visit_takes_the_observation():
    state = visit(*[([2, 0], [0, 3])] * 20, ([4, 4], [0, 1]), rate=0.1)
    assert_close(values(state)[0][:2], np.array([2.2, 4]))


def test_a_bad_batch_changes_no_row():
    state = visit(([1, 2], [0, 1]), ([np.inf, 5], [0, 1]))
    assert (values(state)[0].tolist(), state.skipped) == ([1, 2, 0, 0], 1)


def test_a_padded_row_may_have_any_id():
    batch = (
        np.float32([[[1], [np.nan], [9]]]),
        np.array([[0, 0, -1]]),
        np.array([[[1], [0], [0]]], bool),
    )
    state = replay(loss, 1.0, batch)[2]
    assert (values(state)[0].tolist(), state.tables[0].bad_ids, state.skipped) == (
        [1, 0, 0, 0],
        0,
        0,
    )


@pytest.mark.parametrize("marker", [compjax.mean, compjax.logmeanexp, compjax.moments])
@pytest.mark.parametrize("batch_size", [6, 300])
@settings(max_examples=2)
@given(seed=st.integers(0, 1000))
def test_a_row_holds_the_statistic_of_all_that_it_saw(marker, batch_size, seed):
    rng, x = np.random.default_rng(seed), normal(seed, 5, batch_size, 3)
    ids, where = rng.integers(SIZE, size=x.shape[:2]), rng.random(x.shape) < 0.6
    state = replay(
        functools.partial(loss, marker=marker), 1.0, (x, ids, where), rate=1e-6
    )[2]
    expected = jax.vmap(lambda row: marker(x, where=where & (ids == row)[..., None]))(
        jnp.arange(SIZE)
    )
    assert_close(values(state), [expected], atol=1e-5)


@pytest.mark.parametrize("marker", [compjax.mean, compjax.logmeanexp, compjax.moments])
def test_the_settled_gradient_is_the_full_data_gradient(marker):
    x, objective = 1 + normal(0, SIZE, 3), functools.partial(loss, marker=marker)
    batches = x.T.reshape(6, 2, 1), jnp.tile(jnp.arange(SIZE).reshape(2, 2), (3, 1))
    _, grads, _ = settle(objective, 0.7, batches, passes=2000)
    assert_close(grads, jax.grad(objective)(0.7, (x, jnp.arange(SIZE))), rtol=2e-3)


STREAM = normal(0, 5, 4, 3), np.random.default_rng(0).integers(SIZE, size=(5, 4))


def per_example(w, batch, axis_name=None):
    x, ids = batch
    return compjax.mean(w * x, -1, index=ids, size=SIZE, axis_name=axis_name) ** 2


WRAPPED = {
    "jit and checkpoint": jax.jit(jax.checkpoint(per_example)),
    "vmap over rows": jax.vmap(per_example, (None, 0)),
    "vmap over columns": lambda w, b: jax.vmap(per_example, (0, None))(
        w * jnp.ones(1), b
    ),
    "scan": lambda w, b: lax.map(lambda w: per_example(w, b), w * jnp.ones(2)),
    "cond": lambda w, b: lax.cond(
        w > 0, per_example, lambda w, b: per_example(2.0, b), w, b
    ),
    "shard_map": lambda w, b: jax.shard_map(
        functools.partial(per_example, axis_name="data"),
        mesh=cpu_mesh(2),
        in_specs=(P(), P("data")),
        out_specs=P("data"),
    )(w, b),
}


@functools.cache
def plain_run():
    return replay(loss, 1.0, STREAM)


@pytest.mark.parametrize("name", WRAPPED)
def test_under_higher_order_functions(name):
    found = replay(lambda w, batch: jnp.mean(WRAPPED[name](w, batch)), 1.0, STREAM)
    assert_close(found[:2], plain_run()[:2], rtol=1e-4)
    assert sum(table.memory.any() for table in found[2].tables) == 1


@pytest.mark.parametrize(
    "way", ["automatic", "explicit", "shard_map", "unchecked", "pmap"]
)
def test_devices_gather_rows_and_never_average_them(way):
    mesh = cpu_mesh(4, kind=AxisType.Explicit if way == "explicit" else AxisType.Auto)
    named = way not in ("automatic", "explicit")
    estimator = compjax.gradient_estimator(loss, axis_name="data" if named else None)
    step, state = estimator.value_and_grad, estimator.init(1.0, pick(STREAM, 0))
    if way == "pmap":
        mapped = jax.pmap(step, "data", in_axes=(None, 0, None), backend="cpu")
        for k in range(5):
            *results, state = pick(
                jax.device_get(
                    mapped(1.0, pick(STREAM, (k, slice(None), None)), state)
                ),
                0,
            )
    else:
        if named:
            specs = {"in_specs": (P(), P("data"), P()), "out_specs": P()}
            step = jax.shard_map(step, mesh=mesh, check_vma=way == "shard_map", **specs)
        batches = [put(pick(STREAM, k), mesh, "data") for k in range(5)]
        with jax.set_mesh(mesh):
            for batch in batches:
                *results, state = jax.jit(step)(1.0, batch, state)
    *expected, expected_state = plain_run()
    assert_close(
        jax.device_get((results, state)),
        (pick(expected, -1), expected_state),
        rtol=1e-4,
    )


def test_a_donated_step_does_not_copy_the_table():
    def ranking(w, ids):
        return compjax.losses.average_precision(w * ids, ids % 2, index=ids, size=10**7)

    estimator, ids = compjax.gradient_estimator(ranking), jnp.arange(8)
    state = jax.eval_shape(estimator.init, 1.0, ids)
    step = jax.jit(estimator.value_and_grad, donate_argnums=2)
    memory = step.lower(1.0, ids, state).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**5
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 10**5


@pytest.mark.parametrize(
    ("noise", "drift", "low", "high"),
    [(1, 0, 0, 0.15), (0.1, 1, 0.95, 1), (100, 100, 0.33, 0.7)],
)
def test_the_rate_follows_drift_unless_observations_are_too_noisy(
    noise, drift, low, high
):
    x = 10 + noise * normal(0, 400, SIZE, 2) + drift * normal(1, 400, SIZE, 1)
    state = replay(loss, 1.0, (x, np.tile(np.arange(SIZE), (400, 1))))[2]
    assert low < state.tables[0].current_rate <= high


@pytest.mark.parametrize("size", [SIZE + 2, 5000])
def test_restore_grows_a_table_and_does_not_shrink_one(size):
    def larger(w, batch):
        return jnp.mean(
            compjax.mean(w * batch[0], 1, index=batch[1], size=size, name="rows") ** 2
        )

    old, batch = (
        visit(([1, 3], [2, 0])),
        (jnp.full((2, 1), 5.0), jnp.array([2, size - 1])),
    )
    estimator = compjax.gradient_estimator(larger)
    state = compjax.restore(old, estimator.init(1.0, batch))
    state = estimator.value_and_grad(1.0, batch, state)[2]
    assert values(state)[0].tolist() == [3, 0, 3, *[0] * (size - 4), 5]
    with pytest.raises(ValueError, match="saved with shape"):
        compjax.restore(state, old)


def test_with_estimates_reads_rows():
    frozen = compjax.with_estimates(rows, visit(([1, 3], [2, 0])))
    found = frozen(1.0, (jnp.ones((4, 9)), jnp.array([0, 2, 1, -1])))
    np.testing.assert_array_equal(found, [3, 1, 0, np.nan])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"index": np.arange(2)}, "both index="),
        ({"size": 4}, "both index="),
        ({"index": np.arange(2), "size": 0}, "from 1 to"),
        ({"index": np.arange(2), "size": 2**31}, "from 1 to"),
        ({"index": np.arange(3), "size": 4}, "one integer for each row"),
        ({"index": np.zeros(2), "size": 4}, "one integer for each row"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        compjax.mean(jnp.ones((2, 3)), 1, **options)


def test_the_exact_passes_refuse_a_table():
    with pytest.raises(ValueError, match="pairs across batches"):
        compjax.evaluate(loss, 1.0, [pick(STREAM, 0)])
