"""Saved states: their keys, `restore`, and the checkpoints of every format."""

import itertools
import operator
import pickle
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import compjax
from tests.checkpoints import runs
from tests.helpers import X, assert_close, normal, replay, train, values

FIXTURES = Path(runs.__file__).parent
NEEDS = {"linen": "flax.linen", "nnx": "flax.nnx", "equinox": "equinox"}
pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")


def flax():
    return pytest.importorskip("flax.serialization")


def load(folder, way):
    if way == "pickle":
        return pickle.loads((folder / "state.pickle").read_bytes())
    if way == "msgpack":
        return flax().msgpack_restore((folder / "state.msgpack").read_bytes())
    with ocp.PyTreeCheckpointer() as checkpointer:
        shapes = checkpointer.metadata(folder / "orbax").item_metadata.tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), shapes)
        return checkpointer.restore(folder / "orbax", restore_args=as_numpy)


def opened(version, name):
    """A fixture's state by way of each checkpointer, the run's step, and the record."""
    pytest.importorskip(NEEDS.get(name, "jax"))
    folder, (like, step) = FIXTURES / version / name, runs.RUNS[name]()
    state, *others = (
        compjax.restore(load(folder, way), like)
        for way in ("orbax", "pickle", "msgpack")
    )
    chex.assert_trees_all_equal(state, *others)
    assert jax.tree.structure(state) == jax.tree.structure(like)
    assert compjax.find_state(state).steps == runs.STEPS
    with np.load(folder / "expected.npz") as expected:
        return state, jax.jit(step), dict(expected)


def next_gradient(state, step):
    grads = step(state, runs.BATCHES[-1])[1]
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(grads)])


@pytest.mark.parametrize("name", [name for name in runs.RUNS if name != "ready_losses"])
def test_format_1_opens_whole(name):
    state, step, expected = opened("format1", name)
    gradient, found = expected.pop("next_gradient"), {}
    for i, estimate in enumerate(compjax.find_state(state).estimates):
        for field, x in estimate.tracker._asdict().items():
            if field in ("value", "adjoint"):
                found |= {f"{field}_{i}_{j}": part for j, part in enumerate(x)}
            elif field not in ("counts", "blank"):
                found[f"{field}_{i}"] = x
    chex.assert_trees_all_equal(found, expected)
    # The rate and the weights of masked batches follow other rules now.
    assert np.corrcoef(next_gradient(state, step), gradient)[0, 1] > 0.9


def test_format_1_of_the_losses_that_moved_to_covariance():
    state, step, old = opened("format1", "ready_losses")
    twins, invariance, *views, sharpe = values(state)
    moments = {i: (old[f"value_{i}_0"], old[f"value_{i}_1"]) for i in (0, 1, 4, 6, 8)}
    assert_close(twins[1:], (*moments[0], *moments[1]))
    assert_close(twins.correlation(1e-5), old["value_2_0"])
    for view, i in zip(views, (4, 6), strict=True):
        assert_close(view[:3], (old[f"value_{i + 1}_0"], *moments[i]))
    assert_close((invariance, sharpe), (old["value_3_0"], moments[8]))
    assert np.corrcoef(next_gradient(state, step), old["next_gradient"])[0, 1] > 0.9


def test_format_1_brings_the_parameters_and_the_optimiser_along():
    saved = load(FIXTURES / "format1/default_rate", "pickle")
    state = compjax.restore(saved, runs.RUNS["default_rate"]()[0])
    fields = operator.attrgetter(
        "steps", "skipped", "withheld", "started", "loss", "aux"
    )
    found, expected = (
        (x["params"], x["optimiser"][1], fields(x["optimiser"][0]))
        for x in (state, saved)
    )
    chex.assert_trees_all_equal(found, expected)


@pytest.mark.parametrize("way", ["orbax", "pickle"])
def test_format_1_of_another_loss_is_refused(way):
    saved = load(FIXTURES / "format1/ready_losses", way)
    with pytest.raises(ValueError, match="the loss that it was saved with"):
        compjax.restore(saved, runs.RUNS["default_rate"]()[0])


def test_a_pickle_of_format_1_cannot_be_stepped_and_says_why():
    saved = load(FIXTURES / "format1/default_rate", "pickle")
    with pytest.raises(ValueError, match=r"compjax\.restore"):
        runs.RUNS["default_rate"]()[1](saved, runs.BATCHES[0])


@pytest.mark.parametrize("name", runs.RUNS)
def test_format_2_opens_whole(name):
    state, step, expected = opened("format2", name)
    assert_close(next_gradient(state, step), expected["next_gradient"], atol=1e-4)


TERMS = {
    "small": lambda w, x, name: compjax.mean(w * x, name=name) ** 2,
    "big": lambda w, x, name: (compjax.mean(1000 * w * x, name=name) / 1000 - 1) ** 2,
    "tail": lambda w, x, name: jnp.mean(x * compjax.logmeanexp(w * x, name=name)),
    "spread": lambda w, x, name: compjax.moments(w * x, where=x > 0, name=name)[1],
}
BATCHES = 1 + normal(0, 60, 2)


def loss_of(terms, names=None):
    pairs = list(zip(terms, names or terms, strict=True))
    return lambda w, x: sum(TERMS[term](w, x, name) for term, name in pairs)


def fresh(loss):
    return compjax.gradient_estimator(loss).init(1.0, X)


def by_name(state):
    return {e.name: e.tracker for e in state.estimates}


@settings(max_examples=3)
@given(
    order=st.permutations(list(TERMS)),
    names=st.lists(st.text(min_size=1), min_size=4, max_size=4, unique=True),
)
def test_renaming_and_reordering_markers_changes_nothing(order, names):
    expected = replay(loss_of(TERMS), 1.0, BATCHES)
    assert np.any(expected[1])
    found = replay(loss_of(order, names), 1.0, BATCHES)
    assert_close(found[:2], expected[:2], rtol=1e-3, atol=1e-4)
    assert [e.name for e in found[2].estimates] == names


def through(way, saved, like, folder):
    if way == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "state", saved)
            checkpointer.wait_until_finished()
            return checkpointer.restore(folder / "state", like)
    if way == "flax":
        return flax().from_bytes(like, flax().to_bytes(saved))
    return compjax.restore(pickle.loads(pickle.dumps(saved)), like)


WAYS = ["orbax", "flax", "restore"]


@pytest.mark.parametrize("way", WAYS)
def test_markers_that_swap_lines_keep_their_own_estimates(way, tmp_path):
    names = ["a/b", "c.d e", "0", "é"]
    before = loss_of(TERMS, names)
    after = loss_of(list(TERMS)[::-1], names[::-1])
    saved = replay(before, 1.0, BATCHES)[2]
    state = through(way, saved, fresh(after), tmp_path)
    assert [e.name for e in state.estimates] == names[::-1]
    chex.assert_trees_all_equal(by_name(state), by_name(saved))
    resumed = replay(after, 1.0, BATCHES, state)
    assert_close(resumed[:2], replay(before, 1.0, BATCHES, saved)[:2], atol=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_a_marker_of_another_kind_is_refused(way, tmp_path):
    saved, like = fresh(loss_of(["small"], ["x"])), fresh(loss_of(["tail"], ["x"]))
    with pytest.raises(ValueError, match="logmeanexp"):
        through(way, saved, like, tmp_path)


def test_a_marker_of_another_shape_is_refused():
    def wide(w, x):
        return compjax.mean(w * jnp.outer(x, X), 0, name="small").sum()

    with pytest.raises(ValueError, match=r"shape \(\), but now has shape \(4,\)"):
        compjax.restore(fresh(loss_of(["small"])), fresh(wide))


def test_source_lines_are_no_part_of_the_structure():
    code = "lambda w, x: compjax.mean(w * x)"
    a, b = (fresh(eval(compile(pad + code, "loss.py", "eval"))) for pad in ("", "\n"))
    assert compjax.summary(a) != compjax.summary(b)
    assert jax.tree.structure(pickle.loads(pickle.dumps(a))) == jax.tree.structure(b)


def test_flax_may_be_imported_after_init():
    flax()
    code = """
import sys, compjax
state = compjax.gradient_estimator(lambda w, x: compjax.mean(w * x)).init(1.0, 1.0)
assert "flax" not in sys.modules
from flax import serialization
assert serialization.from_bytes(state, serialization.to_bytes(state)).estimates
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_markers_come_and_go_while_the_rest_carry_on():
    def tx(terms):
        head = compjax.compositional_grad(loss_of(terms), X)
        return optax.chain(head, optax.adam(1e-3))

    w, saved = train(tx(["small", "big", "tail"]), jnp.ones(()), BATCHES)
    edited = ["spread", "tail", "small"]
    state = compjax.restore(saved, tx(edited).init(w))
    old, new = by_name(saved[0]), by_name(state[0])
    chex.assert_trees_all_equal(
        (new["tail"], new["small"], state[1], state[0].shared.tuner.current_rate),
        (old["tail"], old["small"], saved[1], saved[0].shared.tuner.current_rate),
    )
    _, grads, last = replay(loss_of(edited), w, BATCHES, state[0])
    assert 30 < np.flatnonzero(grads)[0] < 50  # The new marker has a start of its own.
    assert np.isfinite(grads).all()
    assert last.steps == 120


def test_a_marker_may_gain_or_lose_a_mask():
    def losses(where):
        return lambda w, x: compjax.mean(w * jnp.outer(x, X), 0, where=where).prod()

    for before, after in itertools.permutations([losses(None), losses(X > 0)]):
        saved = replay(before, 1.0, BATCHES)[2]
        resumed = replay(after, 1.0, BATCHES, compjax.restore(saved, fresh(after)))
        assert_close(resumed[:2], replay(before, 1.0, BATCHES, saved)[:2], rtol=1e-3)


def test_freezing_a_layer_keeps_the_other_layers_estimates():
    nn = pytest.importorskip("flax.linen")
    x = normal(0, 20, 4, 3)

    def loss_with(frozen):
        model = nn.Sequential([nn.BatchNorm(frozen), nn.tanh, nn.BatchNorm(False)])
        model = compjax.linen.convert(model)
        variables = model.init(jax.random.key(0), x[0])
        return lambda w, x: model.apply(variables, w * x, mutable=True)[0].mean()

    saved = replay(loss_with(False), 1.0, x)[2]
    like = compjax.gradient_estimator(loss_with(True)).init(1.0, x[0])
    assert list(by_name(saved)) == ["layers_0", "layers_2"]
    chex.assert_trees_all_equal(
        by_name(compjax.restore(saved, like)), {"layers_2": by_name(saved)["layers_2"]}
    )


def test_a_vmapped_state_restores_into_shapes_alone():
    loss = loss_of(["tail", "spread"])
    saved = jax.vmap(lambda w: replay(loss, w, BATCHES)[2])(X)
    like = jax.eval_shape(jax.vmap(lambda _: fresh(loss)), X)
    chex.assert_trees_all_equal(compjax.restore(jax.device_get(saved), like), saved)


def test_several_states_are_matched_by_their_paths():
    loss = loss_of(["small"])
    saved = {key: replay(loss, w, BATCHES)[2] for key, w in [("a", 1.0), ("b", 2.0)]}
    found = compjax.restore(saved, {"b": fresh(loss), "c": fresh(loss)})
    chex.assert_trees_all_equal(found, {"b": saved["b"], "c": fresh(loss)})


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda state: {"w": X}, "Pass the checkpoint first"),
        (lambda state: {"state": state, "weights": X}, "has a place in `like`"),
        (
            lambda state: {"state": state, "w": X[:2]},
            r"'w' was saved with shape \(2,\)",
        ),
    ],
)
def test_trees_that_do_not_fit(wrap, message):
    state = fresh(loss_of(["small"]))
    with pytest.raises(ValueError, match=message):
        compjax.restore(wrap(state), {"state": state, "w": X})
