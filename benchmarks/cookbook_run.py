"""The peer of `benchmarks.pipeline`: tinker-cookbook's supervised loop on a file of chats."""

import argparse
import asyncio
import warnings

from tinker_cookbook.supervised import train
from tinker_cookbook.supervised.data import FromConversationFileBuilder
from tinker_cookbook.supervised.nll_evaluator import NLLEvaluator
from tinker_cookbook.supervised.types import ChatDatasetBuilderCommonConfig


def sampling_evaluator(data):
    import tinker
    from tinker_cookbook.eval.evaluators import SamplingClientEvaluator

    class Generating(SamplingClientEvaluator):
        async def __call__(self, client):
            params = tinker.SamplingParams(max_tokens=8, temperature=0)
            await asyncio.gather(*(client.sample(datum.model_input, 1, params) for datum in data))
            return {}

    return Generating()


def main():
    parser = argparse.ArgumentParser()
    for name in ("model", "train", "eval", "logs"):
        parser.add_argument(name)
    parser.add_argument("--background-saves", action="store_true")
    parser.add_argument("--scorer", action="store_true")
    given = parser.parse_args()
    train.fetch_model_pricing = lambda name: None  # It would ask a web site.
    warnings.simplefilter("ignore")
    common = ChatDatasetBuilderCommonConfig(
        model_name_for_tokenizer=given.model, renderer_name="role_colon", max_length=2048, batch_size=8
    )
    held_out = FromConversationFileBuilder(common_config=common, file_path=given.eval)()[0].get_batch(0)
    # A forward pass, as ours is. The cookbook's default evaluator goes through a sampler, and waits longer.
    evaluators = [lambda: NLLEvaluator(held_out)] + [lambda: sampling_evaluator(held_out)] * given.scorer
    config = train.Config(
        log_path=given.logs,
        model_name=given.model,
        recipe_name="benchmark",
        dataset_builder=FromConversationFileBuilder(common_config=common, file_path=given.train),
        evaluator_builders=evaluators,
        save_every=10,
        eval_every=10,
        async_periodic_saves=given.background_saves,
    )
    asyncio.run(train.main(config))


if __name__ == "__main__":
    main()
