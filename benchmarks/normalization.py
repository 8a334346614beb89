"""FullNorm beside BatchNorm, GroupNorm and Batch Renormalization on Fashion-MNIST.

python -m benchmarks.normalization [--large] [--networks resnet] [--data FOLDER]

Results are appended to out/normalization.jsonl, and a finished row is not run again.
So an interrupted run resumes, and several processes can share the work.
"""

import argparse
import functools
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import compjax
from benchmarks import datasets, networks
from benchmarks.datasets import shuffled
from benchmarks.training import climb, schedule

NETWORKS = {"resnet": networks.ResNet, "mlp": networks.MLP, "cnn": networks.CNN}
WIDTHS = {"resnet": 8, "mlp": 64, "cnn": 8}
BATCHES = {"shuffled 64": 64, "size 2": 2, "size 1": 1, "one label": 64}
METHODS = {
    "BatchNorm": "batch",
    "Accumulated": "batch",
    "GroupNorm": "group",
    "Renorm": "renorm",
    "FullNorm": "batch",
}
SEEDS = 3


def load(folder=None):
    """Standardised images and their labels, for training and for the test."""
    splits = (datasets.fashion_mnist(split, folder) for split in ("train", "t10k"))
    return [
        (jnp.asarray(x[..., None] - 0.286) / 0.353, jnp.asarray(y)) for x, y in splits
    ]


def order(labels, batches, epochs, seed):
    """The rows of each step's batch."""
    size = BATCHES[batches]
    if batches != "one label":
        return shuffled(len(labels), size, epochs * len(labels) // size, seed)
    rng, steps = np.random.default_rng(seed), epochs * len(labels) // size // 10
    classes = [np.flatnonzero(labels == label) for label in range(10)]
    rows = [c[shuffled(len(c), size, steps, rng.integers(2**31))] for c in classes]
    return rng.permutation(np.concatenate(rows))


def micro_batches(size):
    """How many batches the accumulated method takes for one step."""
    return max(64 // size, 8)


@functools.cache
def compiled(network, method, size, large):
    """Functions that train one model and that score it. All else is an argument."""
    momentum = 0.99 if size == 64 else 0.999
    if method == "Accumulated":  # As much as its micro-batches would decay it in turn.
        momentum **= micro_batches(size)
    model = NETWORKS[network](
        METHODS.get(method, "batch"), WIDTHS[network] * (4 if large else 1), momentum
    )
    trained = compjax.linen.convert(model) if method == "FullNorm" else model

    def loss(params, batch):
        images, labels, averages = batch
        variables = {"params": params, "batch_stats": averages}
        logits, new = trained.apply(variables, images, True, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), new["batch_stats"]

    tracked = method in ("FullNorm", "mark")
    loss = compjax.mark(loss, (0, 0, None)) if method == "mark" else loss

    @jax.jit
    def train(images, labels, rows, seed, learning_rates):
        variables = model.init(jax.random.key(seed), images[:1], False)
        params, averages = variables["params"], variables.get("batch_stats", {})
        tx = optax.chain(optax.sgd(lambda step: learning_rates[step], momentum=0.9))
        if tracked:
            example = images[:1], labels[:1], averages
            tx = optax.chain(
                compjax.compositional_grad(loss, example, has_aux=True), tx
            )

        def step(carry, rows):
            params, averages, state = carry
            batch = images[rows], labels[rows], averages
            if tracked:
                updates, state = tx.update(None, state, params, batch=batch)
                averages = compjax.find_state(state).aux
            elif method == "Accumulated":  # The micro-batches are lanes of a vmap.
                gradient = jax.vmap(jax.grad(loss, has_aux=True), (None, (0, 0, None)))
                grads, averages = jax.tree.map(
                    lambda x: x.mean(0), gradient(params, batch)
                )
                updates, state = tx.update(grads, state, params)
            else:
                grads, averages = jax.grad(loss, has_aux=True)(params, batch)
                updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), averages, state), None

        (params, averages, _), _ = jax.lax.scan(
            step, (params, averages, tx.init(params)), rows
        )
        return {"params": params, "batch_stats": averages}

    @jax.jit
    def accuracy(variables, images, labels):  # Always of the unconverted model.
        return 100 * jnp.mean(
            model.apply(variables, images, False).argmax(-1) == labels
        )

    return train, accuracy


def measure(data, network, batches, method, epochs, large):
    """Test accuracies by seed, at the learning rate with the best training fit."""
    (images, labels), test = data
    train, accuracy = compiled(network, method, BATCHES[batches], large)
    micro = micro_batches(BATCHES[batches])

    @functools.cache
    def run(learning_rate, seed, constant=False):
        rows = order(np.asarray(labels), batches, epochs, seed)
        if method == "Accumulated":
            rows = rows[: len(rows) // micro * micro].reshape(-1, micro, rows.shape[1])
        shape = jnp.ones(len(rows)) if constant else schedule(len(rows))
        return train(images, labels, rows, seed, learning_rate * shape)

    def fit(learning_rate):
        # One-label runs vary too much from seed to seed for one seed to choose.
        seeds = range(SEEDS if batches == "one label" else 1)
        sample = images[:10_000], labels[:10_000]
        return np.mean([accuracy(run(learning_rate, seed), *sample) for seed in seeds])

    start = {"shuffled 64": 0.09, "one label": 0.01}.get(
        batches, 0.001 * BATCHES[batches]
    )
    start = 0.09 if method == "Accumulated" else start
    best = climb(fit, start / (3 if network == "mlp" else 1))
    result = {"learning_rate": best}
    result["accuracy"] = [float(accuracy(run(best, s), *test)) for s in range(SEEDS)]
    if method == "FullNorm":
        result["constant"] = [
            float(accuracy(run(best, s, True), *test)) for s in range(SEEDS)
        ]
    return result


def report(results, path):
    """Prints a table of ``results`` and plots them."""
    print(
        f"| Network | Batches | {' | '.join(METHODS)} | FullNorm, constant |\n"
        + "|---" * 8
        + "|"
    )
    shown = [name for name in NETWORKS if any(key[0] == name for key in results)]
    figure = Figure(figsize=(1 + 3.4 * len(shown), 3.6), layout="constrained")
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for network, axes in zip(shown, panels, strict=True):
        for x, batches in enumerate(BATCHES):
            cells = []
            for i, method in enumerate(METHODS):
                if not (row := results.get((network, batches, method))):
                    cells.append("")
                    continue
                mean, spread = np.mean(row["accuracy"]), np.std(row["accuracy"])
                cells.append(f"{mean:.1f} ± {spread:.1f} ({row['learning_rate']:.1g})")
                colour = ("C7", "C5", "C2", "C1", "C0")[i]
                axes.bar(
                    x + (i - 2) / 6,
                    mean,
                    0.16,
                    yerr=spread,
                    color=colour,
                    label=method,
                )
            constant = results.get((network, batches, "FullNorm"), {}).get(
                "constant", []
            )
            cells.append(", ".join(f"{value:.1f}" for value in constant))
            print(f"| {network} | {batches} | {' | '.join(cells)} |")
        axes.set_xticks(range(len(BATCHES)), BATCHES, fontsize=9)
        axes.set_title(network)
    panels[0].set_ylabel("test accuracy (%)")
    handles, names = panels[0].get_legend_handles_labels()
    legend = dict(zip(names, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, choices in (
        ("networks", NETWORKS),
        ("batches", BATCHES),
        ("methods", METHODS),
    ):
        parser.add_argument(f"--{flag}", nargs="+", choices=choices, default=choices)
    parser.add_argument(
        "--large", action="store_true", help="4 times as wide, 20 epochs"
    )
    parser.add_argument("--data", help="a folder with Fashion-MNIST's four .gz files")
    parser.add_argument("--output", type=Path, default=Path("out/normalization.jsonl"))
    args = parser.parse_args()

    data = load(args.data)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.touch()

    def finished():
        rows = map(json.loads, args.output.read_text().splitlines())
        return {tuple(row["key"]): row for row in rows if row["large"] == args.large}

    for key in tqdm(list(itertools.product(args.networks, args.batches, args.methods))):
        if key not in finished():
            row = measure(data, *key, 20 if args.large else 2, args.large)
            with args.output.open("a") as file:
                print(json.dumps({"key": key, "large": args.large, **row}), file=file)
    report(finished(), args.output.with_suffix(".png"))


if __name__ == "__main__":
    main()
