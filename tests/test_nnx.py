"""`convert` and `CompositionalGrad` for NNX models."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import compjax
from tests.helpers import (
    STANDARD_X,
    X,
    assert_close,
    normal,
    one_over_k,
    repeat,
    split,
    values,
)

nnx = pytest.importorskip("flax.nnx")

DATA = normal(0, 8, 2)


class ScaledNorm(nnx.BatchNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Block(nnx.Module):
    def __init__(self, rngs, norm=nnx.BatchNorm):
        self.linear = nnx.Linear(2, 2, rngs=rngs)
        self.norm = norm(2, epsilon=0.1, momentum=0.9, rngs=rngs)

    def __call__(self, x):
        return jnp.tanh(self.norm(self.linear(x)))


class Tangle(nnx.Module):
    """Nested, shared, scanned, rematerialised and subclassed layers, with dropout."""

    def __init__(self, seed=0, dropout=0.5):
        rngs = nnx.Rngs(seed)
        self.first = self.shared = Block(rngs)
        self.stack = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(
            jax.random.split(rngs(), 2)
        )
        self.last = Block(rngs, ScaledNorm)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.calls = nnx.Variable(jnp.int32(0))

    def __call__(self, x):
        self.calls[...] += 1

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def stack(x, block):
            return x + block(x)

        return self.dropout(self.last(stack(self.shared(self.first(x)), self.stack)))


def loss(model, x):
    y = model(x)
    return jnp.mean(jnp.sin(y)), y


def arrays(module):
    return jax.tree.leaves(nnx.state(module, nnx.Not(nnx.RngKey)))


def test_at_rate_one_it_is_value_and_grad_of_the_original():
    original = Tangle()
    model = compjax.nnx.convert(original)
    assert type(original.first.norm) is nnx.BatchNorm
    assert model.first is model.shared
    grad_fn = compjax.nnx.CompositionalGrad(loss, model, DATA, has_aux=True, rate=1)
    assert len(values(grad_fn)) == 4
    ours = nnx.jit(lambda grad_fn, model: grad_fn(model, DATA))
    plain = nnx.jit(nnx.value_and_grad(loss, has_aux=True))
    for _ in range(2):
        assert_close(ours(grad_fn, model), plain(original, DATA), atol=1e-5)
        assert_close(arrays(model), arrays(original))


def test_model_state_moves_with_one_compilation_and_checkpoints_load_both_ways(
    tmp_path,
):
    model = compjax.nnx.convert(Tangle(seed=1))
    with ocp.StandardCheckpointer() as checkpointer:

        def transfer(source, target, name):
            checkpointer.save(tmp_path / name, nnx.state(source))
            checkpointer.wait_until_finished()
            nnx.update(target, checkpointer.restore(tmp_path / name, nnx.state(target)))
            chex.assert_trees_all_equal(arrays(source), arrays(target))

        transfer(Tangle(), model, "pretrained")
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        grad_fn = compjax.nnx.CompositionalGrad(
            loss, model, DATA, has_aux=True, warmup_steps=0
        )
        traces = []

        @nnx.jit
        def step(model, optimizer, grad_fn):
            traces.append(1)
            (_, y), grads = grad_fn(model, DATA)
            optimizer.update(model, grads)
            return y == 0, model.last.norm.mean[...]

        masks, means = zip(
            *(step(model, optimizer, grad_fn) for _ in range(3)), strict=True
        )
        assert (len(traces), model.calls[...], compjax.find_state(grad_fn).steps) == (
            1,
            3,
            3,
        )
        assert len(np.unique(masks, axis=0)) == len(np.unique(means, axis=0)) == 3

        transfer(
            grad_fn,
            compjax.nnx.CompositionalGrad(loss, model, DATA, has_aux=True),
            "estimates",
        )
        served = Tangle(seed=2)
        transfer(model, served, "trained")
    model.eval()
    served.eval()
    chex.assert_trees_all_equal(served(DATA), model(DATA))


def test_a_batch_of_one_feeds_the_running_averages():
    layer = compjax.nnx.FullNorm(1, rngs=nnx.Rngs(0))
    grad_fn = compjax.nnx.CompositionalGrad(
        loss, layer, X[:1, None], has_aux=True, rate=one_over_k
    )

    @nnx.scan
    def run(carry, x):
        return carry, carry[0](carry[1], x)[0][1]

    _, y = run((grad_fn, layer), repeat(split(X[:, None], 1), 2000))
    assert_close(y[-4:].ravel(), STANDARD_X, atol=2e-3)
    assert_close((layer.mean[0], layer.var[0]), (3, 3.5), atol=2e-3)


def test_random_streams_in_the_batch_advance_and_wrt_selects():
    model, rngs = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Rngs(1)

    def noisy(model, rngs):
        return jnp.sum(model(rngs.normal((2,))))

    grad_fn = compjax.nnx.CompositionalGrad(
        noisy, model, rngs, wrt=nnx.PathContains("kernel")
    )
    (first, grads), (second, _) = grad_fn(model, rngs), grad_fn(model, rngs)
    assert first != second
    assert list(grads) == ["kernel"]


def test_errors():
    with pytest.raises(ValueError, match=r"found no flax.nnx.BatchNorm"):
        compjax.nnx.convert(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match="has_aux=True"):
        compjax.nnx.CompositionalGrad(loss, Block(nnx.Rngs(0)), DATA)


class Doubled(nnx.BatchNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_a_converted_subclass_pickles():
    options = {"scale_init": None, "use_scale": False, "use_bias": False}
    graph, state = nnx.split(
        compjax.nnx.convert(Doubled(1, rngs=nnx.Rngs(0), **options))
    )
    model = nnx.merge(pickle.loads(pickle.dumps(graph)), state)
    assert isinstance(model, Doubled)
    assert isinstance(model, compjax.nnx.FullNorm)
    assert_close(model(X[:, None]).std(), 2)
