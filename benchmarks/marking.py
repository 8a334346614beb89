"""`mark` beside `convert`, in time and in accuracy.

python -m benchmarks.marking
"""

import functools
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import compjax
from benchmarks import large, normalization, steps, training
from benchmarks.timing import Stepper, duration, race


def dense(depth):
    layers = (nn.Dense(96, use_bias=False), nn.BatchNorm(False), nn.relu)
    return nn.Sequential([f if f is nn.relu else f.clone() for f in layers * depth])


def loss(model, params, batch):
    x, stats = batch
    y, new = model.apply(
        {"params": params, "batch_stats": stats}, x, mutable="batch_stats"
    )
    return jnp.mean((y - 1) ** 2), new["batch_stats"]


def losses(model):
    converted = functools.partial(loss, compjax.linen.convert(model))
    return converted, compjax.mark(functools.partial(loss, model), (0, None))


def step_row(model, shape):
    x = jax.random.normal(steps.KEY, shape)
    variables = large.initial(model, x)
    pair = []
    for f in losses(model):
        _, ours, _ = steps.steps(f, f, variables["params"], x, variables["batch_stats"])
        jax.clear_caches()
        pair.append(Stepper(*ours, x).compile())
    seconds, ratio = race(*pair, least=17, rounds=61)
    compilation = pair[1].compilation / pair[0].compilation
    return duration(seconds), f"{ratio:.2f}", f"{compilation:.2f}"


def analysis_row(depth):
    """Seconds for one trace, and for `init` through `convert` and `mark`."""
    model, x = dense(depth), jnp.ones((2, 96))
    variables = jax.eval_shape(model.init, steps.KEY, x)
    args = variables["params"], (x, variables["batch_stats"])
    calls = [compjax.gradient_estimator(f, has_aux=True).init for f in losses(model)]
    times = []
    for call in [functools.partial(loss, model), *calls]:
        start = time.perf_counter()
        jax.eval_shape(call, *args)
        times.append(time.perf_counter() - start)
    return [f"{1e3 * t / depth:.1f} ms" for t in times]


def accuracy_row(size, learning_rate):
    """Test accuracy after an epoch, as in the Full Normalization benchmark."""
    (images, labels), test = normalization.load()
    for method in ("FullNorm", "mark"):
        train, accuracy = normalization.compiled("resnet", method, size, False)
        found = []
        for seed in range(normalization.SEEDS):
            rows = normalization.order(labels, f"size {size}", 1, seed)
            rates = learning_rate * training.schedule(len(rows))
            found.append(accuracy(train(images, labels, rows, seed, rates), *test))
        yield f"{np.mean(found):.1f} ± {np.std(found):.1f}"


def main():
    resnet = large.ResNet((2, 2, 2), 8, jnp.float32)
    print("| Model | Step with `convert` | With `mark` | Trace and compile |")
    print("|---" * 4 + "|")
    for name, model, shape in (
        *((f"ResNet, batch {n}", resnet, (n, 32, 32, 3)) for n in (1, 2, 32)),
        *((f"Dense, depth {n}", dense(n), (64, 96)) for n in (6, 50)),
    ):
        print(f"| {name} | {' | '.join(step_row(model, shape))} |", flush=True)
    print("\n| Layers | A trace | `init` with `convert` | `init` with `mark` |")
    print("|---" * 4 + "|")
    analysis_row(2)
    for depth in (10, 100, 1000):
        print(f"| {depth:,} | {' | '.join(analysis_row(depth))} |", flush=True)
    print("\n| Batch | Accuracy with `convert` | With `mark` |\n|---|---|---|")
    for size, learning_rate in ((2, 0.002), (1, 0.003)):
        print(
            f"| {size} | {' | '.join(accuracy_row(size, learning_rate))} |", flush=True
        )


if __name__ == "__main__":
    main()
