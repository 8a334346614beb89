"""`mark`, against `jax.grad` on all the data."""

import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import compjax
from tests import programs, third_party
from tests.helpers import X, assert_close, cpu_mesh, normal, pick, replay, settle, split

W, DATA = jnp.eye(4) + normal(1, 4, 4) / 4, normal(2, 12, 4)


def gap(w, x):
    return (jnp.mean(w * x) - 6) ** 2


def keys(loss, params, batch, **options):
    estimator = compjax.gradient_estimator(loss, **options)
    return list(jax.eval_shape(estimator.init, params, batch).estimates.by_key)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", third_party.RIGHT)
def test_other_peoples_functions_settle_on_the_full_data_gradient(name):
    loss, w, data = third_party.RIGHT[name], third_party.W, third_party.DATA
    expected = jax.jit(jax.grad(loss))(w, data)
    found = settle(compjax.mark(loss), w, split(data, 2), passes=20)[1]
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", third_party.REFUSED)
def test_other_peoples_functions_that_are_refused(name):
    loss, reason = third_party.REFUSED[name]
    with pytest.raises(
        ValueError, match=rf"(?=.*{reason}).*third_party.py:\d+.*per_batch"
    ):
        keys(compjax.mark(loss), third_party.W, pick(third_party.DATA, slice(2)))


def test_the_docs_list_those_functions():
    text = (Path(__file__).parent.parent / "docs/mark.md").read_text()
    for name in third_party.RIGHT | third_party.REFUSED:
        assert f"`{name.split(',')[0]}`" in text


def steps(*pools, **sizes):
    functions = [step for pool in pools for step in pool.values()]
    calls = st.sampled_from(list(programs.CALLS))
    return st.lists(st.tuples(st.sampled_from(functions), calls), **sizes)


@settings(max_examples=12)
@given(
    means=steps(programs.MEANS, min_size=1, max_size=2),
    others=steps(programs.ROW_WISE, max_size=3),
    rows=st.sampled_from([1, 2, 3]),
    data=st.data(),
)
def test_random_programs_are_right(means, others, rows, data):
    loss = programs.program(data.draw(st.permutations(means + others)))
    found = compjax.exact_value_and_grad(compjax.mark(loss), W, list(split(DATA, rows)))
    assert_close(found, jax.jit(jax.value_and_grad(loss))(W, DATA), atol=2e-4)


@settings(max_examples=40)
@given(chosen=steps(programs.ROW_WISE, max_size=6), rows=st.sampled_from([1, 2, 4]))
def test_random_programs_that_work_row_by_row_are_never_refused(chosen, rows):
    loss = programs.program(chosen)
    assert keys(loss, W, DATA[:rows]) == []
    assert keys(compjax.mark(loss), W, DATA[:rows]) == ["mean#0"]


@pytest.mark.parametrize("call", programs.CALLS)
def test_no_step_that_works_row_by_row_is_refused(call):
    loss = programs.program([(step, call) for step in programs.ROW_WISE.values()])
    assert keys(compjax.mark(loss), W, DATA[:1]) == ["mean#0"]


@pytest.mark.parametrize("name", programs.MIXING)
@settings(max_examples=2)
@given(
    others=steps(programs.ROW_WISE, programs.MEANS, max_size=2),
    rows=st.sampled_from([2, 1]),
    data=st.data(),
)
def test_random_programs_that_mix_rows_are_refused(name, others, rows, data):
    chosen = data.draw(st.permutations([(programs.MIXING[name], "jit"), *others]))
    with pytest.raises(ValueError, match=r"programs.py:\d+.*per_batch"):
        keys(compjax.mark(programs.program(chosen)), W, DATA[:rows])


def test_outside_a_transformation_it_is_the_loss():
    def loss(w, x):
        return jnp.var(w * x, ddof=1) + jnp.median(x)

    assert jax.jit(compjax.mark(loss))(1.0, X) == jax.jit(loss)(1.0, X)


@pytest.mark.parametrize(
    "wrap",
    [
        compjax.mark,
        lambda f: jax.jit(compjax.mark(f)),
        lambda f: compjax.mark(compjax.mark(f)),
        lambda f: pickle.loads(pickle.dumps(compjax.mark(f))),
        lambda f: lambda w, x: compjax.mark(f, -1)(w, x[None]),
    ],
)
def test_at_batch_one_however_it_is_wrapped(wrap):
    loss = wrap(gap)
    assert loss(1.0, X) == 9  # A trace from outside must not be reused.
    assert_close(settle(loss, 1.0, split(X, 1))[:2], (9, -18), rtol=1e-3)


def test_per_batch_is_left_alone_beside_what_is_marked():
    def loss(w, x):
        return gap(w, x) + compjax.per_batch(lambda z: z.max() * z.mean() / len(z))(
            w * x
        )

    expected = -18 + np.mean([2 * 2 * 1.5 / 2, 2 * 6 * 4.5 / 2])
    assert_close(settle(compjax.mark(loss), 1.0, split(X, 2))[1], expected, rtol=1e-3)


def test_a_rare_mask_that_is_counted_in_integers():
    x, mask = normal(0, 40), np.arange(40) % 13 == 0

    def loss(w, batch):
        x, mask = batch
        return (jnp.where(mask, w * x, 0).sum() / jnp.maximum(mask.sum(), 1) - 1) ** 2

    found = settle(compjax.mark(loss), 1.0, split((x, mask), 1), passes=1000)[:2]
    assert_close(found, jax.value_and_grad(loss)(1.0, (x, mask)), rtol=5e-3)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_sums_in_half_precision_do_not_overflow(dtype):
    def loss(w, x):
        z = (w * x).astype(dtype)
        return jnp.float32((100 * z).sum() / z.sum() + z.mean())

    value, grads, _ = settle(compjax.mark(loss), 1.0, split(X, 2), passes=100)
    assert_close((value, grads), (103, 3), rtol=0.05)


def test_sums_keep_the_batchs_scale_and_type():
    def loss(w, x):
        aux = len(x), (x > 0).sum(), jax.nn.softmax(0 * x), x.max(), jnp.sort(-x)
        return jnp.sum((w * x) ** 2), aux

    found = replay(compjax.mark(loss), 1.0, X[None], has_aux=True, rate=1)[:2]
    expected = jax.jit(jax.value_and_grad(loss, has_aux=True))(1.0, X)
    assert_close(pick(found, 0), expected)
    assert found[0][1][1].dtype == jnp.int32


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: (jnp.sum(w * x) - 6) ** 2,
        lambda w, x: jnp.sum(w * x) + w**2,
        lambda w, x: jnp.mean(w * x) + w**2 / len(x),
        lambda w, x: jnp.tanh(jnp.sum(w * x) / 20),
        lambda w, x: jax.nn.logsumexp(w * x) ** 2,
    ],
)
def test_a_loss_that_depends_on_the_number_of_rows_needs_it(loss):
    line = loss.__code__.co_firstlineno
    with pytest.raises(ValueError, match=rf"test_mark.py:{line}.*size="):
        keys(compjax.mark(loss), 1.0, X[:2])
    expected = jax.value_and_grad(loss)(1.0, X)
    found = settle(compjax.mark(loss, size=4), 1.0, split(X, 2))[1]
    assert_close(found, expected[1], rtol=2e-3)
    found = compjax.exact_value_and_grad(compjax.mark(loss), 1.0, [X[:3], X[3:]])
    assert_close(found, expected)


@pytest.mark.parametrize("size", [None, 12])
def test_aux_that_no_marker_gives_is_the_batchs_own(size):
    def loss(w, x):
        z = jax.nn.standardize(x @ w, 0)[:, 0]
        top = z.max()
        aux = jnp.median(z), jnp.quantile(z, 0.25), (z[:, None] > x[:, 0]).mean(), top
        aux += jnp.log1p((z**2).sum()), z.sum() + w.sum(), (z**2).sum() > 20
        return jnp.log(jnp.exp(z - top).mean()) + top, aux

    marked = compjax.mark(loss, size=size)
    found = replay(marked, W, DATA[None, :5], has_aux=True, rate=1)[0]
    assert_close(pick(found, 0), jax.jit(loss)(W, DATA[:5]), atol=1e-5)


def test_a_later_batch_may_have_another_size():
    def loss(w, x):
        return (jnp.sum(w * x / len(x)) - 6) ** 2

    estimator = compjax.gradient_estimator(compjax.mark(loss))
    state = estimator.init(1.0, X)
    for batch in (X[:3], X[3:]):
        value, _, state = estimator.value_and_grad(1.0, batch, state)
    assert_close(value, 9)


def test_a_ready_loss_with_a_table_stays_and_the_rest_is_marked():
    def loss(w, batch):
        x, ids = batch
        scores = jax.nn.sigmoid(jax.nn.standardize(w * x))
        return compjax.losses.average_precision(scores, x > 2, index=ids, size=4)

    batch = X, jnp.arange(4)
    assert keys(compjax.mark(loss), 1.0, batch) == ["moments#0", "mean#0", "mean#1"]
    assert_close(
        replay(compjax.mark(loss), 1.0, split(batch, 4))[0][0], loss(1.0, batch)
    )
    with pytest.raises(ValueError, match="unmarked"):
        keys(loss, 1.0, batch)


def test_keys_state_and_settings_in_the_batch():
    def loss(w, batch):
        rows = jax.vmap(jax.random.fold_in, (None, 0))(
            batch["key"], jnp.arange(len(batch["x"]))
        )
        noise = jax.vmap(jax.random.normal)(rows)
        return batch["scale"] * gap(w, batch["x"] + batch["state"].sum() * noise)

    batches = {"x": split(X, 2), "state": jnp.zeros((2, 2)), "scale": jnp.ones(2) / 2}
    batches["key"] = jax.random.split(jax.random.PRNGKey(0))
    axes = {"x": 0, "state": None, "scale": 0, "key": None}
    assert_close(settle(compjax.mark(loss, axes), 1.0, batches)[1], -9, rtol=1e-3)


@pytest.mark.parametrize("way", ["auto", "explicit", "around", "inside"])
def test_on_several_devices(way):
    mesh = cpu_mesh(4, kind=AxisType.Explicit if way == "explicit" else AxisType.Auto)

    def layers(w, x, axis_name=None):
        z = x @ w
        mean, square = z.mean(0), (z**2).mean(0)
        if axis_name:
            mean, square = jax.lax.pmean((mean, square), axis_name)
        value = jnp.sin((z - mean) / jnp.sqrt(square - mean**2 + 0.1)).mean()
        return jax.lax.pmean(value, axis_name) if axis_name else value

    def loss(w, x):
        if way == "inside":
            specs = {"in_specs": (P(), P("data")), "out_specs": P()}
            return jax.shard_map(lambda *args: layers(*args, "data"), **specs)(w, x)
        return layers(w, x)

    name = "data" if way == "around" else None
    estimator = compjax.gradient_estimator(compjax.mark(loss), rate=1, axis_name=name)
    step = estimator.value_and_grad
    if name:
        step = jax.shard_map(step, in_specs=(P(), P("data"), P()), out_specs=P())
    expected = jax.value_and_grad(layers)(W, DATA)
    with jax.set_mesh(mesh):
        x = jax.device_put(DATA, NamedSharding(mesh, P("data")))
        found = jax.jit(step)(np.asarray(W), x, estimator.init(np.asarray(W), x))[:2]
    assert_close(jax.device_get(found), expected, atol=1e-5)


def test_summary_shows_the_librarys_line_and_the_users():
    nn = pytest.importorskip("flax.linen")
    model = nn.Sequential([nn.Dense(3), nn.BatchNorm(False)])
    variables = model.init(jax.random.key(0), DATA)

    def loss(w, x):
        return jnp.sin(w * model.apply(variables, x, mutable=True)[0]).mean()

    state = compjax.gradient_estimator(compjax.mark(loss)).init(1.0, DATA)
    _, library, user, _ = compjax.summary(state).splitlines()
    assert re.match(r"normalization.py:\d+ +moments +\(3,\)", library)
    assert user.startswith(f"test_mark.py:{loss.__code__.co_firstlineno + 1} ")
    assert list(state.estimates.by_key) == ["moments#0", "mean#0"]


def test_a_marked_batch_norm_takes_the_steps_of_a_converted_one():
    nn = pytest.importorskip("flax.linen")
    layers = [nn.Conv(3, (2,)), nn.BatchNorm(False, momentum=0.5), nn.tanh]
    model = nn.Sequential([*layers, nn.Dense(3), nn.BatchNorm(False)])
    x = normal(0, 60, 1, 4, 2)
    variables = model.init(jax.random.key(0), x[0])

    def loss_of(model, mean):
        def loss(params, x):
            y, new = model.apply(
                {**variables, "params": params}, x, mutable="batch_stats"
            )
            return mean(jnp.sin(y)), new

        return loss

    marked = compjax.mark(loss_of(model, jnp.mean))
    converted = loss_of(compjax.linen.convert(model), compjax.mean)
    ours, theirs = (
        replay(f, variables["params"], x, has_aux=True)[:2] for f in (marked, converted)
    )
    assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_an_nnx_model_keeps_its_running_averages_moving():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.BatchNorm(1, momentum=0, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    loss = compjax.mark(lambda model, x: jnp.sin(model(x[:, None])).mean())
    grad_fn = compjax.nnx.CompositionalGrad(loss, model, X[:1])
    step = nnx.jit(lambda grad_fn, model, x: grad_fn(model, x))
    for row in split(X, 1):
        step(grad_fn, model, row)
    assert_close((model.layers[0].mean[0], model.layers[0].var[0]), (3, 3.5))
    assert model.layers[1].rngs.count[...] == 4


def test_it_adds_one_trace():
    sizes = []
    loss = compjax.mark(lambda w, x: sizes.append(len(x)) or gap(w, x))
    tx = optax.chain(compjax.compositional_grad(loss, X))
    state = tx.init(1.0)
    jax.eval_shape(tx.update, None, state, 1.0, batch=X)
    assert [n == 4 for n in sizes] == [True, False] * 2


@pytest.mark.parametrize(
    ("loss", "in_axes", "batch", "message"),
    [
        (gap, (0, 0), X, "not a prefix of the batch"),
        (gap, 1, X, r"1 for batch, of shape \(4,\)"),
        (gap, None, X, "found none"),
        (gap, 0, X[:0], "1 or more"),
        (gap, 0, (X, X[:3]), r"4 in batch\[0\], 3 in batch\[1\].*None"),
        (lambda w, x: gap(w, x.reshape(4)), 0, X, "batch size from a shape"),
        (lambda w, x: gap(w, x + X), 0, X, "batch size from a shape"),
        (lambda w, x: gap(w, x if len(x) == 4 else 2 * x), 0, X, "other steps"),
        (lambda w, x: (w * x.reshape(2, -1)).var(1).mean(), 0, X, "groups"),
        (lambda w, x: (w * x.reshape(-1, 2)).var(1).mean(), 0, X, "mixes rows"),
        (
            lambda w, x: jax.pure_callback(np.sort, jax.typeof(x), x).mean() * w,
            0,
            X,
            "may mix rows",
        ),
    ],
)
def test_bad_input(loss, in_axes, batch, message):
    with pytest.raises(ValueError, match=message):
        keys(compjax.mark(loss, in_axes), 1.0, batch)


def test_bad_arguments():
    for call in (lambda: compjax.mark(X), lambda: compjax.per_batch(X)):
        with pytest.raises(TypeError, match="function"):
            call()
    with pytest.raises(ValueError, match="number of rows"):
        compjax.mark(gap, size=0.5)
