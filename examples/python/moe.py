"""A dropless mixture of experts in JAX, with one expert on each of 4 CPU devices.

Each token travels to its expert and back by `lax.ragged_all_to_all`, so none is dropped and no
padding is sent. The result and the gradients are checked against a dense version.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

import unisono.jax

EXPERTS, TOKENS, WIDTH = 4, 256, 32

jax.config.update("jax_num_cpu_devices", EXPERTS)
unisono.jax.enable()


def exchange(rows: Array, counts: Array, room: int) -> Array:
    """Device i sends `counts[i, j]` rows to device j. Rows are packed, on both sides."""
    me = lax.axis_index("experts")
    sent_from, received_at = (jnp.cumsum(counts, axis) - counts for axis in (1, 0))
    lists = sent_from[me], counts[me], received_at[me], counts[:, me]
    return lax.ragged_all_to_all(rows, jnp.zeros((room, WIDTH)), *lists, axis_name="experts")


def route(tokens: Array, router: Array) -> tuple[Array, Array]:
    scores = jax.nn.softmax(tokens @ router)
    return scores.argmax(1), scores.max(1, keepdims=True)


def on_each_device(tokens: Array, router: Array, experts: Array) -> Array:
    chosen, gate = route(tokens, router)
    order = jnp.argsort(chosen)
    counts = lax.all_gather(jnp.bincount(chosen, length=EXPERTS), "experts")
    arrived = exchange(tokens[order], counts, room=TOKENS)
    returned = exchange(jnp.tanh(arrived @ experts[0]), counts.T, room=len(tokens))
    return gate * returned[jnp.argsort(order)]


def dense(tokens: Array, router: Array, experts: Array) -> Array:
    chosen, gate = route(tokens, router)
    return gate * jnp.tanh(tokens @ experts)[chosen, jnp.arange(TOKENS)]


mesh = jax.sharding.Mesh(jax.devices(), ("experts",))
split = P("experts")
dropless = jax.shard_map(
    on_each_device, mesh=mesh, in_specs=(split, P(), split), out_specs=split, check_vma=False
)

random = np.random.default_rng(0)
shapes = (TOKENS, WIDTH), (WIDTH, EXPERTS), (EXPERTS, WIDTH, WIDTH)
inputs = [random.normal(0.1, 0.3, shape).astype(np.float32) for shape in shapes]
results = [
    jax.jit(jax.value_and_grad(lambda given, layer=layer: jnp.sum(layer(*given) ** 2)))(inputs)
    for layer in (dropless, dense)
]
for ours, theirs in zip(*map(jax.tree.leaves, results), strict=True):
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)
loads = np.bincount(route(*inputs[:2])[0])
print(f"The experts got {loads} tokens. The loss and its gradients equal the dense layer's")
