"""The part of Tinker's protobuf schema that training and sampling need.

The classes are built at import in a pool of their own, so they need no compiler, work with any protobuf
runtime, and cannot clash with the official SDK's. Enums are declared as int32, which is the same on the wire.
"""

from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Descriptor = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bool": _Descriptor.TYPE_BOOL,
    "bytes": _Descriptor.TYPE_BYTES,
    "double": _Descriptor.TYPE_DOUBLE,
    "int32": _Descriptor.TYPE_INT32,
    "int64": _Descriptor.TYPE_INT64,
    "string": _Descriptor.TYPE_STRING,
    "uint32": _Descriptor.TYPE_UINT32,
}


class Field(NamedTuple):
    number: int
    name: str
    type: str
    label: str = "single"
    """`single`, `repeated`, `map` (with string keys), or the name of the oneof that the field belongs to."""


SCHEMA = {
    "ForwardBackwardRequest": [
        Field(1, "model_id", "string"),
        Field(2, "seq_id", "int32"),
        Field(3, "data", "Datum", "repeated"),
        Field(4, "loss_fn", "string", "has_loss_fn"),
        Field(5, "loss_fn_config", "double", "map"),
        Field(6, "forward_only", "bool"),
        Field(7, "loss_fn_config_v2", "LossConfigValue", "map"),
    ],
    "LossConfigValue": [Field(1, "number", "double", "value"), Field(2, "text", "string", "value")],
    "Datum": [Field(1, "model_input", "Chunk", "repeated"), Field(2, "loss_fn_inputs", "Tensor", "map")],
    "Chunk": [Field(1, "encoded_text", "EncodedTextChunk", "chunk"), Field(2, "image", "ImageChunk", "chunk")],
    "ImageChunk": [
        Field(1, "data", "bytes"),
        Field(2, "format", "string"),
        Field(3, "expected_tokens", "int32", "has_expected_tokens"),
    ],
    "EncodedTextChunk": [Field(1, "tokens", "bytes")],
    "Tensor": [
        Field(1, "dense", "bytes", "encoding"),
        Field(2, "sparse_csr", "SparseCsr", "encoding"),
        Field(3, "dtype", "int32"),
        Field(4, "shape", "int64", "repeated"),
    ],
    "SparseCsr": [Field(1, "values", "bytes"), Field(2, "crow_indices", "bytes"), Field(3, "col_indices", "bytes")],
    "ForwardBackwardOutput": [
        Field(1, "loss_fn_output_type", "string"),
        Field(2, "loss_fn_outputs", "ArrayRecord", "repeated"),
        Field(3, "metrics", "double", "map"),
    ],
    "ArrayRecord": [Field(2, "fields", "BatchedTensor", "map"), Field(3, "num_datums", "int64")],
    "BatchedTensor": [
        Field(1, "data", "bytes"),
        Field(2, "offsets", "bytes"),
        Field(3, "dtype", "int32"),
        Field(4, "trailing_shape", "int64", "repeated"),
    ],
    "SampleResponse": [
        Field(1, "sequences", "SampledSequence", "repeated"),
        Field(2, "prompt_logprobs", "bytes", "has_prompt_logprobs"),
        Field(3, "topk_prompt_logprobs", "TopkLogprobs"),
        Field(4, "prompt_cache_hit_tokens", "int32"),
    ],
    "TopkLogprobs": [
        Field(1, "token_ids", "bytes"),
        Field(2, "logprobs", "bytes"),
        Field(3, "k", "uint32"),
        Field(4, "length", "uint32"),
    ],
    "SampledSequence": [
        Field(1, "stop_reason", "int32"),
        Field(2, "tokens", "bytes"),
        Field(3, "logprobs", "bytes", "has_logprobs"),
    ],
}


def _declare(message: descriptor_pb2.DescriptorProto, field: Field) -> None:
    type_name = field.type
    if field.label == "map":
        entry = message.nested_type.add(name=field.name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _declare(entry, Field(1, "key", "string"))
        _declare(entry, Field(2, "value", field.type))
        type_name = f"{message.name}.{entry.name}"

    declared = message.field.add(name=field.name, number=field.number, label=_Descriptor.LABEL_OPTIONAL)
    declared.type = _SCALARS.get(type_name, _Descriptor.TYPE_MESSAGE)
    if type_name not in _SCALARS:
        declared.type_name = f".{type_name}"

    if field.label in ("repeated", "map"):
        declared.label = _Descriptor.LABEL_REPEATED
    elif field.label != "single":
        if field.label not in [oneof.name for oneof in message.oneof_decl]:
            message.oneof_decl.add(name=field.label)
        declared.oneof_index = [oneof.name for oneof in message.oneof_decl].index(field.label)


def _build_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="crucible_hydra/tinker.proto", syntax="proto3")
    for name, fields in SCHEMA.items():
        message = file.message_type.add(name=name)
        for field in fields:
            _declare(message, field)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in SCHEMA}


_CLASSES = _build_classes()
ForwardBackwardRequest = _CLASSES["ForwardBackwardRequest"]
ForwardBackwardOutput = _CLASSES["ForwardBackwardOutput"]
SampleResponse = _CLASSES["SampleResponse"]
