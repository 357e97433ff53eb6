"""Checks our reading of replica groups against XLA, by having it gather each device's number."""

import jax
import numpy as np
from jax.extend.xla import register_hlo_module_transformation
from jaxlib._hlo import hlo_module_from_text

from unisono.jax import _hlo
from unisono.jax._groups import groups_of

jax.config.update("jax_num_cpu_devices", 8)


def all_gather_in(module):
    found = [i for c in module.computations for i in c.instructions if i.opcode == "all-gather"]
    return found[0] if found else None


def parse(groups):
    text = f"""HloModule m, num_partitions=8
        ENTRY e {{ p = f32[1] parameter(0)
          ROOT r = f32[4] all-gather(p), channel_id=1, replica_groups={groups}, dimensions={{0}},
            use_global_device_ids=true }}"""
    serialized = hlo_module_from_text(text).as_serialized_hlo_module_proto()
    return all_gather_in(_hlo.Module.FromString(serialized))


def plant_groups(serialized):
    module = _hlo.Module.FromString(serialized)
    if (instruction := all_gather_in(module)) is None:
        return None
    for field in ("listed_groups", "iota_groups", "mesh_groups"):
        instruction.ClearField(field)
        if sample.HasField(field):
            getattr(instruction, field).CopyFrom(getattr(sample, field))
    return module.SerializeToString()


register_hlo_module_transformation(plant_groups, name="plant", platforms="cpu")
mesh, spec = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("x", "y")), jax.P(("x", "y"))
for form in [
    "{{7,1,2,4},{0,3,6,5}}",
    "[2,4]<=[8]",
    "[2,4]<=[2,2,2]T(2,0,1)",
    "mesh['a'=4,'b'=1,'c'=2] {'a'}",
    "mesh['a'=2,'b'=2,'c'=2] {'c','a'}",
    "mesh['a'=2,'b'=2,'c'=2] {'a','b'}",
    "mesh['a'=2,'b'=4] {'b':(2)2,'a'}",
    "mesh['a'=2,'b'=4] {'a','b':(1)2}",
    "mesh['a'=8] {'a':(4)2,'a':(1)2}",
    "mesh['a'=2,'b'=4], device_ids=(3,1,4,0,5,2,7,6) {'b'}",
    "mesh['a'=4,'b'=2], device_ids=([2,2,2]T(1,2,0)) {'a'}",
]:
    sample = parse(form)
    jax.clear_caches()
    gather = jax.shard_map(
        lambda x: jax.lax.all_gather(x, "y", tiled=True), mesh=mesh, in_specs=spec, out_specs=spec
    )
    theirs = {tuple(row) for row in np.reshape(jax.jit(gather)(np.arange(8)), (8, 4)).tolist()}
    assert theirs == set(map(tuple, groups_of(sample, 8))), (form, theirs, groups_of(sample, 8))
print("all agree")
