"""The scalars in one of TensorBoard's events, which is a protocol buffer."""

import struct
from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

# The fields that are read, of TensorFlow's event.proto, summary.proto and tensor.proto.
_FIELDS = {
    "Event": {"step": (2, "int64"), "summary": (5, "Summary")},
    "Summary": {"value": (1, "repeated Value")},
    "Value": {
        "tag": (1, "bytes"),
        "simple_value": (2, "float"),
        "tensor": (8, "Tensor"),
        "metadata": (9, "Metadata"),
    },
    "Metadata": {"plugin_data": (1, "PluginData")},
    "PluginData": {"plugin_name": (1, "bytes")},
    "Tensor": {
        "dtype": (1, "int32"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "repeated float"),
        "double_val": (6, "repeated double"),
        "int_val": (7, "repeated int32"),
        "int64_val": (10, "repeated int64"),
    },
}
_FLOAT32 = 1
# For each `dtype`: how `tensor_content` packs a number, and the field that otherwise has it.
_DTYPES = {
    _FLOAT32: ("<f", "float_val"),
    2: ("<d", "double_val"),
    3: ("<i", "int_val"),
    9: ("<q", "int64_val"),
}


def _event_class() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="event.proto")
    for name, fields in _FIELDS.items():
        described = file.message_type.add(name=name)
        for field_name, (number, declared) in fields.items():
            kind = declared.removeprefix("repeated ")
            label = kinds.LABEL_OPTIONAL if kind == declared else kinds.LABEL_REPEATED
            field = described.field.add(name=field_name, number=number, label=label)
            if kind in _FIELDS:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Event"))


_EVENT = _event_class()


def scalars(record: bytes) -> Iterator[tuple[str, float, float]]:
    """Each one's tag, step and value."""
    try:
        event = _EVENT.FromString(record)
    except message.DecodeError:
        return
    for value in event.summary.value:
        number = _number(value)
        if number is not None:
            yield value.tag.decode(errors="replace"), float(event.step), number


def _number(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return _in_single_precision(value.simple_value)
    tensor, plugin = value.tensor, value.metadata.plugin_data.plugin_name
    # A writer may name the plugin only in a tag's first event.
    if plugin not in (b"", b"scalars") or tensor.dtype not in _DTYPES:
        return None
    packing, field = _DTYPES[tensor.dtype]
    is_packed = len(tensor.tensor_content) == struct.calcsize(packing)
    numbers = struct.unpack(packing, tensor.tensor_content) if is_packed else getattr(tensor, field)
    if len(numbers) != 1:
        return None
    return _in_single_precision(numbers[0]) if tensor.dtype == _FLOAT32 else float(numbers[0])


def _in_single_precision(number: float) -> float:
    """0.1, and not 0.10000000149."""
    return float(f"{number:.7g}")
