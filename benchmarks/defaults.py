"""The default rate where it is hardest to get right, beside plain Adam.

python -m benchmarks.defaults [--parts ordered ratio large]
"""

import argparse
import contextlib
import itertools

import jax
import numpy as np
import optax

import compjax
from benchmarks import datasets
from benchmarks.accuracy import SEEDS, STEPS, best, cell, cosine, gaps
from benchmarks.problems import PROBLEMS, rare_ratio

LARGE_LEARNING_RATES = (0.003, 0.03, 0.3)
SCHEDULES = {
    "cosine": cosine,
    "constant": lambda steps: optax.constant_schedule(1.0),
    "restarts": lambda steps: lambda step: cosine(steps // 4)(step % (steps // 4)),
}


def _row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _head(*cells):
    print()
    _row(*cells)
    print("|---" * len(cells) + "|")


def _orders(order, *settings):
    return np.stack([order(*settings, seed) for seed in range(SEEDS)])


def _compare(problem, orders):
    plain, _, plain_step = best(gaps(problem, orders, None))
    ours, _, our_step = best(gaps(problem, orders, "auto"))
    ratio = f"{plain.mean() / ours.mean():,.1f}"
    return cell(plain, plain_step), cell(ours, our_step), ratio


def _named_rate(problem, order):
    """The rate that `diagnose` names for one pass of a stream."""
    batches = [
        jax.tree.map(lambda x, rows=rows: x[rows], problem.data)
        for rows in order[: problem.rows // order.shape[1]]
    ]
    with contextlib.redirect_stdout(None):
        return compjax.diagnose(problem.loss, problem.start, batches, steps=0).rate


def _ordered_row(name, label, problem, orders):
    plain, ours, _ = _compare(problem, orders)
    rate = _named_rate(problem, orders[0])
    named, _, step = best(gaps(problem, orders, (rate,)))
    cells = plain, ours, f"1/{1 / rate:.0f}", cell(named, step)
    _row(name, label, orders.shape[2], *cells)


def ordered():
    _head("Problem", "Order", "Batch", "Plain Adam", "Default", "Rate", "At that rate")
    for name in ("sharpe", "mean_variance"):
        problem = PROBLEMS[name]()
        for size in (1, 8):
            orders = _orders(datasets.in_order, problem.rows, size, STEPS[size])
            _ordered_row(name, "by date", problem, orders)
    for name in ("tilted_risk", "dice", "fairness_gap", "barlow_twins"):
        problem = PROBLEMS[name]()
        for length in (100, 1000):
            orders = _orders(datasets.in_runs, problem.classes, length, 8, STEPS[8])
            _ordered_row(name, f"runs of {length:,}", problem, orders)


def ratio():
    _head("Batch", "Plain Adam", "compjax", "Plain / compjax")
    problem = rare_ratio()
    for size in (1, 8, 64):
        orders = _orders(datasets.shuffled, problem.rows, size, STEPS[size])
        _row(size, *_compare(problem, orders))


def large():
    """Our gap over plain Adam's. A star marks an excess beyond the seeds' spread."""
    _head("Problem", "Batch", *(name.capitalize() for name in SCHEDULES))
    problems = ((name, build()) for name, build in PROBLEMS.items())
    for (name, problem), size in itertools.product(problems, (256, 1024)):
        orders = _orders(datasets.shuffled, problem.rows, size, STEPS[512])
        cells = []
        for schedule in SCHEDULES.values():
            plain, ours = (
                gaps(problem, orders, rate, LARGE_LEARNING_RATES, schedule)[0]
                for rate in (None, "auto")
            )
            behind = ours.mean(1) > plain.mean(1) + plain.std(1)
            pairs = zip(ours.mean(1) / plain.mean(1), behind, strict=True)
            cells.append(", ".join(f"{x:.2f}" + "\\*" * int(b) for x, b in pairs))
        _row(name, size, *cells)


def main():
    parts = {part.__name__: part for part in (ordered, ratio, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
