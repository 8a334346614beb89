"""Maximises a Sharpe ratio from batches of 8 days, with and without compjax.

python -m examples.demo [--output out/demo.png]
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import compjax
from benchmarks import problems
from benchmarks.accuracy import LEARNING_RATES
from benchmarks.datasets import shuffled

BATCH_SIZE, STEPS, RECORDS = 8, 60_000, 100


def gap_curve(problem, tracked, label):
    """The gap to the optimum along the run, at the learning rate that ends best."""
    returns = jnp.asarray(problem.data)

    def optimiser(learning_rate):
        adam = optax.adam(optax.cosine_decay_schedule(learning_rate, STEPS))
        if tracked:
            return optax.chain(compjax.compositional_grad(problem.loss, returns), adam)
        return optax.chain(adam)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, 0, None))
    def advance(learning_rate, carry, days):
        def step(carry, days):
            (logits, state), batch = carry, returns[days]
            grads = None if tracked else jax.grad(problem.loss)(logits, batch)
            tx = optimiser(learning_rate)
            updates, state = tx.update(grads, state, logits, batch=batch)
            return (optax.apply_updates(logits, updates), state), None

        return jax.lax.scan(step, carry, days)[0]

    learning_rates, start = jnp.array(LEARNING_RATES), jnp.asarray(problem.start)
    carry = jax.vmap(lambda rate: (start, optimiser(rate).init(start)))(learning_rates)
    history = [carry[0]]
    order = shuffled(len(returns), BATCH_SIZE, STEPS, seed=0)
    for days in tqdm(np.split(order, RECORDS), label):
        carry = jax.block_until_ready(advance(learning_rates, carry, days))
        history.append(carry[0])
    gaps = problem.gaps(np.array(history))
    return gaps[:, np.nanargmin(gaps[-1])]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out/demo.png"))
    output = parser.parse_args(argv).output

    problem = problems.sharpe()
    best = -problem.loss(problem.solution, problem.data)
    print(f"The best daily Sharpe ratio of 20 S&P 500 stocks is {best:.5f} (skfolio).")
    curves = {
        label: gap_curve(problem, tracked, label)
        for label, tracked in (("plain Adam", False), ("compjax + Adam", True))
    }

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for (label, gaps), colour in zip(curves.items(), ("C7", "C0"), strict=True):
        print(f"{label:>15}: ends {gaps[-1]:.1e} below it")
        axes.semilogy(np.linspace(0, STEPS, len(gaps)), gaps, colour, label=label)
    axes.set(
        title=f"Sharpe ratio of 20 S&P 500 stocks, from batches of {BATCH_SIZE} days",
        xlabel="step",
        ylabel="gap to the exact full-data optimum",
    )
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=120)
    print(f"Wrote {output}")
    return {label: gaps[-1] for label, gaps in curves.items()}


if __name__ == "__main__":
    main()
