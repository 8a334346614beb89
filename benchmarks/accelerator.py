"""Large steps on the default device, as ratios to the plain step timed beside them.

python -m benchmarks.accelerator [--small] [words that select rows]
"""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor

import jax

from benchmarks import large, timing


def kernels(side):
    """The kernels and copies in a compiled step. A loop's body counts once."""
    blocks = side.step.as_text().split("\n\n")
    fused = set(re.findall(r"calls=(%[\w.-]+)", "".join(blocks)))
    text = "".join(block for block in blocks if block.partition(" ")[0] not in fused)
    return len(re.findall(r" (?:fusion|custom-call|copy|dot|convolution)\(", text))


def prepare(case, small):
    *pair, batch = case(small)
    return [timing.Stepper(*side, batch).compile() for side in pair]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="sizes for a CPU")
    parser.add_argument("words", nargs="*", default=[""])
    options = parser.parse_args()
    cases = {k: x for k, x in large.CASES.items() if any(w in k for w in options.words)}
    # All is compiled before anything is timed.
    with ThreadPoolExecutor(len(cases)) as pool:
        pairs = list(pool.map(lambda x: prepare(x, options.small), cases.values()))

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    print("| Model | Plain step | Step | Memory | Kernels, plain | Kernels |")
    print("|---" * 6 + "|")
    for name, (plain, ours) in zip(cases, pairs, strict=True):
        seconds, ratio = timing.race(plain, ours, least=17)
        memory = ours.memory / plain.memory
        print(
            f"| {name} | {timing.duration(seconds)} | {ratio:.2f} | {memory:.2f} "
            f"| {kernels(plain)} | {kernels(ours)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
