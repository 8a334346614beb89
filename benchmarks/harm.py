"""Whether switching compjax on, with its defaults, ever hurts a neural network.

python -m benchmarks.harm [--problems barlow_twins outliers]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import compjax
from benchmarks.neural import CHECKS, HELD_OUT, TUNING

SEEDS = 5


def train(problem, size, options, learning_rate, seed):
    """The scores before training and at each check. ``options=None`` is plain."""
    keys = jax.random.split(jax.random.key(seed), 3)
    game = isinstance(problem.loss, tuple)
    losses = problem.loss if game else (problem.loss,)
    start = problem.init(keys[0])

    def own(params, player):
        return params[player] if game else params

    def draw(params, player, step, memory):
        key = jax.random.fold_in(keys[1], 2 * step + player)
        batch = problem.sample(key, step, size, memory)
        return (params[1 - player], batch) if game else batch

    def optimiser(player):
        tx = optax.chain(problem.optimiser(learning_rate))
        if options is None:
            return tx
        example = draw(start, player, jnp.int32(0), problem.remember(keys[2], start))
        head = compjax.compositional_grad(losses[player], example, **options)
        return optax.chain(head, tx)

    optimisers = list(map(optimiser, range(len(losses))))

    def until_check(carry, steps):
        memory = problem.remember(jax.random.fold_in(keys[2], steps[0]), carry[0])

        def step(carry, index):
            params, states = carry[0], list(carry[1])
            for player, (loss, tx) in enumerate(zip(losses, optimisers, strict=True)):
                old, batch = own(params, player), draw(params, player, index, memory)
                grads = jax.grad(loss)(old, batch) if options is None else None
                updates, states[player] = tx.update(
                    grads, states[player], old, batch=batch
                )
                new = optax.apply_updates(old, updates)
                params = (*params[:player], new, *params[player + 1 :]) if game else new
            return (params, states), None

        carry, _ = jax.lax.scan(step, carry, steps)
        return carry, problem.score(carry[0], steps[-1])

    states = [tx.init(own(start, player)) for player, tx in enumerate(optimisers)]
    steps = jnp.arange(CHECKS[-1]).reshape(len(CHECKS), -1)
    return problem.score(start, 0), jax.lax.scan(until_check, (start, states), steps)[1]


def scores(problem, size, options):
    """The mean score before training, and after it by learning rate and seed."""

    def run(learning_rate, seed):
        return train(problem, size, options, learning_rate, seed)

    grid = jax.jit(jax.vmap(jax.vmap(run, (None, 0)), (0, None)))
    first, history = grid(jnp.array(problem.learning_rates), jnp.arange(SEEDS))
    last = np.asarray(history)[..., np.isin(CHECKS, problem.scored)].mean(-1)
    return float(first.mean()), np.where(np.isfinite(last), last, np.inf)


def compare(problem, size):
    """A row's cells. Plain is stable where every seed ends better than it began."""
    (first, plain), (_, ours) = scores(problem, size, None), scores(problem, size, {})
    cells = []
    for found in (plain, ours):
        best = found.mean(1).argmin()
        mean, spread = found[best].mean(), found[best].std()
        cells.append(f"{mean:.3g} ± {spread:.1g} ({problem.learning_rates[best]:g})")
    ratios = zip(ours.mean(1) / plain.mean(1), (plain < first).all(1), strict=True)
    return [
        *cells,
        f"{ours.mean(1).min() / plain.mean(1).min():.2f}",
        ", ".join(f"{x:.2f}" if stable else f"({x:.2f})" for x, stable in ratios),
    ]


def main():
    names = [build.__name__ for build in TUNING + HELD_OUT]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=names, default=names)
    chosen = parser.parse_args().problems
    for title, builds in (("Problem", TUNING), ("Held-out problem", HELD_OUT)):
        print(
            f"\n| {title} | Batch | Plain | compjax | Ratio | At each learning rate |"
        )
        print("|---" * 6 + "|")
        for build in (build for build in builds if build.__name__ in chosen):
            problem = build()
            for size in problem.sizes:
                cells = [build.__name__, str(size), *compare(problem, size)]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
