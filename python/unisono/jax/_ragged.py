"""The gradient of `lax.ragged_all_to_all`.

JAX's own rule is wrong for empty slices, for rows that are sent twice, and with groups of devices.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import ad
from jax._src.lax import parallel
from jax.experimental.xla_metadata import set_xla_metadata

from unisono import _hooks

ADDS = "unisono_adds"
"""The attribute of an exchange whose slices are added to the output, and may overlap."""


def mend_gradient() -> None:
    primitive = _hooks.require(parallel, "ragged_all_to_all_p")
    _hooks.require(ad, "primitive_transposes", used_in=parallel)[primitive] = _transpose


def _transpose(cotangent: Any, operand: Any, output: Any, *lists: Any, **axes: Any) -> list[Any]:
    gradients = [None] * 6
    if type(cotangent) is ad.Zero:
        return gradients
    starts, sent, places, received = lists

    def from_peers(offsets: Any) -> Any:
        return lax.all_to_all(offsets, split_axis=0, concat_axis=0, tiled=True, **axes)

    places = from_peers(places)
    if ad.is_undefined_primal(operand):
        back = (
            cotangent,
            ad.zeros_like_aval(operand.aval),
            places,
            received,
            from_peers(starts),
            sent,
        )
        with set_xla_metadata(**{ADDS: "true"}):
            gradients[0] = parallel.ragged_all_to_all_p.bind(*back, **axes)
    if ad.is_undefined_primal(output):
        first = places.astype(jnp.int32)
        edges = jnp.zeros(len(cotangent), jnp.int32).at[first].add(1, mode="drop")
        edges = edges.at[first + received.astype(jnp.int32)].add(-1, mode="drop")
        is_written = jnp.expand_dims(edges.cumsum() > 0, tuple(range(1, cotangent.ndim)))
        gradients[1] = jnp.where(is_written, jnp.zeros_like(cotangent), cotangent)
    return gradients
