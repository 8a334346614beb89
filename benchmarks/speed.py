"""The cost of a compjax step, as a ratio to the plain step timed beside it.

python -m benchmarks.speed [words that select cases]
"""

import functools
import sys
import time

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import compjax
from compjax import losses

KEY, SGD = jax.random.key(0), optax.sgd(1e-4, momentum=0.9)


def steps(plain_loss, loss, params, batch, stats=()):
    """The plain step and ours, for losses that return ``(loss, stats)``."""
    tx = optax.chain(
        compjax.compositional_grad(loss, (batch, stats), has_aux=True), SGD
    )

    def plain(carry, batch):
        params, stats, state = carry
        grads, stats = jax.grad(plain_loss, has_aux=True)(params, (batch, stats))
        updates, state = SGD.update(grads, state)
        return optax.apply_updates(params, updates), stats, state

    def ours(carry, batch):
        params, state = carry
        updates, state = tx.update(None, state, params, batch=(batch, state[0].aux))
        return optax.apply_updates(params, updates), state

    head, rest = tx.init(params)
    return (
        (plain, (params, stats, SGD.init(params))),
        (ours, (params, (head._replace(aux=stats), rest))),
        batch,
    )


def linen(layer, depth, shape):
    model = nn.Sequential(
        [f for _ in range(depth) for f in (layer(), nn.BatchNorm(False), nn.relu)]
    )
    x = jax.random.normal(KEY, shape)
    variables = jax.jit(model.init)(KEY, x)

    def loss(model, params, batch):
        y, new = model.apply(
            {"params": params, "batch_stats": batch[1]}, batch[0], mutable="batch_stats"
        )
        return jnp.mean((y - 1) ** 2), new["batch_stats"]

    pair = (functools.partial(loss, m) for m in (model, compjax.linen.convert(model)))
    return steps(*pair, variables["params"], x, variables["batch_stats"])


def convolutional(batch_size):
    return linen(
        lambda: nn.Conv(16, (3, 3), use_bias=False), 4, (batch_size, 28, 28, 1)
    )


def perceptron(depth):
    return linen(lambda: nn.Dense(96, use_bias=False), depth, (64, 96))


def nnx_perceptron():
    rngs, x = nnx.Rngs(0), jax.random.normal(KEY, (64, 96))
    layers = [
        (nnx.Linear(96, 96, rngs=rngs), nnx.BatchNorm(96, rngs=rngs), nnx.relu)
        for _ in range(6)
    ]
    model = nnx.Sequential(*sum(layers, ()))

    def loss(model, x):
        return jnp.mean((model(x) - 1) ** 2)

    def build(model, grad_fn):
        graph, state = nnx.split(
            (model, nnx.Optimizer(model, SGD, wrt=nnx.Param), grad_fn)
        )

        def step(state, x):
            model, optimizer, grad_fn = objects = nnx.merge(graph, state)
            optimizer.update(model, (grad_fn or nnx.value_and_grad(loss))(model, x)[1])
            return nnx.state(objects)

        return step, state

    converted = compjax.nnx.convert(model)
    return (
        build(model, None),
        build(converted, compjax.nnx.CompositionalGrad(loss, converted, x)),
        x,
    )


def equinox_perceptron():
    def layer(key):
        norm = eqx.nn.BatchNorm(96, "batch", mode="batch")
        return eqx.nn.Linear(96, 96, key=key), norm, eqx.nn.Lambda(jax.nn.relu)

    layers = sum(map(layer, jax.random.split(KEY, 6)), ())
    model, stats = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
    params, structure = jax.tree.flatten(eqx.filter(model, eqx.is_inexact_array))

    def loss(convert, params, batch):
        network = convert(eqx.combine(structure.unflatten(params), model))
        y, stats = jax.vmap(network, (0, None), (0, None), axis_name="batch")(*batch)
        return jnp.mean((y - 1) ** 2), stats

    pair = (functools.partial(loss, f) for f in (lambda m: m, compjax.equinox.convert))
    return steps(*pair, params, jax.random.normal(KEY, (64, 96)), stats)


def ready_loss(head, features, hidden, batch_size):
    """``head(outputs, ids)`` on a perceptron with 16 outputs."""
    params = [
        jax.random.normal(KEY, s) / s[0] ** 0.5
        for s in ((features, hidden), (hidden, 16))
    ]

    def loss(params, batch):
        x, ids = batch[0]
        return head(jax.nn.relu(x @ params[0]) @ params[1], ids), ()

    batch = (
        jax.random.normal(jax.random.key(1), (batch_size, features)),
        jnp.arange(batch_size),
    )
    return steps(loss, loss, params, batch)


HEADS = {
    "sharpe": lambda z, i: losses.sharpe(z[:, 0]),
    "dice": lambda z, i: losses.dice(jax.nn.sigmoid(z[:, 0]), i % 2),
    "cox": lambda z, i: losses.cox(
        z[:, 0], i % 16, i % 2, grid=jnp.arange(16), size=9999
    ),
    "barlow_twins": lambda z, i: losses.barlow_twins(z[:, :8], z[:, 8:]),
    "average_precision": lambda z, i: losses.average_precision(
        z[:, 0], i % 2, index=i, size=9999
    ),
}
CASES = {
    "linen, 4 convolutions, batch 64": functools.partial(convolutional, 64),
    "linen, 4 convolutions, batch 2": functools.partial(convolutional, 2),
    **{
        f"linen, dense, depth {n}": functools.partial(perceptron, n) for n in (1, 6, 50)
    },
    "NNX, dense, depth 6": nnx_perceptron,
    "Equinox, dense, depth 6": equinox_perceptron,
    **{
        f"{name}, {size}": functools.partial(ready_loss, head, *shape)
        for name, head in HEADS.items()
        for size, shape in (("small", (16, 16, 8)), ("large", (784, 256, 256)))
    },
}


class Timed:
    """A compiled step, with its compilation time and its peak memory."""

    def __init__(self, step, carry, batch):
        self.carry, self.batch = (
            jax.tree.map(lambda x: jnp.array(x, x.dtype), carry),
            batch,
        )
        start = time.perf_counter()
        self.step = jax.jit(step, donate_argnums=0).lower(self.carry, batch).compile()
        self.compilation = time.perf_counter() - start
        memory = self.step.memory_analysis()
        self.memory = memory.argument_size_in_bytes + memory.temp_size_in_bytes

    def seconds(self, repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            self.carry = self.step(self.carry, self.batch)
        jax.block_until_ready(self.carry)
        return (time.perf_counter() - start) / repeats


def main():
    print(
        "| Case | Plain step | Step | Trace and compile | Memory |\n" + "|---" * 5 + "|"
    )
    for name, build in CASES.items():
        if not all(word in name for word in sys.argv[1:]):
            continue
        *pair, batch = build()
        plain, ours = (Timed(*side, batch) for side in pair)
        ours.seconds(70)  # Past the warm-up.
        repeats = max(int(0.1 / plain.seconds(10)), 3)
        times = np.array(
            [[plain.seconds(repeats), ours.seconds(repeats)] for _ in range(9)]
        )
        print(
            f"| {name} | {np.median(times[:, 0]) * 1e6:,.0f} µs "
            f"| {np.median(times[:, 1] / times[:, 0]):.2f} "
            f"| {ours.compilation / plain.compilation:.1f} "
            f"| {ours.memory / plain.memory:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
