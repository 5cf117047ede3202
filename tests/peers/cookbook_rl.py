"""A small task for tinker-cookbook's own RL loop. Runs in .venv-cookbook: `cookbook_rl.py MODEL LOG_DIR STEPS`."""

import asyncio
import sys
from functools import partial

import chz
from tinker_cookbook import renderers
from tinker_cookbook.rl import train
from tinker_cookbook.rl.problem_env import ProblemEnv, ProblemGroupBuilder
from tinker_cookbook.rl.types import RLDataset, RLDatasetBuilder
from tinker_cookbook.tokenizer_utils import get_tokenizer

RENDERER = "role_colon"


class NoE(ProblemEnv):
    """A random model gets this right about half of the time, so there is something to learn."""

    def get_question(self):
        return "Say a word without the letter e."

    def check_answer(self, sample_str):
        return "e" not in sample_str

    def check_format(self, sample_str):
        return True

    def get_reference_answer(self):
        return "word"


class Task(RLDataset):
    def __init__(self, model):
        self.environment = partial(NoE, renderers.get_renderer(RENDERER, get_tokenizer(model)))

    def get_batch(self, index):
        return [ProblemGroupBuilder(env_thunk=self.environment, num_envs=16) for _ in range(2)]

    def __len__(self):
        return 100


@chz.chz
class TaskBuilder(RLDatasetBuilder):
    model: str

    async def __call__(self):
        return Task(self.model), None


if __name__ == "__main__":
    model, log_dir, steps = sys.argv[1:]
    config = train.Config(
        model_name=model,
        renderer_name=RENDERER,
        recipe_name="no_e",
        dataset_builder=TaskBuilder(model=model),
        log_path=log_dir,
        max_steps=int(steps),
        max_tokens=1,
        temperature=0.25,  # At 1, a random model never says the same of its 49,152 tokens twice.
        learning_rate=1e-2,
        lora_rank=4,
        save_every=5,
        kl_penalty_coef=0.001,
        kl_reference_config=train.KLReferenceConfig(base_model=model),
    )
    asyncio.run(train.main(config))
