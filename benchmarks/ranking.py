"""Tables beside LibAUC 2.0.1 and the plain mini-batch loss. Run it by `make libauc`.

The search for each method's best setting is kept in out/ranking.json. A second run
repeats only the timed runs, at those settings.
"""

import contextlib
import functools
import io
import itertools
import json
import math
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from tqdm import tqdm

import compjax
from benchmarks import libauc_losses
from benchmarks import ranking_tasks as tasks
from compjax import losses


@functools.cache
def compiled(task, tracked):
    """The first optimiser state, a compiled step, and the seconds that those took."""
    start, batches = time.perf_counter(), tasks.batches(task, 0)
    x, y = tasks.data(task)[0]

    def loss(weights, batch):
        x, y, ids = batch
        table = {
            "index": ids,
            "size": len(tasks.data(task)[0][0]) if tracked else len(ids),
        }
        output = tasks.tower(weights[0], x, jax.nn.relu)
        if task == "contrastive":
            other = tasks.tower(weights[1], y, jax.nn.relu)
            return losses.two_tower_contrastive(
                output, other, tasks.CONTRASTIVE_TEMPERATURE, **table
            )
        if task == "partial_auc":
            table["temperature"] = tasks.AUC_TEMPERATURE
        return getattr(losses, task)(jax.nn.sigmoid(output[:, 0]), y, **table)

    ids = batches[0, 0]
    head = [compjax.compositional_grad(loss, (x[ids], y[ids], ids))] * tracked

    def optimiser(learning_rate):
        schedule = optax.cosine_decay_schedule(
            learning_rate, math.prod(batches.shape[:2])
        )
        return optax.chain(*head, optax.adam(schedule))

    def step(weights, state, learning_rate, x, y, ids):
        batch = x[ids], y[ids], ids
        grads = None if tracked else jax.grad(loss)(weights, batch)
        updates, state = optimiser(learning_rate).update(
            grads, state, weights, batch=batch
        )
        return optax.apply_updates(weights, updates), state

    weights = tasks.weights(task, 0)
    state = jax.device_get(optimiser(1.0).init(weights))
    step = jax.jit(step, donate_argnums=(0, 1))
    step.lower(weights, state, jnp.float32(1), x, y, ids).compile()
    return state, step, time.perf_counter() - start


def jax_passes(task, seed, learning_rate, *, tracked):
    """Yields once it is ready to train, and then the weights after each pass."""
    state, step, _ = compiled(task, tracked)
    weights, state = jax.tree.map(jnp.array, (tasks.weights(task, seed), state))
    fixed = jnp.float32(learning_rate), *map(jnp.asarray, tasks.data(task)[0])
    batches = tasks.batches(task, seed)
    jax.block_until_ready(
        step(*jax.tree.map(jnp.array, (weights, state)), *fixed, batches[0, 0])
    )
    yield
    for one_pass in batches:
        for ids in one_pass:
            weights, state = step(weights, state, *fixed, ids)
        yield jax.tree.map(np.array, weights)


def libauc_passes(task, seed, learning_rate, gamma):
    """The same for LibAUC, which cannot use a batch with no positive."""
    x, y = map(torch.from_numpy, tasks.data(task)[0])
    weights = jax.tree.map(
        lambda w: torch.tensor(w, requires_grad=True), tasks.weights(task, seed)
    )
    adam = torch.optim.Adam(jax.tree.leaves(weights), learning_rate, fused=True)
    auc = libauc_losses.load("auc")
    if task == "contrastive":
        with contextlib.redirect_stdout(io.StringIO()):
            loss = libauc_losses.load("contrastive").GCLoss_v2(
                len(x), tasks.CONTRASTIVE_TEMPERATURE, gamma
            )
    elif task == "partial_auc":
        loss = auc.pAUC_DRO_Loss(len(x), gamma, Lambda=tasks.AUC_TEMPERATURE)
    else:
        loss = auc.AveragePrecisionLoss(len(x), gamma)
    batches = torch.from_numpy(tasks.batches(task, seed)).long()
    yield
    for done, one_pass in enumerate(batches):
        for k, ids in enumerate(one_pass):
            angle = math.pi * (done + k / len(one_pass)) / len(batches)
            adam.param_groups[0]["lr"] = learning_rate * (1 + math.cos(angle)) / 2
            if task == "contrastive":
                towers = zip(weights, (x[ids], y[ids]), strict=True)
                outputs = (tasks.tower(w, v, torch.relu) for w, v in towers)
                value, _ = loss(*map(torch.nn.functional.normalize, outputs), ids)
            elif y[ids].any():
                scores = torch.sigmoid(tasks.tower(weights[0], x[ids], torch.relu))
                value = loss(scores, y[ids], ids)
            else:
                continue
            adam.zero_grad()
            value.backward()
            adam.step()
        yield jax.tree.map(lambda w: w.detach().numpy().copy(), weights)


METHODS = {
    "plain": (functools.partial(jax_passes, tracked=False), [tasks.LEARNING_RATES]),
    "LibAUC": (libauc_passes, [tasks.LEARNING_RATES, tasks.GAMMAS]),
    "compjax": (functools.partial(jax_passes, tracked=True), [tasks.LEARNING_RATES]),
}


def run(task, method, seed, setting):
    """After each pass, the seconds of training so far and the weights."""
    passes = METHODS[method][0](task, seed, *setting)
    next(passes)
    start = time.perf_counter()
    return [(time.perf_counter() - start, weights) for weights in passes]


def best_settings(path):
    """For each task and method, the setting whose seed 0 ends with the best metric."""
    if not path.exists():
        found = {}
        for task, method in tqdm(
            list(itertools.product(tasks.TASKS, METHODS)), "search"
        ):
            scores = {
                setting: tasks.metric(task, run(task, method, 0, setting)[-1][1])
                for setting in itertools.product(*METHODS[method][1])
            }
            found[f"{task} {method}"] = max(scores, key=scores.get)
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(found))
    return json.loads(path.read_text())


def main():
    settings = best_settings(Path("out/ranking.json"))
    print(
        f"| Task | {' | '.join(METHODS)} | LibAUC's time | Ours, to its metric "
        "| Ours, all passes | Compilation |\n" + "|---" * 8 + "|"
    )
    for task in tasks.TASKS:
        cells, seconds, metrics = [task], {}, {}
        for method in METHODS:
            setting = settings[f"{task} {method}"]
            runs = [run(task, method, seed, setting) for seed in range(tasks.SEEDS)]
            seconds[method] = np.mean([[t for t, _ in r] for r in runs], 0)
            scored = slice(None) if method == "compjax" else slice(-1, None)
            metrics[method] = np.array(
                [[tasks.metric(task, w) for _, w in r[scored]] for r in runs]
            )
            last = metrics[method][:, -1]
            cells.append(
                f"{last.mean():.1f} ± {last.std():.1f} ({', '.join(map(str, setting))})"
            )
        theirs, ours = seconds["LibAUC"][-1], seconds["compjax"]
        reached = ours[metrics["compjax"].mean(0) >= metrics["LibAUC"].mean()]
        cells += [
            f"{theirs:.1f} s",
            f"{reached[0] / theirs:.2f}" if len(reached) else "not reached",
            f"{ours[-1] / theirs:.2f}",
            f"{compiled(task, True)[2]:.1f} s",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
