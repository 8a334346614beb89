"""Fine-tunes an ImageNet ResNet at batch 1 and 2, beside frozen BatchNorm and others.

python -m benchmarks.fine_tuning [TABLE ...] [--large] [--weights FOLDER]
"""

import argparse
import functools
import itertools

import jax
import numpy as np
import optax

import compjax
from benchmarks import datasets, pretrained
from benchmarks.training import SEEDS, cell, climb, recorded, rounded, trainer

SETTINGS = {"small": ("resnet18", 3, 32), "large": ("resnet50", 4, 224)}
"""The architecture, how many of its stages are used, and the side of an image."""

DATA = {"Fashion-MNIST": datasets.fashion_mnist, "MNIST": datasets.mnist}
EPOCHS = {256: 3, 2048: 1}
METHODS = ("FullNorm", "Frozen", "BatchNorm", "Renorm")
FIRST_RATE = 7.29e-4
folder = None


@functools.cache
def load(setting, name):
    """3,500 rows to draw the training rows from, 500 to validate and 1,000 to test."""
    images, labels = DATA[name]()
    rows = np.random.default_rng(0).permutation(len(labels))[:5000]
    images = np.asarray(pretrained.prepare(images[rows], SETTINGS[setting][2]))
    splits = (np.split(x, [3500, 4000]) for x in (images, labels[rows]))
    return list(zip(*splits, strict=True))


@functools.cache
def compiled(setting, method, size, dtype):
    """The model, its training loop, and its inference."""
    model = pretrained.ResNet(
        *SETTINGS[setting][:2],
        classes=10,
        renorm=method == "Renorm",
        momentum=1 - size / 200,  # The running averages span 200 rows.
        dtype=dtype,
    )
    tracked = method in ("FullNorm", "Not adopted")
    trained = compjax.linen.convert(model) if tracked else model

    def loss(variables, images, labels):
        train = method != "Frozen"
        logits, new = trained.apply(variables, images, train, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), new["batch_stats"]

    forward = jax.jit(lambda variables, images: model.apply(variables, images, False))
    return model, trainer(loss, tracked, scaled=dtype == "float16"), forward


@functools.cache
def start(setting, name, rows, seed, model, forward):
    """A seed's training rows and first variables, adopted if there is a ``forward``."""
    pool = load(setting, name)[0]
    chosen = np.random.default_rng(seed).permutation(len(pool[0]))[:rows]
    data, variables = [x[chosen] for x in pool], pretrained.load(model, seed, folder)
    if forward:
        batches = np.split(data[0], rows // 64)
        variables = compjax.linen.adopt(forward, variables, batches)
    return data, variables


@recorded
def run(setting, name, rows, method, size, dtype, learning_rate, seed):
    """The accuracies on the validation rows and on the test rows."""
    model, train, forward = compiled(setting, method, size, dtype)
    adopts = forward if method == "FullNorm" else None
    data, variables = start(setting, name, rows, seed, model, adopts)
    order = datasets.shuffled(rows, size, EPOCHS[rows] * rows // size, seed)
    variables = train(variables, data, order, learning_rate)

    def accuracy(images, labels):
        logits = [forward(variables, x) for x in np.split(images, len(images) // 50)]
        return 100 * float(np.mean(np.concatenate(logits).argmax(-1) == labels))

    return [accuracy(*split) for split in load(setting, name)[1:]]


def best_rate(*job):
    """The learning rate with the best validation accuracy on seed 0."""
    first = FIRST_RATE if job[-1] == 2 else best_rate(*job[:-1], 2)
    return climb(lambda rate: run(*job, "float32", rate, 0)[0], first)


def scores(*job, dtype="float32", rate=None):
    return [run(*job, dtype, rate or best_rate(*job), seed)[1] for seed in SEEDS]


def accuracy_table(setting):
    print(f"| Data | Rows | Batch | {' | '.join(METHODS)} | BatchNorm, batch 32 |")
    for rows, name, size in itertools.product(EPOCHS, DATA, (2, 1)):
        jobs = [(method, size) for method in METHODS] + [("BatchNorm", 32)]
        jobs = [(setting, name, rows, *job) for job in jobs]
        cells = [f"{cell(scores(*job))} ({best_rate(*job):.0e})" for job in jobs]
        print(f"| {name} | {rows} | {size} | {' | '.join(cells)} |", flush=True)


def usable(job):
    """The mean accuracy by learning rate, until it is 2 points down on both sides."""
    curve = {}

    def at(i):
        rate = rounded(best_rate(*job) * 3.0**i)
        return curve.setdefault(rate, np.mean(scores(*job, rate=rate)))

    for side in (1, -1):
        i = 0
        while at(i) >= max(curve.values()) - 2:
            i += side
    return dict(sorted(curve.items()))


def range_table(setting):
    print("| Data | Rows | Method | Lowest | Highest | Ratio | By learning rate |")
    for rows, name, method in itertools.product(EPOCHS, DATA, ("FullNorm", "Frozen")):
        curve = usable((setting, name, rows, method, 2))
        rates = np.geomspace(min(curve), max(curve), 1000)
        between = np.interp(np.log(rates), np.log(list(curve)), list(curve.values()))
        low, high = rates[between >= max(curve.values()) - 2][[0, -1]]
        points = ", ".join(f"{rate:.0e}: {x:.1f}" for rate, x in curve.items())
        ends = f"{low:.1e} | {high:.1e} | {high / low:.1f}"
        print(f"| {name} | {rows} | {method} | {ends} | {points} |", flush=True)


def precision_table(setting):
    dtypes = "float32", "bfloat16", "float16"
    print(f"| Data | {' | '.join(dtypes)} | float32, not adopted |")
    for name in DATA:
        job = setting, name, 256
        cells = [cell(scores(*job, "FullNorm", 2, dtype=dtype)) for dtype in dtypes]
        cells.append(cell(scores(*job, "Not adopted", 2)))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


TABLES = {
    "accuracy": accuracy_table,
    "range": range_table,
    "precision": precision_table,
}


def main():
    global folder
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLES)
    parser.add_argument("--large", action="store_true", help="ResNet-50, 224 pixels")
    parser.add_argument("--weights", help="a folder with timm's model.safetensors")
    args = parser.parse_args()
    folder = args.weights
    for table in args.tables or TABLES:
        TABLES[table]("large" if args.large else "small")


if __name__ == "__main__":
    main()
