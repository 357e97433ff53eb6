"""The few fields of XLA's HloModuleProto that the rewrite needs. Protobuf keeps all the others.

A collective with any other field stays with XLA, since that field may change its meaning. So the
schema also lists the fields that are known not to.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# For each message, "name number type". A star marks a repeated field.
_SCHEMA = {
    "Module": [
        "name 1 string",
        "computations 3 *Computation",
        "entry_id 6 int64",
        "assignment 15 Assignment",
    ],
    "Assignment": ["replica_count 1 int32", "partitions 3 *Ids"],
    "Ids": ["ids 1 *int64"],
    "Computation": ["instructions 2 *Instruction", "id 5 int64", "root_id 6 int64"],
    "Instruction": [
        "name 1 string",
        "opcode 2 string",
        "shape 3 Shape",
        "metadata 7 bytes",
        "tuple_index 13 int64",
        "dimensions 14 *int64",
        "channel_id 26 int64",
        "custom_call_target 28 string",
        "id 35 int64",
        "operand_ids 36 *int64",
        "control_predecessor_ids 37 *int64",
        "called_computation_ids 38 *int64",
        "sharding 40 bytes",
        "backend_config 43 bytes",
        "replica_groups 49 *Ids",
        "source_target_pairs 52 *Pair",
        "constrain_layout 56 bool",
        "operand_shapes_with_layout 57 *Shape",
        "custom_call_has_side_effect 65 bool",
        "frontend_attributes 68 bytes",
        "use_global_device_ids 71 bool",
        "custom_call_api_version 77 int32",
        "statistics 82 bytes",
        "listed_groups 87 ListedGroups",
        "original_value 88 bytes",
        "iota_groups 92 IotaGroups",
        "mesh_groups 93 MeshGroups",
        "backend_config_payload 99 bytes",
    ],
    "Shape": [
        "element_type 2 int32",
        "dimensions 3 *int64",
        "tuple_shapes 4 *Shape",
        "layout 5 Layout",
        "is_dynamic 6 *bool",
    ],
    "Layout": ["minor_to_major 1 *int64", "tail_padding_alignment 16 int64"],
    "Pair": ["source 1 int64", "target 2 int64"],
    "ListedGroups": ["groups 1 *Ids"],
    "IotaGroups": ["count 1 int64", "size 2 int64", "reshape 3 *int64", "transpose 4 *int32"],
    "MeshGroups": ["mesh 1 Mesh", "axes 2 *AxisRef"],
    "Mesh": ["axes 1 *Axis", "device_ids 2 *int64", "iota 3 Iota"],
    "Axis": ["name 1 string", "size 2 int64"],
    "Iota": ["reshape 1 *int64", "transpose 2 *int64"],
    "AxisRef": ["index 1 int64", "part 2 SubAxis"],
    "SubAxis": ["before 1 int64", "size 2 int64"],
}


def _define() -> descriptor_pool.DescriptorPool:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, number, kind in map(str.split, fields):
            label = field_type.LABEL_REPEATED if "*" in kind else field_type.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            kind = kind.lstrip("*")
            if kind in _SCHEMA:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _define()


def _class_of(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))


Module = _class_of("Module")
Instruction = _class_of("Instruction")
Shape = _class_of("Shape")

# Values of XLA's PrimitiveType.
S64, U32, TUPLE, TOKEN = 5, 8, 13, 17
# A value of CustomCallApiVersion.
TYPED_FFI = 4


def has_unknown_fields(message: Any) -> bool:
    known = type(message)()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    return bool(known.ByteSize() != message.ByteSize())


def leaves(shape: Any) -> list[Any]:
    if shape.element_type != TUPLE:
        return [shape]
    return [leaf for part in shape.tuple_shapes for leaf in leaves(part)]
