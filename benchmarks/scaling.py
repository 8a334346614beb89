"""A sweep against a loop over single runs, and the exact passes' memory.

python -m benchmarks.scaling
"""

import importlib
import multiprocessing
import resource
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import compjax

LEARNING_RATES, SEEDS = np.geomspace(1e-4, 1e-2, 16), 16


def loss(weights, x):
    h = x
    for w in weights[:-1]:
        h = jax.nn.relu(compjax.standardize(h @ w, 0))
    return compjax.losses.mean_variance(h @ weights[-1] * x[:, :1])


def initial(key, sizes):
    keys = jax.random.split(key, len(sizes) - 1)
    shapes = zip(keys, sizes, sizes[1:], strict=False)
    return [jax.random.normal(key, (m, n)) / m**0.5 for key, m, n in shapes]


def time_sweep(sizes, batch_size, steps):
    """Seconds for 256 runs: a loop, a sweep, and that sweep's compilation."""
    data = jax.random.normal(jax.random.key(0), (4096, sizes[0]))

    def optimizer(learning_rate):
        return optax.chain(
            compjax.compositional_grad(loss, data), optax.adam(learning_rate)
        )

    def sample(key, data):
        return jax.random.choice(key, data, (batch_size,))

    @jax.jit
    def single(seed, learning_rate, data):
        tx, (init_key, key) = (
            optimizer(learning_rate),
            jax.random.split(jax.random.key(seed)),
        )

        def step(k, carry):
            batch = sample(jax.random.fold_in(key, k), data)
            updates, state = tx.update(None, carry[1], carry[0], batch=batch)
            return optax.apply_updates(carry[0], updates), state

        weights = initial(init_key, sizes)
        return jax.lax.fori_loop(0, steps, step, (weights, tx.init(weights)))[0]

    def seconds(run):
        start = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - start

    def sweep(steps):
        grid = {"learning_rate": LEARNING_RATES}
        options = {"steps": steps, "grid": grid, "seeds": SEEDS, "progress": False}
        return compjax.sweep(
            optimizer, lambda key: initial(key, sizes), sample, data, **options
        ).params

    importlib.import_module("xarray")  # No import is timed.
    jax.block_until_ready(single(0, LEARNING_RATES[0], data))
    loop = seconds(
        lambda: [single(s, r, data) for r in LEARNING_RATES for s in range(SEEDS)]
    )
    return loop, seconds(lambda: sweep(steps)), seconds(lambda: sweep(1))


class Stream:
    """Batches of 4 MB, made on demand."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        for k in range(self.size):
            yield np.random.default_rng(k).random((8192, 128), np.float32)


def peak_megabytes(size, one_call):
    weights = initial(jax.random.key(0), (128, 64, 64, 1))
    if one_call:
        x = jnp.asarray(np.concatenate(list(Stream(size))))
        jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(weights, x))
    else:
        compjax.exact_value_and_grad(loss, weights, Stream(size))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    print("| Data | exact_value_and_grad | One call |\n|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for size in (25, 250):
            ours, whole = (
                pool.apply(peak_megabytes, (size, flag)) for flag in (False, True)
            )
            print(f"| {4 * size:,} MB | {ours:,.0f} MB | {whole:,.0f} MB |")

    print(
        "\n| Model | Loop | Sweep | Its compilation | Loop / sweep | Less compilation |"
    )
    print("|---" * 6 + "|")
    for name, *settings in (
        ("tiny", (8, 1), 4, 20_000),
        ("medium", (64, 64, 64, 1), 32, 300),
    ):
        loop, swept, compiling = time_sweep(*settings)
        ratios = f"{loop / swept:.1f} | {loop / (swept - compiling):.1f}"
        print(
            f"| {name} | {loop:.1f} s | {swept:.1f} s | {compiling:.1f} s | {ratios} |"
        )


if __name__ == "__main__":
    main()
