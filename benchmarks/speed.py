"""The cost of each interface, as a ratio to its plain counterpart timed beside it.

python -m benchmarks.speed [words that select rows]
"""

import sys

import jax

from benchmarks import calls, steps
from benchmarks.timing import Stepper, duration, race


def compiled(build):
    """The plain step's seconds, and our ratios of time, compilation and memory."""
    *pair, batch = build()
    plain, ours = (Stepper(*side, batch) for side in pair)
    for side in (plain, ours):
        jax.clear_caches()
        side.compile()
    ratios = ours.compilation / plain.compilation, ours.memory / plain.memory
    return *race(plain, ours, least=21), *ratios


def network(build):
    plain, step, compilation, memory = compiled(build)
    return duration(plain), f"{step:.2f}", f"{compilation:.1f}", f"{memory:.2f}"


def on_both_sizes(head):
    cells = []
    for size in steps.SIZES:
        _, step, compilation, memory = compiled(
            lambda s=size: steps.on_perceptron(head, s)
        )
        cells.append(f"{step:.2f}")
    return *cells, f"{compilation:.1f}", f"{memory:.2f}"


def call(measure):
    results = [measure(size) for size in steps.SIZES]
    return [
        cell for plain, ratio in results for cell in (duration(plain), f"{ratio:.2f}")
    ]


def main():
    heads = {f"`mean`, {n} of them": steps.means(n) for n in (1, 10, 100)}
    heads |= {f"`{name}`": head for name, head in steps.HEADS.items()}
    for header, measure, cases in (
        (
            "Network | Plain step | Step | Trace and compile | Memory",
            network,
            steps.NETWORKS,
        ),
        (
            "Loss | Small step | Large step | Trace and compile | Memory",
            on_both_sizes,
            heads,
        ),
        ("Call | Small, plain | Ratio | Large, plain | Ratio", call, calls.CALLS),
    ):
        print(f"\n| {header} |\n" + "|---" * 5 + "|")
        for name, case in cases.items():
            if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
                print(f"| {name} | {' | '.join(measure(case))} |", flush=True)


if __name__ == "__main__":
    main()
