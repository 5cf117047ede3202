"""Images among token ids, and on the wire as the official SDK writes them."""

import pickle
import threading
import time

import numpy as np
import pytest
from tinker.proto import tinker_public_pb2 as official

from crucible_hydra import DataError, Datum, ServiceError
from crucible_hydra.data.batches import Batches
from crucible_hydra.data.split import Example
from crucible_hydra.methods.datums import Pairs, shifted
from crucible_hydra.methods.kto import Mismatched
from crucible_hydra.tinker import codec
from crucible_hydra.tinker.http.chunks import split_batch
from crucible_hydra.tinker.images import ImageChunk, images_in, with_images
from crucible_hydra.tinker.values import ModelInput, TextChunk
from tests.tinker.fault_proxy import answer, with_flags
from tests.tinker.helpers import GREEDY

PNG, JPEG = ImageChunk.of(b"\x89PNG one", 6), ImageChunk.of(b"\xff\xd8\xff two", 4)
TOKENS = [5, 6, *PNG.ids(), 7, *JPEG.ids(), *PNG.ids(), 8, 9]


def datum(tokens=TOKENS):
    model_input, targets = shifted(tokens)
    return Datum(model_input, {"target_tokens": targets, "weights": (targets > 0).astype(np.float32)})


def test_ids_carry_their_images_through_lists_and_get_them_back_from_arrays():
    assert images_in(pickle.loads(pickle.dumps([1, *TOKENS][1:]))) == [PNG, JPEG, PNG]
    plain = np.array(TOKENS, np.int32).tolist()
    assert plain == TOKENS and images_in(plain) == [] and images_in(with_images(plain, [JPEG, PNG])) == [PNG, JPEG, PNG]
    assert PNG.ids()[:4] != JPEG.ids() and max(PNG.ids() + JPEG.ids()) < 0
    with pytest.raises(DataError, match="unknown"):
        with_images(plain, [PNG])
    with pytest.raises(DataError, match="part of an image"):
        ModelInput.of(TOKENS[:5])


def test_an_image_is_a_chunk_of_the_input_and_zeros_in_the_targets():
    found = datum()
    chunks = [one.tokens.tolist() if isinstance(one, TextChunk) else one for one in found.model_input.chunks]
    assert chunks == [[5, 6], PNG, [7], JPEG, PNG, [8]] and found.tokens.tolist() == TOKENS[:-1]
    assert found.loss_inputs["target_tokens"].tolist() == [6, *[0] * 6, 7, *[0] * 10, 8, 9]
    request = codec.LossRequest("model", 1, [found], "cross_entropy", {}, False)
    [decoded] = codec.decode_loss_request(codec.encode_loss_request(request)).data
    assert decoded.tokens.tolist() == TOKENS[:-1] and decoded.model_input.chunks[3].read() == JPEG.read()


def test_both_clients_send_the_same_images(connect, start, proxy):
    for route in ("forward_backward", "asample"):
        proxy.on(route, answer({"detail": "seen"}, 400))
    for kind in ("http", "sdk"):
        with start(connect(client=kind)) as session:
            session.create_sampler().result()
            for sent in (session.sample(TOKENS, GREEDY), session.forward_backward([datum()])):
                with pytest.raises(ServiceError, match="seen"):
                    sent.result()
    ours, theirs = (call.json["prompt"] for call in proxy.seen("asample"))
    assert ours == theirs and [chunk.get("format") for chunk in ours["chunks"][:4]] == [None, "png", None, "jpeg"]
    ours, theirs = (official.ForwardBackwardRequest.FromString(call.body) for call in proxy.seen("forward_backward"))
    assert ours.data == theirs.data and ours.data[0].model_input[1].image.expected_tokens == 6


def test_an_images_bytes_count_towards_a_requests_size():
    large = datum([5, *ImageChunk.of(b"\x89PNG" + bytes(3000), 4).ids(), 6, 7])
    assert [len(part) for part in split_batch([datum(), large, large, datum()], 100, 5000)] == [2, 2]
    assert [len(part) for part in split_batch([datum(), large, datum()], 100, 2000)] == [1, 1, 1]


def test_few_large_samples_are_uploaded_at_once_and_an_unreadable_image_fails_only_its_own(client, start, proxy):
    uploading, overlapped = threading.Lock(), []

    def slow_refusal(call):
        overlapped.append(uploading.locked())
        with uploading:
            time.sleep(0.02)
        return answer({"detail": "seen"}, 400)

    proxy.on("client/config", with_flags(sample_dispatch_bytes_semaphore_size=5000))
    proxy.on("asample", slow_refusal)
    images = [ImageChunk.of(b"GIF89a", 4), *[ImageChunk.of(b"\x89PNG" + bytes(3000), 4)] * 4]
    with start(client, None) as session:
        session.create_sampler()
        errors = [sent.exception() for sent in [session.sample([5, *image.ids(), 6], GREEDY) for image in images]]
    assert "PNG or JPEG" in str(errors[0]) and overlapped == [False] * 4


def test_kto_keeps_each_prompts_own_image_in_both_passes():
    def example(image, answer):
        tokens = np.array([5, *image.ids(), 6, *answer], np.int32)
        return Example(tokens, np.array([0] * (len(image) + 2) + [1] * len(answer), np.float32), [image])

    class Rows(list):
        def examples(self, row):
            return [self[row]]

    rows = Mismatched(Rows([example(PNG, [7, 8]), example(JPEG, [9])]), Batches(2, 2, 0, False), max_length=99)
    pairs = Pairs.of(rows, [0, 1])
    assert [found.model_input.chunks[1] for found in pairs.data] == [PNG, PNG, JPEG, JPEG]
    assert [found.loss_inputs["target_tokens"][-1] for found in pairs.data] == [8, 9, 9, 8]
    assert [found.model_input.chunks[1] for found in pairs.with_gradients(np.ones((2, 1)))] == [PNG, JPEG]
    assert rows.sent_tokens.tolist() == [9 + 8, 6 + 7]
