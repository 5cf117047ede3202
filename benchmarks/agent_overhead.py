"""What an agent and its gateway add to a step of 256 episodes, against the same task as an environment.

    python -m benchmarks.agent_overhead [--steps N] [--model NAME]

Both sides look up the same orders on the local service, with the same seeds, so they sample and train nearly the same
tokens. The time runs from the first request to the last update.
"""

import argparse
import sys
import tempfile
import time

from benchmarks.local_training import MODEL, in_fresh_process

TARGET = 0.05


def measure(experiment, options):
    from crucible_hydra import load_config, train
    from crucible_hydra.config.compose import PACKAGED_CONF
    from crucible_hydra.methods.rl.episodes import Policy

    real, asked, events = Policy.sample, [], []

    def seeded_by_turn(self, *given, key=None, **settings):
        asked.append(time.time())
        return real(self, *given, **settings)

    Policy.sample = seeded_by_turn
    with tempfile.TemporaryDirectory() as folder:
        config = load_config(
            *(f"+experiment={experiment}", f"output_dir={folder}", f"model.name={options.model}"),
            f"model.chat_template={PACKAGED_CONF / 'data/examples/tools.jinja'}",
            *("trainer.batch_size=32", "method.group_size=8", f"trainer.max_steps={options.steps}"),
            *("data.eval_fraction=0", "eval.every=100", "trainer.lookahead=0", "optimizer.learning_rate=1e-7"),
        )
        train(config, subscribers=[events.append])
    steps = [event for event in events if event.type == "step"]
    tokens = sum(step.metrics["train/answer_tokens"] for step in steps) * 256 / len(steps)
    seconds = steps[-1].timestamp - asked[0]
    return seconds / len(steps), len(asked) / len(steps), tokens, steps[-1].metrics["tokens/train"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--model", default=MODEL)
    options, seconds = parser.parse_args(), {}
    for side, experiment in {"environment": "tools", "agent": "agent"}.items():
        seconds[side], requests, sampled, trained = in_fresh_process(measure, experiment, options)
        work = f"{requests:.0f} requests and {sampled:.0f} sampled tokens a step, {trained:.0f} trained in all"
        print(f"{side:12}{seconds[side]:7.2f} s a step   {work}", flush=True)
    added = seconds["agent"] / seconds["environment"] - 1
    print(f"The agent and its gateway add {added:.1%}; the target is under {TARGET:.0%}.")
    sys.exit(added >= TARGET)


if __name__ == "__main__":
    main()
