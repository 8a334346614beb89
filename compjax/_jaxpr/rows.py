"""Finds the equations that reduce over the batch's rows."""

from collections.abc import Sequence
from typing import Any

from compjax._jaxpr.body import Body, source_line
from compjax._jaxpr.primitive import SCOPE


def batch_reductions(small: Body, large: Body) -> list[str]:
    """The lines that reduce over the batch with no marker, from traces at two sizes."""

    def shapes(variables: Sequence[Any]) -> list[Any]:
        return [getattr(v.aval, "shape", None) for v in variables]

    if len(small.jaxpr.eqns) != len(large.jaxpr.eqns):
        return []
    lines = []
    for position, (a, b) in enumerate(
        zip(small.jaxpr.eqns, large.jaxpr.eqns, strict=True)
    ):
        sites = small.sites.get(position), large.sites.get(position)
        if isinstance(sites[0], list) and isinstance(sites[1], list):
            for bodies in zip(sites[0], sites[1], strict=False):
                lines += batch_reductions(*bodies)
        elif (
            shapes(a.invars) != shapes(b.invars)
            and shapes(a.outvars) == shapes(b.outvars)
            and SCOPE not in str(a.source_info.name_stack)
        ):
            lines.append(source_line(a))
    return list(dict.fromkeys(lines))
