"""Maximises a Sharpe ratio from batches of 8 days, with and without compjax.

python demo.py [--output out/demo.png]
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from skfolio.datasets import load_sp500_dataset
from skfolio.optimization import MeanRisk, ObjectiveFunction
from skfolio.preprocessing import prices_to_returns
from tqdm import tqdm

import compjax

BATCH_SIZE, STEPS, RECORDS = 8, 60_000, 100
LEARNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)


def loss(logits, returns):
    return compjax.losses.sharpe(returns @ jax.nn.softmax(logits), epsilon=1e-8)


def sharpe(weights, returns):
    """The ratio on all the days, in float64, for any stack of portfolios."""
    gains = weights / weights.sum(-1, keepdims=True, dtype=float) @ returns.T
    return gains.mean(-1) / gains.std(-1)


def train(returns, tracked, label):
    """The portfolio along the run, at each learning rate."""
    returns = jnp.asarray(returns)

    def optimiser(learning_rate):
        adam = optax.adam(optax.cosine_decay_schedule(learning_rate, STEPS))
        if tracked:
            return optax.chain(compjax.compositional_grad(loss, returns), adam)
        return optax.chain(adam)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, 0, None))
    def advance(learning_rate, carry, days):
        def step(carry, days):
            (logits, state), batch = carry, returns[days]
            grads = None if tracked else jax.grad(loss)(logits, batch)
            tx = optimiser(learning_rate)
            updates, state = tx.update(grads, state, logits, batch=batch)
            return (optax.apply_updates(logits, updates), state), None

        return jax.lax.scan(step, carry, days)[0]

    learning_rates, start = jnp.array(LEARNING_RATES), jnp.zeros(returns.shape[1])
    carry = jax.vmap(lambda rate: (start, optimiser(rate).init(start)))(learning_rates)
    history = [carry[0]]
    rng, needed = np.random.default_rng(0), STEPS * BATCH_SIZE
    passes = [rng.permutation(len(returns)) for _ in range(needed // len(returns) + 1)]
    order = np.concatenate(passes)[:needed].reshape(STEPS, BATCH_SIZE)
    for days in tqdm(np.split(order, RECORDS), label):
        carry = jax.block_until_ready(advance(learning_rates, carry, days))
        history.append(carry[0])
    return np.asarray(jax.nn.softmax(jnp.array(history)))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out/demo.png"))
    output = parser.parse_args(argv).output

    returns = 100 * prices_to_returns(load_sp500_dataset()).to_numpy()
    solver = MeanRisk(objective_function=ObjectiveFunction.MAXIMIZE_RATIO)
    best = sharpe(solver.fit(returns).weights_, returns)
    print(f"The best daily Sharpe ratio of 20 S&P 500 stocks is {best:.5f} (skfolio).")
    curves = {}
    for label, tracked in (("plain Adam", False), ("compjax + Adam", True)):
        gaps = best - sharpe(train(returns, tracked, label), returns)
        curves[label] = gaps[:, np.nanargmin(gaps[-1])]  # The rate that ends best.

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
