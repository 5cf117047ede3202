"""The client's CPU time per step of 128 x 2,048 tokens, against the official SDK with tinker-cookbook's loop.

.venv-cookbook/bin/python -m benchmarks.client_cpu

Each side starts from tokenized examples, builds its datums, sends the step, decodes the result and computes the mean
loss. The server is another process that computes nothing. The peer is spared the cookbook's rendering, its
bits-per-byte metric and its logging.
"""

import multiprocessing
import os
import signal
import statistics
import time
from contextlib import contextmanager

import numpy as np

from benchmarks.simulated_service import KEY, MODEL, simulated_service
from crucible_hydra.data.split import Example
from crucible_hydra.methods.datums import to_datum, weighted_losses
from crucible_hydra.tinker.client import open_client
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import AdamParams

ROWS, LENGTH = 128, 2048
ROUNDS, STEPS_PER_ROUND = 5, 10


def serve(addresses):
    with simulated_service() as service:
        addresses.put(service.url)
        signal.pause()


@contextmanager
def service_in_another_process():
    context = multiprocessing.get_context("spawn")
    addresses = context.SimpleQueue()
    process = context.Process(target=serve, args=[addresses], daemon=True)
    process.start()
    try:
        yield addresses.get()
    finally:
        process.kill()


@contextmanager
def our_step(base_url, examples):
    with open_client(base_url, KEY) as client, Session(client, MODEL) as session:

        def step():
            trained_tokens = sum(float(example.weights.sum()) for example in examples)
            data = [to_datum(example, trained_tokens) for example in examples]
            output, optimized = session.forward_backward(data), session.optim_step(AdamParams())
            optimized.result()
            return sum(weighted_losses(data, output.result()))

        yield step


@contextmanager
def peer_step(base_url, examples):
    import tinker
    import torch
    from tinker_cookbook.supervised.common import compute_mean_nll, datum_from_model_input_weights

    torch.set_num_threads(1)  # Idle threads would spin, and count against the peer.
    rendered = [(tinker.ModelInput.from_ints(each.tokens.tolist()), torch.tensor(each.weights)) for each in examples]
    with tinker.ServiceClient(base_url=base_url, api_key=KEY) as service:
        trainer = service.create_lora_training_client(MODEL).result()

        def step():
            data = [datum_from_model_input_weights(tokens, weights, LENGTH) for tokens, weights in rendered]
            output, optimized = trainer.forward_backward(data, "cross_entropy"), trainer.optim_step(tinker.AdamParams())
            optimized.result()
            logprobs = [each["logprobs"] for each in output.result().loss_fn_outputs]
            return compute_mean_nll(logprobs, [datum.loss_fn_inputs["weights"] for datum in data])

        yield step


def cpu_ms_per_step(step):
    began = time.process_time()  # Counts every thread.
    for _ in range(STEPS_PER_ROUND):
        step()
    return 1000 * (time.process_time() - began) / STEPS_PER_ROUND


def main():
    os.environ["TINKER_TELEMETRY"] = "0"
    tokens = np.random.default_rng(0).integers(0, 150_000, (ROWS, LENGTH), dtype=np.int32)
    weights = (np.arange(LENGTH) >= LENGTH // 2).astype(np.float32)
    examples = [Example(row, weights) for row in tokens]
    with (
        service_in_another_process() as peers_url,
        service_in_another_process() as our_url,
        peer_step(peers_url, examples) as peer,
        our_step(our_url, examples) as ours,
    ):
        np.testing.assert_allclose(ours(), peer(), rtol=1e-5)
        rounds = [(cpu_ms_per_step(peer), cpu_ms_per_step(ours)) for _ in range(ROUNDS)]
    peer_ms, our_ms = map(statistics.median, zip(*rounds, strict=True))
    print(f"CPU per step at {ROWS} x {LENGTH:,} tokens, median of {ROUNDS} rounds")
    print(f"{'official SDK + cookbook':<26}{peer_ms:7.1f} ms")
    print(f"{'crucible_hydra':<26}{our_ms:7.1f} ms   {our_ms / peer_ms:.2f} of the peer's")


if __name__ == "__main__":
    main()
