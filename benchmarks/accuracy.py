"""How close plain Adam and compjax come to the full-data optimum.

python -m benchmarks.accuracy [--problems sharpe cox] [--batches 1 8]
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import compjax
from benchmarks.datasets import shuffled
from benchmarks.problems import PROBLEMS, lbfgs

STEPS = {1: 120_000, 8: 60_000, 64: 10_000, 512: 2_000}
LEARNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
FIXED_RATES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
SEEDS = 5


def cosine(steps):
    return optax.cosine_decay_schedule(1.0, steps)


def train(problem, batches, learning_rate, rate, schedule, accumulate):
    """The parameters after Adam. ``rate=None`` is plain Adam."""
    data = jax.tree.map(jnp.asarray, problem.data)
    shape = schedule(len(batches) // accumulate)
    tx = optax.adam(lambda step: learning_rate * shape(step))
    if accumulate > 1:
        tx = optax.MultiSteps(tx, accumulate)
    if rate is not None:
        example = jax.tree.map(lambda x: x[:1], data)
        tx = optax.chain(
            compjax.compositional_grad(problem.loss, example, rate=rate), tx
        )

    def step(carry, rows):
        params, state = carry
        batch = jax.tree.map(lambda x: x[rows], data)
        grads = jax.grad(problem.loss)(params, batch) if rate is None else None
        updates, state = tx.update(grads, state, params, batch=batch)
        return (optax.apply_updates(params, updates), state), None

    params = jnp.asarray(problem.start)
    return jax.lax.scan(step, (params, tx.init(params)), batches)[0][0]


def gaps(
    problem, orders, rates, learning_rates=LEARNING_RATES, schedule=cosine, accumulate=1
):
    """Gaps by rate, learning rate and seed. ``rates`` may be None or "auto"."""
    fixed = isinstance(rates, tuple)

    def run(batches, learning_rate, rate):
        rate = rate if fixed else rates
        return train(problem, batches, learning_rate, rate, schedule, accumulate)

    for axes in ((0, None, None), (None, 0, None), (None, None, 0)):
        run = jax.vmap(run, axes)
    grid = jnp.array(learning_rates), jnp.array(rates if fixed else [1.0])
    found = problem.gaps(jax.jit(run)(orders, *grid))
    return np.where(np.isfinite(found), found, np.inf)


def best(found):
    """The seeds' gaps at the setting with the lowest mean, and that setting."""
    rate, step = np.unravel_index(found.mean(-1).argmin(), found.shape[:2])
    return found[rate, step], rate, LEARNING_RATES[step]


def cell(seeds, learning_rate):
    return f"{seeds.mean():.1e} ± {seeds.std():.0e} ({learning_rate:g})"


def compare(problem, batch_size):
    steps = STEPS[batch_size]
    orders = np.stack(
        [shuffled(problem.rows, batch_size, steps, s) for s in range(SEEDS)]
    )
    plain, _, plain_step = best(gaps(problem, orders, None))
    accumulated, _, _ = best(gaps(problem, orders, None, accumulate=8))
    auto, _, auto_step = best(gaps(problem, orders, "auto"))
    fixed, _, _ = best(gaps(problem, orders, FIXED_RATES))
    solver = problem.gaps(lbfgs(problem.loss, problem.data, problem.start)[1])
    reached = np.flatnonzero(solver <= auto.mean())
    needed = reached[0] + 1 if len(reached) else "never"
    return [
        cell(plain, plain_step),
        cell(auto, auto_step),
        f"{plain.mean() / auto.mean():,.1f}",
        f"{accumulated.mean() / auto.mean():,.1f}",
        f"{auto.mean() / fixed.mean():.2f}",
        f"{steps * batch_size / problem.rows:.0f}, {needed}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--batches", nargs="+", type=int, choices=STEPS, default=STEPS)
    args = parser.parse_args()
    problems = {name: PROBLEMS[name]() for name in args.problems}

    print(
        "| Problem | Batch | Plain Adam | compjax | Plain / compjax "
        "| Accumulated / compjax | compjax / fixed | Passes: ours, L-BFGS |\n"
        + "|---" * 8
        + "|"
    )
    for name, size in tqdm(list(itertools.product(problems, args.batches))):
        cells = [name, str(size), *compare(problems[name], size)]
        tqdm.write(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
