"""The cost of each interface, as a ratio to its plain counterpart timed beside it.

python -m benchmarks.speed [words that select rows]
"""

import contextlib
import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import compjax
from benchmarks import scaling, steps

ROUNDS = 9


class Stepper:
    """Takes a step at each call. With `jit`, it knows its compilation and memory."""

    def __init__(self, step, carry, batch, jit=True):
        self.carry = jax.tree.map(lambda x: jnp.array(x, x.dtype), carry)
        self.step, self.batch = step, batch
        if jit:
            jax.clear_caches()
            start = time.perf_counter()
            jitted = jax.jit(step, donate_argnums=0)
            self.step = jitted.lower(self.carry, batch).compile()
            self.compilation = time.perf_counter() - start
            memory = self.step.memory_analysis()
            self.memory = memory.argument_size_in_bytes + memory.temp_size_in_bytes

    def __call__(self):
        self.carry = self.step(self.carry, self.batch)
        return self.carry


def seconds(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats


def race(plain, ours, least=1, rounds=ROUNDS):
    """The plain call's seconds and our ratio to it, over alternating rounds."""
    seconds(plain, 1), seconds(ours, 4 * least - 3)  # Past compilation and warm-up.
    repeats = least
    if least > 1:  # A step is too short to time alone.
        repeats *= max(round(0.04 / seconds(plain, least) / least), 1)
    times = [[seconds(f, repeats) for f in (plain, ours)] for _ in range(rounds)]
    plain_times, our_times = np.transpose(times)
    return np.median(plain_times), np.median(our_times / plain_times)


def compiled(build):
    """The plain step's seconds, and our ratios of time, compilation and memory."""
    *pair, batch = build()
    plain, ours = (Stepper(*side, batch) for side in pair)
    ratios = ours.compilation / plain.compilation, ours.memory / plain.memory
    return *race(plain, ours, least=21), *ratios


def network(build):
    plain, step, compilation, memory = compiled(build)
    return _duration(plain), f"{step:.2f}", f"{compilation:.1f}", f"{memory:.2f}"


def on_both_sizes(head):
    cells = []
    for size in steps.SIZES:
        _, step, compilation, memory = compiled(
            lambda s=size: steps.on_perceptron(head, s)
        )
        cells.append(f"{step:.2f}")
    return *cells, f"{compilation:.1f}", f"{memory:.2f}"


def without_jit(size):
    *pair, batch = steps.on_perceptron(steps.HEADS["sharpe"], size)
    return race(*(Stepper(*side, batch, jit=False) for side in pair), least=21)


def passes(name, size):
    """Against one pass of the plain mini-batch loss or gradient, over 64 batches."""
    features, hidden, rows = steps.SIZES[size]
    weights = scaling.initial(steps.KEY, (features, hidden, 1))
    batches = list(jax.random.normal(steps.KEY, (64, rows, features)))
    loss = scaling.loss
    once = jax.jit(loss if name in ("evaluate", "calibrate") else jax.grad(loss))
    state = compjax.gradient_estimator(loss).init(weights, batches[0])
    arguments = (weights, state) if name == "calibrate" else (weights,)
    ours = functools.partial(getattr(compjax, name), loss, *arguments, batches)
    with contextlib.redirect_stdout(None):  # diagnose prints its verdict.
        return race(lambda: [once(weights, x) for x in batches], ours, rounds=3)


def sweep(size):
    """16 runs, against the same vmapped by hand with `jax.grad`. Both compile."""
    features, hidden, rows = steps.SIZES[size]
    data, length = jax.random.normal(steps.KEY, (4096, features)), 100_000 // rows // 4

    def initial(key):
        return scaling.initial(key, (features, hidden, 1))

    def sample(key, data):
        return jax.random.choice(key, data, (rows,))

    def plain():
        def run(key, data):
            def step(k, carry):
                batch = sample(jax.random.fold_in(key, k), data)
                return steps.descend(
                    carry[0], jax.grad(scaling.loss)(carry[0], batch), carry[1]
                )

            weights = initial(key)
            return jax.lax.fori_loop(
                0, length, step, (weights, steps.SGD.init(weights))
            )

        return jax.jit(jax.vmap(run, (0, None)))(jax.random.split(steps.KEY, 16), data)

    def optimizer():
        return optax.chain(compjax.compositional_grad(scaling.loss, data), steps.SGD)

    options = {"steps": length, "seeds": 16, "progress": False}
    return race(
        plain,
        lambda: compjax.sweep(optimizer, initial, sample, data, **options).params,
        rounds=1,
    )


def call(measure):
    results = [measure(size) for size in steps.SIZES]
    return [
        cell for plain, ratio in results for cell in (_duration(plain), f"{ratio:.1f}")
    ]


def _duration(time):
    return f"{time * 1e3:,.{2 if time < 0.01 else 0}f} ms"


def main():
    heads = {f"`mean`, {n} of them": steps.means(n) for n in (1, 10, 100)}
    heads |= {f"`{name}`": head for name, head in steps.HEADS.items()}
    names = "evaluate", "exact_value_and_grad", "calibrate", "diagnose"
    calls = {f"`{name}`": functools.partial(passes, name) for name in names}
    calls |= {"`sweep`": sweep, "A step without `jit`": without_jit}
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
        ("Call | Small, plain | Ratio | Large, plain | Ratio", call, calls),
    ):
        print(f"\n| {header} |\n" + "|---" * 5 + "|")
        for name, case in cases.items():
            if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
                print(f"| {name} | {' | '.join(measure(case))} |", flush=True)


if __name__ == "__main__":
    main()
