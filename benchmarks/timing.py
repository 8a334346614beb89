"""Times two calls beside each other."""

import time

import jax
import jax.numpy as jnp
import numpy as np

ROUNDS = 9


class Stepper:
    """Takes a step at each call. Once compiled, it knows its compilation and memory."""

    def __init__(self, step, carry, batch):
        self.carry = jax.tree.map(lambda x: jnp.array(x, x.dtype), carry)
        self.step, self.batch = step, batch

    def compile(self):
        start = time.perf_counter()
        jitted = jax.jit(self.step, donate_argnums=0)
        self.step = jitted.lower(self.carry, self.batch).compile()
        self.compilation = time.perf_counter() - start
        memory = self.step.memory_analysis()
        self.memory = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        return self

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


def duration(time):
    return f"{time * 1e3:,.{2 if time < 0.01 else 0}f} ms"
