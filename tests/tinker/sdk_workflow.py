"""The parity workflow through the official SDK. Needs only `tinker`, so that any release can run it as a script."""

import sys

import tinker

RUN_ID = "run-1234"
SEQUENCES = [[10 + row, 20, 30 + row, 40] for row in range(5)]
WEIGHTS = [0.0, 0.25, 0.5]
ADAM = {"learning_rate": 0.01, "eps": 1e-8, "weight_decay": 0.1, "grad_clip_norm": 1.0}
SAMPLING = {"max_tokens": 3, "temperature": 0.7, "top_p": 0.95, "seed": 5, "stop": [2]}
METADATA = {"purpose": "parity"}


def run(base_url, api_key, model):
    def connect():
        return tinker.ServiceClient({"mlflow_run_id": RUN_ID}, base_url=base_url, api_key=api_key)

    def sample(sampler):
        sampler.result().sample(tinker.ModelInput.from_ints([1, 2]), 2, tinker.SamplingParams(**SAMPLING)).result()

    data = [
        tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), {"target_tokens": tokens[1:], "weights": WEIGHTS})
        for tokens in SEQUENCES
    ]
    rest = tinker.RestClient(base_url=base_url, api_key=api_key)
    rest.get_server_capabilities().result()
    with connect() as service:
        trainer = service.create_lora_training_client(
            model, rank=4, seed=0, train_unembed=False, user_metadata=METADATA
        ).result()
        trainer.forward_backward(data, "cross_entropy").result()
        trainer.forward(data[:1], "cross_entropy", {"number": 0.5, "text": "a"}).result()
        trainer.optim_step(tinker.AdamParams(**ADAM)).result()
        state_path = trainer.save_state("saved", ttl_seconds=3600).result().path
        sampler_path = trainer.save_weights_for_sampler("saved", ttl_seconds=3600).result().path
        sample(trainer.save_weights_and_get_sampling_client())
        sample(service.create_sampling_client(model_path=sampler_path))
    with connect() as service:
        loaded = service.create_training_client_from_state_with_optimizer(state_path, base_model=model).result()
        loaded.forward(data[:1], "cross_entropy").result()
        export = loaded.save_weights_external("files", ttl_seconds=3600).result().path
    with connect() as service:
        sample(service.create_sampling_client(base_model=model))

    rest.get_external_weights_urls(export).result()
    rest.list_checkpoints(trainer.model_id).result()
    rest.get_weights_info_by_tinker_path(state_path).result()
    rest.set_checkpoint_ttl_from_tinker_path(state_path, 7200).result()
    rest.set_checkpoint_ttl_from_tinker_path(state_path, None).result()
    for path in (state_path, sampler_path, export):
        rest.delete_checkpoint_from_tinker_path(path).result()


if __name__ == "__main__":
    run(*sys.argv[1:])
