"""Values to protobuf bytes and back, for both ends of the wire. Decoded arrays are read-only views."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, Literal

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from crucible_hydra.tinker import messages
from crucible_hydra.tinker.images import ImageChunk
from crucible_hydra.tinker.values import (
    EMPTY_LOGPROB,
    Datum,
    LossOutput,
    ModelInput,
    SampledSequence,
    TextChunk,
    TopLogprobs,
)

_FLOAT32, _INT64, _INT32, _BFLOAT16 = 1, 2, 3, 4
_DTYPES: dict[int, np.dtype[Any]] = {
    _FLOAT32: np.dtype("<f4"),
    _INT64: np.dtype("<i8"),
    _INT32: np.dtype("<i4"),
    _BFLOAT16: np.dtype("<u2"),
}
_STOP_REASONS: dict[int, Literal["stop", "length"]] = {0: "stop", 1: "length"}
MOST_IMAGE_TOKENS = 2**15
MOST_SPARSE_COLUMNS = 256
"""A few bytes can claim any width, and the tensor is made dense."""


class CodecError(ValueError):
    """The bytes are not the message that they should be."""


@dataclass
class LossRequest:
    model_id: str
    seq_id: int
    data: Sequence[Datum]
    loss_fn: str
    loss_fn_config: Mapping[str, float | str]
    forward_only: bool


@dataclass
class SampleOutput:
    sequences: Sequence[SampledSequence]
    prompt_logprobs: NDArray[np.float32] | None = None
    top_prompt_logprobs: tuple[NDArray[np.int32], NDArray[np.float32]] | None = None
    """Token ids and their log-probabilities, as in `TopLogprobs`."""

    def scores(self, length: int, k: int) -> TopLogprobs:
        """Of a prompt of this length. Servers write NaN or 0 for its first token, or leave that out."""
        nothing = np.empty((length, 0), np.int32), np.empty((length, 0), np.float32)
        found = (self.prompt_logprobs, *((self.top_prompt_logprobs or (None, None)) if k else nothing))
        filled: list[Any] = []
        for rows, empty in zip(found, (np.nan, 0, EMPTY_LOGPROB), strict=True):
            if rows is None or len(rows) not in (length - 1, length) or rows.shape[1:] not in ((), (k,)):
                top = f", and the top {k} at each" if k else ""
                raise CodecError(f"it does not hold the log-probabilities of the {length} given tokens{top}")
            filled.append(np.insert(rows[len(rows) - length + 1 :], 0, empty, axis=0))
        return TopLogprobs(*filled)


def wire_size(datum: Datum) -> int:
    """The bytes that count towards a server's chunk limit."""
    inputs = sum(array.size * _DTYPES[_wire_type(array)].itemsize for array in datum.loss_inputs.values())
    chunks = datum.model_input.chunks
    return inputs + sum(4 * len(chunk) if isinstance(chunk, TextChunk) else len(chunk.file()[0]) for chunk in chunks)


def input_as_json(model_input: ModelInput) -> dict[str, Any]:
    """Sampling requests are JSON."""

    def as_json(chunk: TextChunk | ImageChunk) -> dict[str, Any]:
        if isinstance(chunk, TextChunk):
            return {"type": "encoded_text", "tokens": chunk.tokens.tolist()}
        content, kind = chunk.file()
        data = base64.b64encode(content).decode()
        return {"type": "image", "data": data, "format": kind, "expected_tokens": len(chunk)}

    return {"chunks": [as_json(chunk) for chunk in model_input.chunks]}


def encode_loss_request(request: LossRequest) -> bytes:
    message = messages.ForwardBackwardRequest(
        model_id=request.model_id, seq_id=request.seq_id, loss_fn=request.loss_fn, forward_only=request.forward_only
    )
    for name, value in request.loss_fn_config.items():
        if isinstance(value, str):
            message.loss_fn_config_v2[name].text = value
        else:  # Older servers read only the first map.
            message.loss_fn_config[name] = message.loss_fn_config_v2[name].number = float(value)
    # Protobuf reads joined messages as one. Many small ones stay in the cache, and cost a fraction of one large one.
    return b"".join([message.SerializeToString(deterministic=True), *map(_encode_datum, request.data)])


def decode_loss_request(content: bytes) -> LossRequest:
    message = _parse(messages.ForwardBackwardRequest, content)
    config = {
        name: value.text if value.HasField("text") else value.number
        for name, value in message.loss_fn_config_v2.items()
    }
    return LossRequest(
        model_id=message.model_id,
        seq_id=message.seq_id,
        data=[_decode_datum(datum) for datum in message.data],
        loss_fn=message.loss_fn,
        loss_fn_config=config or dict(message.loss_fn_config),
        forward_only=message.forward_only,
    )


def encode_loss_output(output: LossOutput) -> bytes:
    message = messages.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics=output.metrics)
    for layout, neighbours in groupby(output.outputs, _layout):
        datums = list(neighbours)
        record = message.loss_fn_outputs.add(num_datums=len(datums))
        for name, (dtype, trailing_shape) in layout.items():
            pieces = [_to_bytes(datum[name], dtype) for datum in datums]
            tensor = record.fields[name]
            tensor.data = b"".join(pieces)
            tensor.offsets = _to_bytes(np.cumsum([0, *map(len, pieces)]), _INT64)
            tensor.dtype = dtype
            tensor.trailing_shape.extend(trailing_shape)
    return bytes(message.SerializeToString(deterministic=True))


def decode_loss_output(content: bytes) -> LossOutput:
    message = _parse(messages.ForwardBackwardOutput, content)
    outputs: list[dict[str, NDArray[Any]]] = []
    for record in message.loss_fn_outputs:
        columns = {name: _split_batch(tensor) for name, tensor in record.fields.items()}
        counts = {len(column) for column in columns.values()}
        if len(counts | ({record.num_datums} - {0})) > 1:
            raise CodecError("the fields of a record disagree on its number of datums")
        # A record without fields has no bytes to back its count.
        count = counts.pop() if counts else record.num_datums
        if not columns and not 0 <= len(outputs) + count <= 2**20:
            raise CodecError(f"a record claims {count} datums")
        outputs.extend({name: column[index] for name, column in columns.items()} for index in range(count))
    return LossOutput(outputs, dict(message.metrics))


def encode_sample_output(output: SampleOutput) -> bytes:
    message = messages.SampleResponse()
    if output.sequences:
        message.prompt_cache_hit_tokens = output.sequences[0].cached_tokens
    for sequence in output.sequences:
        encoded = message.sequences.add(stop_reason=int(sequence.stop_reason == "length"))
        encoded.tokens = _to_bytes(sequence.tokens, _INT32)
        if sequence.logprobs is not None:
            encoded.logprobs = _to_bytes(sequence.logprobs, _FLOAT32)
    if output.prompt_logprobs is not None:
        message.prompt_logprobs = _to_bytes(output.prompt_logprobs, _FLOAT32)
    if output.top_prompt_logprobs is not None:
        (tokens, logprobs), top = output.top_prompt_logprobs, message.topk_prompt_logprobs
        top.token_ids, top.logprobs = _to_bytes(tokens, _INT32), _to_bytes(logprobs, _FLOAT32)
        top.length, top.k = tokens.shape
    return bytes(message.SerializeToString())


def decode_sample_output(content: bytes) -> SampleOutput:
    message = _parse(messages.SampleResponse, content)
    sequences = [_decode_sequence(sequence) for sequence in message.sequences]
    output = SampleOutput(with_cached_tokens(sequences, message.prompt_cache_hit_tokens))
    if message.HasField("prompt_logprobs"):
        output.prompt_logprobs = _to_array(message.prompt_logprobs, _FLOAT32)
    if message.HasField("topk_prompt_logprobs"):
        top = message.topk_prompt_logprobs
        tokens, logprobs = _to_array(top.token_ids, _INT32), _to_array(top.logprobs, _FLOAT32)
        output.top_prompt_logprobs = _reshape(tokens, (top.length, top.k)), _reshape(logprobs, (top.length, top.k))
    return output


def with_cached_tokens(sequences: Sequence[SampledSequence], hits: int) -> list[SampledSequence]:
    """A reply counts its prompt's cache hits once. For its later sequences, the prompt is at least as cached."""
    return [replace(sequence, cached_tokens=max(hits, 0)) for sequence in sequences] if hits else list(sequences)


def _parse(message_class: Any, content: bytes) -> Any:
    try:
        return message_class.FromString(content)
    except (DecodeError, UnicodeDecodeError) as error:
        raise CodecError(f"not a {message_class.__name__} protobuf message") from error


def _wire_type(array: NDArray[Any]) -> int:
    return _INT64 if array.dtype.kind in "iu" else _FLOAT32


def _layout(output: Mapping[str, NDArray[Any]]) -> dict[str, tuple[int, tuple[int, ...]]]:
    return {name: (_wire_type(array), array.shape[1:]) for name, array in output.items()}


def _to_bytes(values: NDArray[Any] | Sequence[float], dtype: int) -> bytes:
    return np.asarray(values, dtype=_DTYPES[dtype]).tobytes()


def _to_array(content: bytes, dtype: int) -> NDArray[Any]:
    if dtype not in _DTYPES:
        raise CodecError(f"unknown tensor dtype {dtype}")
    if len(content) % _DTYPES[dtype].itemsize:
        raise CodecError(f"{len(content)} bytes do not hold whole {_DTYPES[dtype].itemsize}-byte values")
    array = np.frombuffer(content, dtype=_DTYPES[dtype])
    # A bfloat16 is the upper half of a float32.
    return (array.astype(np.uint32) << 16).view(np.float32) if dtype == _BFLOAT16 else array


def _reshape(array: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    try:
        if min(shape) >= 0:
            return array.reshape(shape)
    except ValueError:
        pass
    raise CodecError(f"{array.size} values do not have the shape {list(shape)[:8]}")


def _encode_datum(datum: Datum) -> bytes:
    message = messages.ForwardBackwardRequest()
    encoded = message.data.add()
    for chunk in datum.model_input.chunks:
        if isinstance(chunk, TextChunk):
            encoded.model_input.add().encoded_text.tokens = _to_bytes(chunk.tokens, _INT32)
        else:
            image = encoded.model_input.add().image
            (image.data, image.format), image.expected_tokens = chunk.file(), len(chunk)
    for name, array in datum.loss_inputs.items():
        tensor = encoded.loss_fn_inputs[name]
        tensor.dtype = dtype = _wire_type(array)
        tensor.dense = _to_bytes(array, dtype)
        tensor.shape.extend(array.shape)
    return bytes(message.SerializeToString(deterministic=True))


def _decode_chunk(chunk: Any) -> TextChunk | ImageChunk:
    if chunk.HasField("encoded_text"):
        return TextChunk(_to_array(chunk.encoded_text.tokens, _INT32))
    if not chunk.HasField("image"):
        raise CodecError("only text and images are supported as input, not audio or pointers to assets")
    if not 0 < chunk.image.expected_tokens <= MOST_IMAGE_TOKENS:
        raise CodecError(f"an image needs its expected_tokens, from 1 to {MOST_IMAGE_TOKENS}")
    return ImageChunk.of(chunk.image.data, chunk.image.expected_tokens)


def _decode_datum(datum: Any) -> Datum:
    chunks = [_decode_chunk(chunk) for chunk in datum.model_input]
    inputs = {}
    for name, tensor in datum.loss_fn_inputs.items():
        if tensor.HasField("sparse_csr"):
            inputs[name] = _from_sparse(tensor)
        elif tensor.HasField("dense"):
            array = _to_array(tensor.dense, tensor.dtype)
            inputs[name] = _reshape(array, tuple(tensor.shape)) if tensor.shape else array
        else:
            raise CodecError(f"the loss input {name!r} is neither a dense nor a sparse tensor")
    return Datum(ModelInput(chunks), inputs)


def _from_sparse(tensor: Any) -> NDArray[Any]:
    """The SDK sends a matrix as compressed sparse rows where that is smaller."""
    values = _to_array(tensor.sparse_csr.values, tensor.dtype)
    starts, columns = (
        _to_array(part, _INT64) for part in (tensor.sparse_csr.crow_indices, tensor.sparse_csr.col_indices)
    )
    rows, width = tensor.shape if len(tensor.shape) == 2 else (-1, -1)
    if not (rows == len(starts) - 1 >= 0 and 0 <= width <= MOST_SPARSE_COLUMNS):
        raise CodecError(f"a sparse tensor must have its stated rows, and up to {MOST_SPARSE_COLUMNS} columns")
    in_order = starts[0] == 0 and (starts[:-1] <= starts[1:]).all() and starts[-1] == len(values) == len(columns)
    if not in_order or ((columns < 0) | (columns >= width)).any():
        raise CodecError("a sparse tensor's indices do not fit its values")
    dense = np.zeros((rows, width), values.dtype)
    dense[np.repeat(np.arange(rows), np.diff(starts)), columns] = values
    return dense


def _split_batch(tensor: Any) -> list[NDArray[Any]]:
    values = _to_array(tensor.data, tensor.dtype)
    offsets, misaligned = np.divmod(_to_array(tensor.offsets, _INT64), _DTYPES[tensor.dtype].itemsize)
    bounds = offsets.tolist()
    if not bounds or misaligned.any() or bounds != sorted(bounds) or bounds[0] != 0 or bounds[-1] != len(values):
        raise CodecError("a tensor's offsets do not fit its data")
    pieces = [values[start:end] for start, end in pairwise(bounds)]
    if not tensor.trailing_shape:
        return pieces
    row_size = max(math.prod(tensor.trailing_shape), 1)
    return [_reshape(piece, (len(piece) // row_size, *tensor.trailing_shape)) for piece in pieces]


def _decode_sequence(sequence: Any) -> SampledSequence:
    if sequence.stop_reason not in _STOP_REASONS:
        raise CodecError(f"unknown stop reason {sequence.stop_reason}")
    logprobs = _to_array(sequence.logprobs, _FLOAT32).tolist() if sequence.HasField("logprobs") else None
    return SampledSequence(_to_array(sequence.tokens, _INT32).tolist(), logprobs, _STOP_REASONS[sequence.stop_reason])
