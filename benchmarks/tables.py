"""The time of a step with a small table and with a huge one.

python -m benchmarks.tables
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import compjax

BATCH_SIZE, STEPS, ROUNDS = 64, 1000, 5


def timer(size, hidden):
    """A function that times steps of an average-precision loss, in microseconds."""
    rng = np.random.default_rng(0)
    shapes = [(784, hidden), (hidden,)] if hidden else [(16,)]
    weights = [jnp.float32(rng.normal(size=shape) / 30) for shape in shapes]
    x = jnp.float32(rng.normal(size=(BATCH_SIZE, shapes[0][0])))

    def loss(weights, ids):
        features = jax.nn.relu(x @ weights[0]) if hidden else x
        scores, labels = jax.nn.sigmoid(features @ weights[-1]), x[:, 0] > 0
        return compjax.losses.average_precision(scores, labels, index=ids, size=size)

    head = compjax.compositional_grad(loss, jnp.arange(BATCH_SIZE))
    tx = optax.chain(head, optax.adam(1e-4))

    @jax.jit(donate_argnums=0)
    def step(carry, ids):
        updates, state = tx.update(None, carry[1], carry[0], batch=ids)
        return optax.apply_updates(carry[0], updates), state

    carry = weights, tx.init(weights)

    def microseconds():
        nonlocal carry
        batches = list(rng.integers(size, size=(STEPS, BATCH_SIZE), dtype=np.int32))
        start = time.perf_counter()
        for ids in batches:
            carry = step(carry, ids)
        jax.block_until_ready(carry)
        return (time.perf_counter() - start) / STEPS * 1e6

    return microseconds


def main():
    print("| Model | 1,000 rows | 10 million rows | Ratio |\n|---|---|---|---|")
    for name, hidden in (("linear, 16 features", 0), ("784-128-1", 128)):
        timers = timer(1000, hidden), timer(10_000_000, hidden)
        times = [[measure() for measure in timers] for _ in range(ROUNDS + 1)]
        small, large = np.median(times[1:], 0)  # The first round compiles.
        print(f"| {name} | {small:.0f} µs | {large:.0f} µs | {large / small:.2f} |")


if __name__ == "__main__":
    main()
