from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tinker.lib.chunked_fwdbwd_helpers import combine_fwd_bwd_output_results
from tinker.proto import tinker_public_pb2 as official
from tinker.proto.response_conv import deserialize_proto_response
from tinker.types import ForwardBackwardOutput, SampleResponse

from crucible_hydra.tinker import codec, messages
from crucible_hydra.tinker.codec import CodecError, LossRequest, SampleOutput
from crucible_hydra.tinker.http.chunks import join_outputs, split_batch
from crucible_hydra.tinker.values import Datum, LossOutput, SampledSequence

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
names = st.text(max_size=4)
numbers = st.floats(allow_nan=False)
int32s = st.integers(-(2**31), 2**31 - 1)
shapes = st.tuples(st.integers(0, 4)) | st.tuples(st.integers(0, 3), st.integers(1, 3))
tensors = st.dictionaries(names, arrays.arrays(st.sampled_from([np.float32, np.int64]), shapes), max_size=2)
datums = st.builds(Datum, arrays.arrays(np.int32, st.integers(0, 5)), tensors)
configs = st.dictionaries(names, numbers | names, max_size=2)
requests = st.builds(LossRequest, names, int32s, st.lists(datums, max_size=3), names, configs, st.booleans())
outputs = st.builds(LossOutput, st.lists(tensors, max_size=3), st.dictionaries(names, numbers, max_size=2))
logprobs = st.none() | st.lists(st.floats(width=32, allow_nan=False), max_size=3)
sequences = st.builds(SampledSequence, st.lists(int32s, max_size=3), logprobs, st.sampled_from(["stop", "length"]))
samples = st.builds(SampleOutput, st.lists(sequences, max_size=3), st.none() | arrays.arrays(np.float32, 3))
MESSAGES = [
    (requests, codec.encode_loss_request, codec.decode_loss_request),
    (outputs, codec.encode_loss_output, codec.decode_loss_output),
    (samples, codec.encode_sample_output, codec.decode_sample_output),
]
each_message = pytest.mark.parametrize(("values", "encode", "decode"), MESSAGES, ids=["request", "loss", "sample"])


def bits(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, list):
        return [bits(item) for item in value]
    if isinstance(value, dict):
        return {name: bits(item) for name, item in value.items()}
    return bits(vars(value)) if hasattr(value, "__dict__") else value


@each_message
@seeded
@given(data=st.data())
def test_a_value_survives_the_wire_bit_for_bit(values, encode, decode, data):
    value = data.draw(values)
    assert bits(decode(encode(value))) == bits(value)


@each_message
@seeded
@given(data=st.data())
def test_damaged_bytes_decode_or_raise_a_codec_error(values, encode, decode, data):
    content = encode(data.draw(values))
    noise = data.draw(st.binary(min_size=1, max_size=2))
    for at in range(len(content)):
        for damaged in (content[:at], content[:at] + noise + content[at + len(noise) :]):
            with suppress(CodecError):
                decode(damaged)
    with pytest.raises(CodecError):
        decode(content + b"\x0a\x05")


def test_every_field_has_the_official_number_and_type():
    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            wire_type = other.TYPE_INT32 if other.enum_type else other.type
            assert (field.number, field.type, field.has_presence) == (other.number, wire_type, other.has_presence)
            if field.message_type:
                compare(field.message_type, other.message_type)

    for name in ("ForwardBackwardRequest", "ForwardBackwardOutput", "SampleResponse"):
        compare(getattr(messages, name).DESCRIPTOR, getattr(official, name).DESCRIPTOR)


def test_the_official_sdk_reads_our_results():
    rows = [np.array([-1.5, -2], np.float32), np.array([-3], np.float32)]
    content = codec.encode_loss_output(LossOutput([{"logprobs": row} for row in rows], {"loss:sum": 6.5}))
    loss = deserialize_proto_response(content, ForwardBackwardOutput)
    assert [output["logprobs"].tolist() for output in loss.loss_fn_outputs] == [[-1.5, -2], [-3]]
    content = codec.encode_sample_output(SampleOutput([SampledSequence([7, 8], [-1.0, -2.0], "length")]))
    [sequence] = deserialize_proto_response(content, SampleResponse).sequences
    assert (sequence.tokens, sequence.logprobs, sequence.stop_reason) == ([7, 8], [-1, -2], "length")


def loss_output(data, offsets, dtype=1, **tensor):
    field = {"data": data, "offsets": np.array(offsets, "<i8").tobytes(), "dtype": dtype, **tensor}
    return official.ForwardBackwardOutput(loss_fn_outputs=[{"fields": {"x": field}}]).SerializeToString()


def test_bfloat16_results_become_float32():
    [output] = codec.decode_loss_output(loss_output(b"\xc0\x3f\x00\xc0", [0, 4], dtype=4)).outputs
    assert bits(output["x"]) == bits(np.array([1.5, -2], np.float32))


@pytest.mark.parametrize(
    "content",
    [
        loss_output(bytes(8), [0, 12]),
        loss_output(bytes(8), [0, 3, 8]),
        loss_output(bytes(8), [0, 8, 4, 8]),
        loss_output(bytes(8), []),
        loss_output(bytes(7), [0, 7]),
        loss_output(bytes(8), [0, 8], dtype=0),
        loss_output(bytes(8), [0, 8], trailing_shape=[3]),
        official.ForwardBackwardOutput(loss_fn_outputs=[{"num_datums": 2**40}]).SerializeToString(),
    ],
)
def test_a_result_that_contradicts_itself_is_refused(content):
    with pytest.raises(CodecError):
        codec.decode_loss_output(content)


@pytest.mark.parametrize(
    ("datum", "cause"),
    [
        ({"model_input": [{"dmel": {"dmel": b"x"}}]}, "only text and images"),
        ({"model_input": [{"image": {"data": b"x"}}]}, "expected_tokens"),
        ({"loss_fn_inputs": {"weights": {"sparse_csr": {}, "dtype": 1}}}, "sparse tensor"),
        ({"loss_fn_inputs": {"weights": {"dense": bytes(8), "dtype": 1, "shape": [-1]}}}, "shape"),
        ({"loss_fn_inputs": {"weights": {"dense": bytes(8), "dtype": 1, "shape": [2**40, 2**40]}}}, "shape"),
    ],
)
def test_a_request_that_we_cannot_read_says_why(datum, cause):
    with pytest.raises(CodecError, match=cause):
        codec.decode_loss_request(official.ForwardBackwardRequest(data=[datum]).SerializeToString())


@seeded
@given(st.lists(st.integers(1, 30), min_size=1), st.integers(1, 5), st.integers(1, 200))
def test_chunks_keep_every_datum_in_order_and_are_as_full_as_the_limits_allow(lengths, max_datums, max_bytes):
    def fits(chunk):
        return len(chunk) <= max_datums and sum(12 * len(datum.tokens) for datum in chunk) <= max_bytes

    data = [Datum(np.zeros(length, np.int32), {"target_tokens": np.zeros(length, np.int32)}) for length in lengths]
    chunks = split_batch(data, max_datums, max_bytes)
    assert [id(datum) for chunk in chunks for datum in chunk] == list(map(id, data))
    assert all(fits(chunk) or len(chunk) == 1 for chunk in chunks)
    assert not any(fits([*chunk, following[0]]) for chunk, following in pairwise(chunks))


@seeded
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(-1000, 1000)), min_size=1, max_size=4))
def test_metrics_merge_as_in_the_official_sdk(pieces):
    suffixes = ("sum", "mean", "min", "max", "slack", "unique", "hash2", "unknown")
    chunks = [
        LossOutput([{}] * rows, {f"m:{suffix}": float(value) for suffix in suffixes} | {f"only_in_{index}:sum": 1.0})
        for index, (rows, value) in enumerate(pieces)
    ]
    theirs = [
        ForwardBackwardOutput(loss_fn_output_type="", loss_fn_outputs=c.outputs, metrics=c.metrics) for c in chunks
    ]
    assert join_outputs(chunks).metrics == pytest.approx(combine_fwd_bwd_output_results(theirs).metrics)
