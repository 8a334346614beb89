"""Traces a function, and runs it with each marker replaced.

A Python-level context could not do this: JAX's trace caches skip the Python code of
an inner `jit`, `scan` or `checkpoint` that was traced before.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from compjax._jaxpr import axes
from compjax._jaxpr.body import Body, Site, bind, in_place_of, parse, scan_layout, walk
from compjax._jaxpr.marker import Marker
from compjax._jaxpr.primitive import Marking, Observation, Parts, marking, unpack

type Handler = Callable[[Marker, Any, Observation[jax.Array]], tuple[Parts, Any]]
"""``handler(marker, given, seen) -> (replacement, result)``, on whole arrays."""

type _Trees = dict[int, Any]  # A pytree for each marker, by index.
type _Call = Callable[[Sequence[Any], _Trees], tuple[list[Any], _Trees]]


class Program:
    """A function traced at given arguments, with the named ``axes`` at size 1.

    Attributes:
        jaxpr: Its trace.
        body: The same, with the markers located.
        markers: Its markers, in the order of tracing.
        output: The shapes and types that it returns.
    """

    def __init__(
        self, fn: Callable[..., Any], *args: Any, axes: axes.Names = ()
    ) -> None:
        # The fresh lambda keeps JAX from reusing a trace with stale closed-over values.
        trace = jax.make_jaxpr(
            lambda *args: fn(*args),
            axis_env=[(name, 1) for name in axes],
            return_shape=True,
        )
        with marking(
            Marking.TRAINING if marking.value is Marking.OFF else marking.value
        ):
            self.jaxpr, self.output = trace(*args)
        self.body, self.markers = parse(self.jaxpr)

    def run(
        self,
        handler: Handler,
        given: Sequence[Any],
        *args: Any,
        evaluate: Callable[[Any, Sequence[Any]], Sequence[Any]] = bind,
    ) -> tuple[Any, list[Any]]:
        """Evaluates the function with ``handler`` in place of each marker.

        Args:
            handler: Computes a marker's replacement, and a result to hand out.
            given: For each marker, a pytree for the handler. Its arrays lead with
                the axes `Marker.loops`, which the handler does not see.
            *args: The arguments, shaped as when traced.
            evaluate: Evaluates each equation that has no marker.

        Returns:
            The function's output and each marker's result, stacked over its loops.
            The result is all zeros for a marker in a branch that was not taken.
        """

        def replace(
            marker: Marker, given: Any, operands: Sequence[Any], priors: dict[Any, Any]
        ) -> Any:
            seen = unpack([jnp.asarray(x) for x in operands], marker)
            layer = marker.name, marker.parts
            if marker.follows is not None:  # It gets what an earlier call saw, if near.
                seen = seen._replace(prior=priors.get((marker.follows, layer)))
            priors[marker.index, layer] = seen.prior
            whole = jax.tree.map(axes.replicate, seen)
            if marker.total is not None:
                whole = whole._replace(weight=jnp.asarray(marker.total, marker.dtype))
            parts, result = handler(marker, given, whole)
            return list(map(axes.typed_like, parts, seen.statistic)), result

        def run(body: Body, args: Sequence[Any], given: _Trees) -> Any:
            results: _Trees = {}
            priors: dict[Any, Any] = {}

            def apply(eqn: Any, site: Site, operands: list[Any]) -> Sequence[Any]:
                with in_place_of(eqn, eqn.source_info):
                    if site is None:
                        return evaluate(eqn, operands)
                    if isinstance(site, int):
                        marker = self.markers[site]
                        outputs, results[site] = replace(
                            marker, given[site], operands, priors
                        )
                        return outputs
                    calls = [functools.partial(run, inner) for inner in site]
                    within = {i: given[i] for inner in site for i in inner.span}
                    rule = RULES[eqn.primitive.name]
                    outputs, found = rule(eqn, calls, operands, within)
                    results.update(found)
                    return outputs

            return walk(body, args, lambda value: value, apply), results

        outputs, results = run(self.body, jax.tree.leaves(args), dict(enumerate(given)))
        output = jax.tree.unflatten(jax.tree.structure(self.output), outputs)
        return output, [results[marker.index] for marker in self.markers]


def explicit_shardings(eqn: Any) -> list[list[Any]]:
    """Those of the inputs and of the outputs of a `jit`, if it was given any."""
    found = [
        [s if isinstance(s, jax.sharding.Sharding) else None for s in eqn.params[key]]
        for key in ("in_shardings", "out_shardings")
    ]
    return found if any(map(any, found)) else []


def _jit(eqn: Any, calls: Sequence[_Call], operands: list[Any], given: _Trees) -> Any:
    if not (shardings := explicit_shardings(eqn)):
        return calls[0](operands, given)
    ins, outs = shardings
    call = jax.jit(calls[0], in_shardings=(ins, None), out_shardings=(outs, None))
    return call(operands, given)


def _checkpoint(
    eqn: Any, calls: Sequence[_Call], operands: list[Any], given: _Trees
) -> Any:
    prevent_cse = any(jax.tree.leaves(eqn.params["prevent_cse"]))
    policy = eqn.params["policy"]
    call = jax.checkpoint(calls[0], prevent_cse=prevent_cse, policy=policy)
    return call(operands, given)


def _scan(eqn: Any, calls: Sequence[_Call], operands: list[Any], given: _Trees) -> Any:
    num_consts, num_carry = scan_layout(eqn)
    consts, rest = operands[:num_consts], operands[num_consts:]

    def step(carry: list[Any], inputs: tuple[list[Any], _Trees]) -> Any:
        outputs, results = calls[0]([*consts, *carry, *inputs[0]], inputs[1])
        return outputs[:num_carry], (outputs[num_carry:], results)

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, (stacked, results) = lax.scan(
        step, rest[:num_carry], (rest[num_carry:], given), **options
    )
    return [*carry, *stacked], results


def _cond(eqn: Any, calls: Sequence[_Call], operands: list[Any], given: _Trees) -> Any:
    def run(call: _Call) -> tuple[list[Any], _Trees]:
        return call(operands[1:], given)

    branches = [functools.partial(run, call) for call in calls]
    shapes = {i: x for f in branches for i, x in jax.eval_shape(f)[1].items()}
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    def fill(branch: Callable[[], Any]) -> tuple[list[Any], _Trees]:
        outputs, results = branch()
        return outputs, zeros | results

    return lax.switch(operands[0], [functools.partial(fill, f) for f in branches])


def _shard_map(
    eqn: Any, calls: Sequence[_Call], operands: list[Any], given: _Trees
) -> Any:
    params = eqn.params
    call = jax.shard_map(
        calls[0],
        mesh=params["mesh"],
        in_specs=(list(params["in_specs"]), PartitionSpec()),
        out_specs=(list(params["out_specs"]), PartitionSpec()),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return call(operands, given)


RULES = {
    "jit": _jit,
    "remat2": _checkpoint,
    "scan": _scan,
    "cond": _cond,
    "shard_map": _shard_map,
}
"""For each call that may hold a marker, how to make it with other bodies."""
