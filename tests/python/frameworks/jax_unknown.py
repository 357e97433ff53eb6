"""Gives the rewrite collectives that it cannot understand, and which it must leave to XLA."""

from jaxlib._hlo import hlo_module_from_text

from unisono.jax import _hlo, _rewrite

# Field 1000, holding two bytes. No XLA has it.
UNKNOWN = b"\xc2\x3e\x02\x08\x01"


def reasons(change, groups="{{0,1},{2,3}}"):
    text = f"""HloModule m, num_partitions=4
        ENTRY e {{ p = f32[1] parameter(0)
          ROOT r = f32[2] all-gather(p), channel_id=1, replica_groups={groups}, dimensions={{0}},
            use_global_device_ids=true }}"""
    module = _hlo.Module.FromString(hlo_module_from_text(text).as_serialized_hlo_module_proto())
    module.assignment.replica_count = 1
    for device in range(4):
        module.assignment.partitions.add(ids=[device])
    change(*module.computations[0].instructions)
    skipped = []
    rewritten = _rewrite.rewrite(module.SerializeToString(), skipped.append, False)
    assert (rewritten is None) == bool(skipped)
    return [each.reason for each in skipped]


def new_encoding(_, gather):
    gather.ClearField("listed_groups")
    gather.MergeFromString(UNKNOWN)


def new_encoding_in_the_list(_, gather):
    del gather.listed_groups.groups[:]
    gather.listed_groups.MergeFromString(UNKNOWN)


def partition_twice(_, gather):
    gather.listed_groups.groups[1].ids[0] = 0


assert reasons(lambda *_: None) == []
assert reasons(new_encoding)
assert reasons(new_encoding_in_the_list)
assert reasons(partition_twice)
assert reasons(lambda _, gather: gather.ClearField("use_global_device_ids"))
assert reasons(lambda _, gather: gather.iota_groups.ClearField("reshape"), "[2,2]<=[4]")
mesh = "mesh['a'=2,'b'=2] {'a'}"
assert reasons(lambda *_: None, mesh) == []
assert reasons(lambda _, gather: gather.mesh_groups.mesh.MergeFromString(UNKNOWN), mesh)
assert reasons(lambda operand, _: operand.shape.layout.MergeFromString(UNKNOWN))
assert reasons(lambda operand, _: operand.shape.ClearField("layout"))
assert reasons(lambda operand, _: operand.shape.is_dynamic.append(True))
print("all skipped")
