"""tinker-cookbook's supervised, DPO and RL loops on a file of chats, as peers. Runs in .venv-cookbook.

Each loop imports only what it needs, because the launch is timed.
"""

import argparse
import asyncio
import itertools
import json
import warnings
from functools import partial
from pathlib import Path

RENDERER, BATCH = "role_colon", 8


def sampling_evaluator(data):
    import tinker
    from tinker_cookbook.eval.evaluators import SamplingClientEvaluator

    class Generating(SamplingClientEvaluator):
        async def __call__(self, client):
            params = tinker.SamplingParams(max_tokens=8, temperature=0)
            await asyncio.gather(*(client.sample(datum.model_input, 1, params) for datum in data))
            return {}

    return Generating()


def data_settings(given):
    from tinker_cookbook.supervised.types import ChatDatasetBuilderCommonConfig

    return ChatDatasetBuilderCommonConfig(
        model_name_for_tokenizer=given.model, renderer_name=RENDERER, max_length=2048, batch_size=BATCH
    )


def supervised(given, common):
    from tinker_cookbook.supervised import train
    from tinker_cookbook.supervised.data import FromConversationFileBuilder
    from tinker_cookbook.supervised.nll_evaluator import NLLEvaluator

    train.fetch_model_pricing = lambda name: None  # It would ask a web site.
    chats = partial(FromConversationFileBuilder, common_config=data_settings(given))
    held_out = chats(file_path=given.eval)()[0].get_batch(0)
    # A forward pass, as ours is. The cookbook's default evaluator goes through a sampler, and waits longer.
    evaluators = [lambda: NLLEvaluator(held_out)] + [lambda: sampling_evaluator(held_out)] * given.scorer
    config = train.Config(
        dataset_builder=chats(file_path=given.train),
        evaluator_builders=evaluators,
        save_every=10,
        eval_every=10,
        async_periodic_saves=True,
        **common,
    )
    asyncio.run(train.main(config))


def preferences(given, common):
    from tinker_cookbook.preference import train_dpo
    from tinker_cookbook.preference.dpo_datasets import DPODatasetBuilderFromComparisons
    from tinker_cookbook.preference.preference_datasets import ComparisonBuilderFromJsonl

    pairs = ComparisonBuilderFromJsonl(train_path=given.train)
    builder = DPODatasetBuilderFromComparisons(common_config=data_settings(given), comparison_builder=pairs)
    train_dpo.main(train_dpo.Config(dataset_builder=builder, save_every=0, eval_every=0, **common))


def questions_builder(given):
    import chz
    from tinker_cookbook import renderers
    from tinker_cookbook.rl.problem_env import ProblemEnv, ProblemGroupBuilder
    from tinker_cookbook.rl.types import RLDataset, RLDatasetBuilder
    from tinker_cookbook.tokenizer_utils import get_tokenizer

    renderer = renderers.get_renderer(RENDERER, get_tokenizer(given.model))
    texts = [json.loads(line)["messages"][0]["content"] for line in Path(given.train).read_text().splitlines()]

    class Question(ProblemEnv):
        def __init__(self, text, verdicts):
            super().__init__(renderer)
            self.text, self.is_right = text, next(verdicts)

        def get_question(self):
            return self.text

        def check_answer(self, sample_str):
            return self.is_right

        def check_format(self, sample_str):
            return True

        def get_reference_answer(self):
            return ""

    class Questions(RLDataset):
        def get_batch(self, index):
            makers = [
                partial(Question, text, itertools.cycle([False, True])) for text in texts[index * BATCH :][:BATCH]
            ]
            return [ProblemGroupBuilder(env_thunk=maker, num_envs=given.group_size) for maker in makers]

        def __len__(self):
            return len(texts) // BATCH

    @chz.chz
    class Builder(RLDatasetBuilder):
        async def __call__(self):
            return Questions(), None

    return Builder()


def rewards(given, common):
    from tinker_cookbook.rl import train

    train.fetch_model_pricing = lambda name: None
    ahead = train.AsyncConfig(groups_per_batch=BATCH, sampling_steps_ahead=1, loss_fn="importance_sampling")
    streaming = train.StreamMinibatchConfig(groups_per_batch=BATCH, num_minibatches=2)
    config = train.Config(
        dataset_builder=questions_builder(given),
        renderer_name=RENDERER,
        learning_rate=1e-4,
        max_tokens=8,
        save_every=0,
        eval_every=0,
        num_groups_to_log=0,
        rollout_json_export=False,
        async_config=ahead if given.ahead else None,
        stream_minibatch_config=streaming if given.stream else None,
        **common,
    )
    asyncio.run(train.main(config))


def main():
    loops = {"sft": supervised, "dpo": preferences, "rl": rewards}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loop", choices=loops)
    for name in ("--model", "--train", "--eval", "--logs"):
        parser.add_argument(name)
    for name in ("--steps", "--group-size"):
        parser.add_argument(name, type=int)
    for name in ("--scorer", "--ahead", "--stream"):
        parser.add_argument(name, action="store_true")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    common = {"log_path": given.logs, "model_name": given.model, "recipe_name": "benchmark", "max_steps": given.steps}
    loops[given.loop](given, common)


if __name__ == "__main__":
    main()
