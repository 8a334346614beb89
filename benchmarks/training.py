"""The training loop and the record of runs that several benchmarks share."""

import functools
import inspect
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.dynamic_scale import DynamicScale

import compjax

SEEDS = range(3)


def schedule(steps):
    """Each step's share of the learning rate."""
    shape = optax.warmup_cosine_decay_schedule(0, 1, steps // 20, steps)
    return shape(jnp.arange(steps))


def trainer(loss, tracked, scaled=False):
    """``train(variables, data, rows, learning_rate)``, with Adam and a cosine schedule.

    ``loss(variables, *batch)`` returns the loss and the new running averages.
    ``scaled`` adds Flax's dynamic loss scaling.
    """

    def objective(params, batch):
        data, stats, scale = batch
        value, stats = loss({"params": params, "batch_stats": stats}, *data)
        return value * scale if scaled else value, stats

    estimator = compjax.gradient_estimator(objective, has_aux=True)
    adam = optax.scale_by_adam()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, data, learning_rate):
        params, stats, moments, state, scaler = carry
        old = params, stats, moments
        batch = data, stats, scaler.scale if scaled else None
        if tracked:
            (_, stats), grads, state = estimator.value_and_grad(params, batch, state)
        else:
            grads, stats = jax.grad(objective, has_aux=True)(params, batch)
        if scaled:
            grads = optax.tree.scale(1 / scaler.scale, grads)
            scaler, finite, _, _ = scaler.value_and_grad(optax.tree.vdot)(params, grads)
        updates, moments = adam.update(grads, moments)
        new = optax.tree.add_scale(params, -learning_rate, updates), stats, moments
        return *(optax.tree.where(finite, new, old) if scaled else new), state, scaler

    init = jax.jit(estimator.init)

    def train(variables, data, rows, learning_rate):
        variables, data = jax.tree.map(jnp.array, variables), jax.device_get(data)
        params, stats = variables["params"], variables.get("batch_stats", {})
        scaler = DynamicScale(fin_steps=jnp.int32(0), scale=jnp.float32(2**16))
        example = [x[rows[0]] for x in data], stats, scaler.scale if scaled else None
        state = init(params, example) if tracked else None
        carry = params, stats, adam.init(params), state, scaler
        rates = learning_rate * np.asarray(schedule(len(rows)))
        for batch, rate in zip(rows, rates, strict=True):
            carry = step(carry, [x[batch] for x in data], rate)
        return {"params": carry[0], "batch_stats": carry[1]}

    return train


def recorded(run):
    """Appends each result to a file in out/, and does not run it again.

    So an interrupted benchmark resumes, and several processes can share the work.
    """
    path = Path("out") / f"{Path(inspect.getfile(run)).stem}.jsonl"

    @functools.wraps(run)
    def cached(*key):
        key = json.loads(json.dumps(key))
        lines = path.read_text().splitlines() if path.exists() else []
        for found, result in map(json.loads, lines):
            if found == key:
                return result
        result = run(*key)
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            print(json.dumps([key, result]), file=file)
        return result

    return cached


def climb(score, start, reach=5):
    """The best of ``start * 3**i``, going uphill until both neighbours are worse."""
    scores, best = {}, 0
    while True:
        for i in (best - 1, best, best + 1):
            if i not in scores and abs(i) <= reach:
                scores[i] = score(rounded(start * 3.0**i))
        if max(scores.values()) == scores[best]:
            return rounded(start * 3.0**best)
        best = max(scores, key=scores.get)


def rounded(learning_rate):
    """The same number, however it was reached."""
    return float(f"{learning_rate:.6g}")


def cell(scores):
    """The mean and the standard deviation over seeds."""
    return f"{np.mean(scores):.1f} ± {np.std(scores):.1f}"
