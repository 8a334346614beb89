"""Runs the lanes of a sweep: vmapped, sharded, and in chunks that fit in memory."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from compjax._tracking.state import find_state

Lane = Mapping[str, Any]
"""A run's seed and its vmapped hyper-parameters."""


class Experiment(NamedTuple):
    """One run of a sweep, as pure functions."""

    optimizer: Callable[..., optax.GradientTransformationExtraArgs]
    init: Callable[[jax.Array], Any]
    sample: Callable[[jax.Array, Any], Any]
    metrics: Callable[[Any, Any], Mapping[str, jax.Array]] | None

    def _setup(self, lane: Lane) -> tuple[Any, jax.Array]:
        tx = self.optimizer(**{k: v for k, v in lane.items() if k != "seed"})
        return tx, jax.random.split(jax.random.key(lane["seed"]))

    def start(self, lane: Lane) -> Any:
        """The first parameters and optimiser state, with no weak types."""
        tx, keys = self._setup(lane)
        params = jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(x)), self.init(keys[0])
        )
        return params, tx.init(params)

    def advance(self, lane: Lane, carry: Any, data: Any, first: Any, stop: Any) -> Any:
        """Takes the steps from ``first`` to ``stop``, or one if that is None."""
        tx, keys = self._setup(lane)

        def step(index: jax.Array, carry: Any) -> Any:
            params, state = carry
            batch = self.sample(jax.random.fold_in(keys[1], index), data)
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
        self.start = jax.jit(jax.vmap(experiment.start), out_shardings=self.split)
        example = self.take(lanes, 0)
        carry = self.start.eval_shape(example)

        advance = jax.vmap(experiment.advance, (0, 0, None, None, None))
        advance = jax.jit(advance, out_shardings=self.split, donate_argnums=1)
        lowered = advance.lower(example, carry, self.data, 0, 0)
        # On a CPU, a convolution's gradient is many times slower inside a loop.
        self.stepwise = (
            devices[0].platform == "cpu"
            and "stablehlo.convolution" in lowered.as_text()
        )
        if self.stepwise:
            lowered = advance.lower(example, carry, self.data, 0, None)
        self.advance = lowered.compile()
        record = jax.jit(jax.vmap(experiment.record, (0, None)))
        self.record = record.lower(carry, self.data).compile()

    def take(self, lanes: Lane, first: int) -> Lane:
        """The lanes from ``first`` on, with the last repeated to fill the chunk."""
        rows = np.arange(first, first + self.size)
        columns = {name: x.at[rows].get(mode="clip") for name, x in lanes.items()}
        return jax.device_put(columns, self.split)

    def bytes_per_device(self) -> int:
        """What the compiler expects the lanes to need, besides the shared data."""
        step: Any = self.advance.memory_analysis()
        record: Any = self.record.memory_analysis()
        return step.output_size_in_bytes + max(
            step.temp_size_in_bytes, record.temp_size_in_bytes
        )

    def run(self, lanes: Lane, stops: np.ndarray, report: Callable[[int], Any]) -> Any:
        """The history and the last parameters of each lane."""
        carry, history, first = self.start(lanes), [], 0
        for stop in stops.tolist():
            if self.stepwise:
                for index in range(first, stop):
                    carry = self.advance(lanes, carry, self.data, index, None)
            else:
                carry = self.advance(lanes, carry, self.data, first, stop)
            history.append(jax.device_get(self.record(carry, self.data)))
            report(stop - first)
            first = stop
        return jax.tree.map(lambda *x: np.stack(x, 1), *history), jax.device_get(
            carry[0]
        )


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
    """For each chunk of lanes, their histories at ``stops`` and last parameters.

    ``report`` is told of steps as they finish, summed over lanes.
    """
    count, budget = len(lanes["seed"]), memory or _free_memory() // 2
    chunk = _Chunk(experiment, lanes, data, count)
    if chunk.bytes_per_device() > budget:
        devices = chunk.split.num_devices
        each = max(chunk.size // devices * budget // chunk.bytes_per_device(), 1)
        chunk = _Chunk(experiment, lanes, data, each * devices)

    def run(first: int) -> Any:
        real = min(chunk.size, count - first)
        result = chunk.run(chunk.take(lanes, first), stops, lambda n: report(n * real))
        return jax.tree.map(lambda x: x[:real], result)

    return [run(first) for first in range(0, count, chunk.size)]
