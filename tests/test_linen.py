"""FullNorm and `convert` in linen models, inside a transformation."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import compjax
from tests.helpers import (
    STANDARD_X,
    X,
    assert_close,
    assert_settles,
    normal,
    one_over_k,
    repeat,
    replay,
    split,
    values,
)

nn = pytest.importorskip("flax.linen")
serialization = pytest.importorskip("flax.serialization")

KEY = jax.random.key(0)


def as_loss(model, variables, *args, **kwargs):
    """A loss of the model's parameters, with its output as aux."""

    def loss(params, x):
        y, _ = model.apply(
            {**variables, "params": params}, x, *args, mutable="batch_stats", **kwargs
        )
        return jnp.mean(jnp.sin(y)), y

    return loss


def outputs(model, batches, variables=None):
    variables = variables or model.init(KEY, batches[0])
    loss = as_loss(model, variables)
    (_, y), grads, state = replay(
        loss, variables["params"], batches, has_aux=True, rate=one_over_k
    )
    return y, grads, state


def test_a_batch_of_one():
    layer = compjax.linen.FullNorm(use_running_average=False)
    y, grads, _ = outputs(layer, repeat(split(X[:, None], 1), 2000))
    assert_close(y[-4:].ravel(), STANDARD_X, atol=2e-3)
    chex.assert_tree_all_finite((y, grads))


def test_a_frozen_layer_has_no_marker():
    layer = compjax.linen.convert(nn.BatchNorm(use_running_average=True, epsilon=0))
    x = jnp.array([[7.0], [9.0]])
    stored = {"mean": jnp.array([5.0]), "var": jnp.array([4.0])}
    variables = {**layer.init(KEY, x), "batch_stats": stored}
    y, _, state = outputs(layer, x[None], variables)
    assert (y.ravel().tolist(), state.estimates) == ([1, 2], ())
    assert layer.apply(variables, x, mutable=True)[1]["batch_stats"] == stored


def test_one_layer_called_twice_has_two_estimates():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            norm = compjax.linen.FullNorm(use_running_average=False)
            return norm(x) + norm(x + 10)

    _, _, state = outputs(Twice(), jnp.array([[[0.0], [2.0]]]))
    assert np.ravel(values(state)).tolist() == [1, 1, 11, 1]


class ScaledNorm(nn.BatchNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Block(nn.Module):
    train: bool
    norm: type = nn.BatchNorm

    @nn.compact
    def __call__(self, x, _=None):
        return jnp.tanh(self.norm(not self.train, epsilon=0.1)(nn.Dense(2)(x))), None


class Tangle(nn.Module):
    """Nested, shared, scanned, rematerialised, jitted and subclassed layers."""

    train: bool = True
    dropout: float = 0.0

    def setup(self):
        axes = {"params": 0, "batch_stats": 0}
        scanned = nn.scan(
            nn.remat(Block), variable_axes=axes, split_rngs={"params": True}, length=2
        )
        self.shared = Block(self.train)
        self.others = [
            scanned(self.train),
            JITTED(self.train),
            Block(self.train, ScaledNorm),
        ]
        self.lifted = nn.remat(nn.BatchNorm)(not self.train, epsilon=0.1)
        self.drop = nn.Dropout(self.dropout, deterministic=not self.train)

    @staticmethod
    def first(pair):
        return pair[0]

    def encode(self, x):
        return self.first(self.shared(self.shared(x)[0]))

    def __call__(self, x):
        x = self.drop(self.encode(x))
        for block in self.others:
            x = x + block(x, None)[0]
        return self.lifted(x)


JITTED = nn.jit(Block)
DATA = normal(0, 8, 2)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(Tangle().init)(KEY, DATA)


def test_a_converted_model_is_the_original_outside_a_transformation(variables):
    model = Tangle(dropout=0.5)
    converted = compjax.linen.convert(model)
    assert_close(jax.jit(converted.init)(KEY, DATA), variables)

    def run(model):
        apply = functools.partial(model.apply, rngs={"dropout": KEY}, mutable=True)
        return jax.jit(apply)(variables, DATA)

    assert_close(run(converted), run(model), atol=1e-5)
    assert type(model) is Tangle
    assert isinstance(converted, Tangle)


def count_markers(model, variables, **kwargs):
    estimator = compjax.gradient_estimator(
        compjax.per_batch(as_loss(model, variables, **kwargs)), has_aux=True
    )
    return len(jax.eval_shape(estimator.init, variables["params"], DATA).estimates)


def test_convert_marks_every_layer_even_after_the_original_was_traced(variables):
    assert count_markers(Tangle(), variables) == 0
    converted = compjax.linen.convert(Tangle())
    assert count_markers(converted, variables) == 6
    assert count_markers(converted, variables, method=Tangle.encode) == 2
    assert count_markers(converted, variables, method="encode") == 2
    assert count_markers(pickle.loads(pickle.dumps(converted)), variables) == 6
    assert count_markers(converted.clone(train=False), variables) == 0
    assert count_markers(Tangle(), variables) == 0


def test_a_converted_submodule(variables):
    model = nn.Sequential([compjax.linen.convert(Tangle()), nn.BatchNorm(False)])
    assert count_markers(model, jax.jit(model.init)(KEY, DATA)) == 6


def test_a_converted_model_settles_on_the_full_batch_gradient(variables):
    loss = as_loss(compjax.linen.convert(Tangle()), variables)
    assert_settles(
        lambda *args: loss(*args)[0], variables["params"], DATA, 2, passes=10_000
    )


def test_convert_refuses_a_model_with_no_batch_norm():
    model = nn.Dense(2)
    converted = compjax.linen.convert(model)
    with pytest.raises(ValueError, match=r"found no flax.linen.BatchNorm"):
        converted.init(KEY, DATA)
    with pytest.raises(ValueError, match=r"found no flax.linen.BatchNorm"):
        converted.apply(model.init(KEY, DATA), DATA)
    with pytest.raises(TypeError, match="instance"):
        compjax.linen.convert(nn.Dense)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_a_resnet_from_another_package():
    resnet = pytest.importorskip("jax_resnet")
    model = resnet.ResNet18(n_classes=3, hidden_sizes=(4, 4, 4, 4))
    images = normal(0, 1, 4, 64, 64, 3)
    variables = jax.jit(model.init)(KEY, images[0])
    loss = as_loss(compjax.linen.convert(model), variables)
    _, grads, state = replay(loss, variables["params"], images, has_aux=True, rate=1)
    expected, _ = jax.jit(jax.grad(as_loss(model, variables), has_aux=True))(
        variables["params"], images[0]
    )
    layers = len(jax.tree.leaves(variables["batch_stats"])) // 2
    assert len(state.estimates) == layers >= 17
    assert_close(jax.tree.map(lambda g: g[0], grads), expected, atol=1e-4)


class Classifier(nn.Module):
    norm: type

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3)(self.norm(not train, momentum=0.995)(nn.Dense(4)(x)))


@pytest.mark.parametrize("norm", [nn.BatchNorm, compjax.linen.FullNorm])
def test_three_samples_at_batch_one(norm):
    """BatchNorm maps a lone sample to 0, and so cannot tell the three apart."""
    x, y = jnp.array([[0.0, 0.0], [1.0, 0.0], [1.0, 2.0]]), jnp.arange(3)
    model, original = Classifier(norm), Classifier(nn.BatchNorm)
    blank = original.init(KEY, x, False)
    variables = serialization.from_bytes(
        model.init(KEY, x, False), serialization.to_bytes(blank)
    )

    def loss(params, batch):
        row, averages = batch
        logits, new = model.apply(
            {"params": params, **averages}, x[row], True, mutable="batch_stats"
        )
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, y[row]
        ).mean(), new

    params, averages = variables["params"], {"batch_stats": variables["batch_stats"]}
    loss = compjax.per_batch(loss)  # BatchNorm would be refused.
    head = compjax.compositional_grad(loss, (y[:1], averages), has_aux=True)
    tx = optax.chain(head, optax.adam(optax.cosine_decay_schedule(3e-3, 4000)))

    def step(carry, row):
        params, averages, state = carry
        updates, state = tx.update(None, state, params, batch=(row, averages))
        return (optax.apply_updates(params, updates), state[0].aux, state), None

    rows = np.random.default_rng(0).integers(3, size=(4000, 1))
    (params, averages, _), _ = jax.lax.scan(
        step, (params, averages, tx.init(params)), rows
    )
    trained = {"params": params, **averages}
    served = original.apply(
        serialization.from_bytes(blank, serialization.to_bytes(trained)), x, False
    )
    chex.assert_trees_all_equal(served, model.apply(trained, x, False))
    error = optax.softmax_cross_entropy_with_integer_labels(served, y).mean()
    assert error > 0.9 if norm is nn.BatchNorm else error < 0.01


def test_evaluate_returns_exact_running_averages():
    model = nn.Sequential([nn.BatchNorm(False), jnp.square, nn.BatchNorm(False)])
    variables = model.init(KEY, X[:, None])

    def loss(params, x):
        y, new = compjax.linen.convert(model).apply(
            {**variables, "params": params}, x, mutable="batch_stats"
        )
        return compjax.mean(y), new["batch_stats"]

    batches = [X[:3, None], X[3:, None]]
    _, stats = compjax.evaluate(loss, variables["params"], batches, has_aux=True)
    assert_close(
        np.ravel(jax.tree.leaves(stats)),
        np.array([3, 3.5, 1, np.var(STANDARD_X**2)]),
        rtol=1e-4,
    )
