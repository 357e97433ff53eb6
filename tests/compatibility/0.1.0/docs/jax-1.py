import jax
import unisono.jax

jax.config.update("jax_num_cpu_devices", 2)
unisono.jax.enable()

sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
values = jax.device_put(jax.numpy.ones(8), sharding)
assert jax.jit(jax.numpy.sum)(values) == 8
print(unisono.jax.skipped())
