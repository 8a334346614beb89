"""Runs the lanes of a sweep: vmapped, sharded, and in chunks that fit in memory."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from compjax._jaxpr import steering
from compjax._tracking.state import find_state

Lane = Mapping[str, Any]
"""A run's vmapped hyper-parameters, and as ``"seed"`` the position of its seed."""

_ZERO = np.int32(0)


class Experiment(NamedTuple):
    """One run of a sweep, as pure functions.

    Attributes:
        keys: For each seed, a key for the parameters and one for the batches.
        shared: Whether to draw once for each seed, as there are fewer than lanes.
    """

    optimizer: Callable[..., optax.GradientTransformationExtraArgs]
    init: Callable[[jax.Array], Any]
    sample: Callable[[jax.Array, Any], Any]
    metrics: Callable[[Any, Any], Mapping[str, jax.Array]] | None
    keys: jax.Array
    shared: bool = False

    def _tx(self, lane: Lane) -> optax.GradientTransformationExtraArgs:
        weak = jnp.asarray(0.0)  # The floats of a single run widen nothing either.
        setting = {k: weak.at[()].set(v) for k, v in lane.items() if k != "seed"}
        return self.optimizer(**setting)

    def _draw(self, lane: Lane, draw: Callable[[jax.Array], Any]) -> Any:
        if self.shared:
            return jax.tree.map(lambda x: x[lane["seed"]], jax.vmap(draw)(self.keys))
        return draw(self.keys[lane["seed"]])

    def start(self, lane: Lane) -> Any:
        """The first parameters and optimiser state, with no weak types."""
        params = self._draw(lane, lambda keys: self.init(keys[0]))
        params = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), params)
        return params, self._tx(lane).init(params)

    def advance(self, lane: Lane, carry: Any, data: Any, first: Any, stop: Any) -> Any:
        """Takes the steps from ``first`` to ``stop``, or one if that is None."""
        tx = self._tx(lane)

        def step(index: jax.Array, carry: Any) -> Any:
            params, state = carry
            batch = self._draw(
                lane, lambda keys: self.sample(jax.random.fold_in(keys[1], index), data)
            )
            updates, state = tx.update(None, state, params, batch=batch)
            return optax.apply_updates(params, updates), state

        return (
            step(first, carry)
            if stop is None
            else jax.lax.fori_loop(first, stop, step, carry)
        )

    def record(self, carry: Any, data: Any) -> dict[str, jax.Array]:
        """The loss and the metrics."""
        metrics = self.metrics(carry[0], data) if self.metrics else {}
        if not isinstance(metrics, Mapping) or any(map(jnp.ndim, metrics.values())):
            raise TypeError(
                f"metrics must return a dict of scalars, but got {metrics}."
            )
        return {"loss": find_state(carry[1]).loss, **metrics}


class _Chunk:
    """An experiment compiled for a fixed number of lanes."""

    def __init__(
        self, experiment: Experiment, lanes: Lane, data: Any, size: int
    ) -> None:
        devices = jax.local_devices()[:size]
        mesh = Mesh(np.array(devices), ("lanes",))
        self.size = -(-size // len(devices)) * len(devices)
        self.split = NamedSharding(mesh, PartitionSpec("lanes"))
        self.data = jax.device_put(data, NamedSharding(mesh, PartitionSpec()))
        shared = len(experiment.keys) < self.size // len(devices)
        experiment = experiment._replace(shared=shared)

        with ThreadPoolExecutor() as pool:  # The three programs compile side by side.
            example = self.take(lanes, 0)
            start = jax.jit(jax.vmap(experiment.start), out_shardings=self.split)
            compiling = [pool.submit(start.lower(example).compile, steering.RUN_ONCE)]
            carry = start.eval_shape(example)

            advance = jax.vmap(experiment.advance, (0, 0, None, None, None))
            advance = jax.jit(advance, out_shardings=self.split, donate_argnums=1)
            traced = advance.trace(example, carry, self.data, _ZERO, _ZERO)
            self.stepwise = steering.slow_in_a_loop(traced.jaxpr)
            if self.stepwise:
                traced = advance.trace(example, carry, self.data, _ZERO, None)
            compiling.append(pool.submit(traced.lower().compile))

            record = jax.jit(jax.vmap(experiment.record, (0, None)))
            self.record = record.lower(carry, self.data).compile()
            self.start, self.advance = (future.result() for future in compiling)

    def take(self, lanes: Lane, first: int) -> Lane:
        """The lanes from ``first`` on, with the last repeated to fill the chunk."""
        rows = np.arange(first, first + self.size)
        columns = {name: x.take(rows, mode="clip") for name, x in lanes.items()}
        return jax.device_put(columns, self.split)

    def bytes_per_device(self) -> int:
        """What the compiler expects the lanes to need, besides the shared data."""
        step: Any = self.advance.memory_analysis()
        record: Any = self.record.memory_analysis()
        return step.output_size_in_bytes + max(
            step.temp_size_in_bytes, record.temp_size_in_bytes
        )

    def _continue(self, first: Any, stop: Any, lanes: Lane, carry: Any) -> Any:
        if self.stepwise:
            for index in np.arange(first, stop, dtype=np.int32):
                carry = self.advance(lanes, carry, self.data, index, None)
        else:
            carry = self.advance(lanes, carry, self.data, first, stop)
        return carry, jax.device_get(self.record(carry, self.data))

    def run(
        self, chunks: list[Lane], stops: np.ndarray, report: Callable[[int], Any]
    ) -> Any:
        """The history and the last parameters of each lane, with a thread a chunk."""
        carries, history = [self.start(lanes) for lanes in chunks], []
        with ThreadPoolExecutor(len(chunks)) as pool:
            for first, stop in itertools.pairwise([_ZERO, *stops.astype(np.int32)]):
                go = functools.partial(self._continue, first, stop)
                pairs = list(pool.map(go, chunks, carries))
                carries = [carry for carry, _ in pairs]
                history.append(_joined(record for _, record in pairs))
                report(int(stop - first))
        params = _joined(carry[0] for carry in carries)
        return jax.tree.map(lambda *x: np.stack(x, 1), *history), params


def _joined(trees: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *x: np.concatenate(x), *trees)


def _threads() -> int:
    """How many chunks to run at once. One CPU device would leave its cores idle."""
    if jax.default_backend() != "cpu" or jax.local_device_count() > 1:
        return 1
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1


def _free_memory() -> int:
    """The bytes free on each device. CPU devices share the host's."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    import psutil

    return psutil.virtual_memory().available // jax.local_device_count()


def run_lanes(
    experiment: Experiment,
    lanes: Lane,
    data: Any,
    stops: np.ndarray,
    memory: int | None,
    report: Callable[[int], Any],
) -> list[Any]:
    """For lanes that ran together, their histories at ``stops`` and last parameters.

    ``report`` is told of steps as they finish, summed over lanes.
    """
    count, budget = len(lanes["seed"]), memory or _free_memory() // 2
    threads = min(_threads(), count)
    budget //= threads
    chunk = _Chunk(experiment, lanes, data, -(-count // threads))
    if chunk.bytes_per_device() > budget:
        devices = chunk.split.num_devices
        each = max(chunk.size // devices * budget // chunk.bytes_per_device(), 1)
        chunk = _Chunk(experiment, lanes, data, each * devices)

    def run(firsts: tuple[int, ...]) -> Any:
        real = min(chunk.size * len(firsts), count - firsts[0])
        chunks = [chunk.take(lanes, first) for first in firsts]
        result = chunk.run(chunks, stops, lambda steps: report(steps * real))
        return jax.tree.map(lambda x: x[:real], result)

    return list(map(run, itertools.batched(range(0, count, chunk.size), threads)))
