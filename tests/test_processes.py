"""Runs that span processes: two hosts on loopback, and a run that is killed."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import compjax
from tests.helpers import assert_close

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


def start(code, **environment):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **environment}
    return subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=environment)


def host(path):
    """One of two processes, each with two devices and half of every batch."""
    from tests import test_devices as devices

    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    split = jax.NamedSharding(mesh, jax.P("data"))

    def place(batch):
        halves = [np.split(np.asarray(x), 2)[jax.process_index()] for x in batch]
        return tuple(jax.make_array_from_process_local_data(split, x) for x in halves)

    init, step = devices.make_step()
    results = [devices.run(init, jax.jit(step), place=place)]
    init, step = devices.make_step(axis_name="data")
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P()}
    results += [
        devices.run(init, jax.jit(jax.shard_map(step, mesh=mesh, **specs)), place=place)
    ]
    Path(path).write_bytes(pickle.dumps(results))


def test_two_processes_agree_with_one(tmp_path):
    from tests.test_devices import on_one_device

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [
        start(
            f"import jax; jax.distributed.initialize({address!r}, 2, {rank}, "
            f"coordinator_bind_address={address!r}); "
            f"import {__name__} as t; t.host({str(tmp_path / str(rank))!r})",
            JAX_NUM_CPU_DEVICES="2",
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for rank in range(2):
        for results in pickle.loads((tmp_path / str(rank)).read_bytes()):
            assert_close(results, on_one_device(), rtol=1e-4, atol=1e-5)


STEPS = 30


def train(folder, kill_at=None):
    """Resumes from the last checkpoint in ``folder``, and saves every 5 steps."""

    def loss(w, x):
        z = compjax.standardize(jax.numpy.tanh(x * w), 0)
        return compjax.logmeanexp(z * x, where=x > 0)

    def batch(step):
        return np.random.default_rng(step).normal(size=(8, 2)).astype("float32")

    tx = optax.chain(compjax.compositional_grad(loss, batch(0)), optax.adam(0.1))
    update = jax.jit(tx.update)
    w = jax.numpy.ones(2)
    carry, options = (
        (w, tx.init(w)),
        ocp.CheckpointManagerOptions(save_interval_steps=5),
    )
    with ocp.CheckpointManager(folder, options=options) as manager:
        done = manager.latest_step() or 0
        if done:
            carry = manager.restore(done, args=ocp.args.StandardRestore(carry))
        for step in range(done + 1, STEPS + 1):
            updates, state = update(None, carry[1], carry[0], batch=batch(step))
            carry = optax.apply_updates(carry[0], updates), state
            manager.save(step, args=ocp.args.StandardSave(carry))
            if step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
    return done, carry


@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="compares with a CPU process"
)
def test_a_killed_run_ends_bit_identical(tmp_path):
    # Between two checkpoints, and then just as a save has begun.
    for kill_at in (12, 20):
        arguments = str(tmp_path / "killed"), kill_at
        code = f"import conftest, {__name__} as t; t.train{arguments}"
        assert start(code).wait(240) == -signal.SIGKILL
    done, resumed = train(tmp_path / "killed")
    assert done in (15, 20)
    chex.assert_trees_all_equal(resumed, train(tmp_path / "whole")[1])
