"""A row's episodes with their rewards, and what can be learnt from them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from crucible_hydra.methods.rl.batches import shown_row
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.methods.rl.episodes import Episode
from crucible_hydra.methods.rl.rewards import RewardScores
from crucible_hydra.methods.rl.rollouts import Sampled
from crucible_hydra.methods.rl.traces import Trace, advantages_of, traces_of


@dataclass(frozen=True)
class Group:
    episodes: Sequence[Episode]
    figures: Sequence[dict[str, Any]]
    """Each episode's rewards, and the columns that they logged."""
    advantages: Sequence[float | None]
    """None for an episode that is left out."""

    @property
    def is_constant(self) -> bool:
        return not any(self.advantages)

    def traces(self) -> list[Trace]:
        pairs = zip(self.episodes, self.advantages, strict=True)
        return [
            trace for episode, advantage in pairs if advantage is not None for trace in traces_of(episode, advantage)
        ]

    def rows(self, step: int) -> list[dict[str, Any]]:
        parts = zip(self.episodes, self.figures, self.advantages, strict=True)
        return [shown_row(step, episode, {"reward": None, "advantage": x} | figures) for episode, figures, x in parts]


def groups_of(sampled: Sampled, scored: RewardScores, settings: RlConfig) -> list[Group]:
    groups = []
    for episodes, end in zip(sampled.groups, accumulate(map(len, sampled.groups)), strict=True):
        figures = [scored.row(number) for number in range(end - len(episodes), end)]
        skipped = [settings.cut_off == "skip" and episode.cut_off for episode in episodes]
        rewards = [None if skip else row["reward"] for row, skip in zip(figures, skipped, strict=True)]
        groups.append(
            Group(episodes, figures, advantages_of(rewards, standardized=settings.advantage == "standardized"))
        )
    return groups


def idle_cause(groups: Sequence[Group], failures: Sequence[str]) -> str:
    """Why none of these groups has anything to learn from, and what may help."""
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = Counter(row["reward"] for group in groups for row in group.figures)
    if len(failures) >= len(episodes):
        return f"most episodes failed. {failures[0]}"
    if 2 * sum(episode.cut_off for episode in episodes) > len(episodes) and _lost_to_length(groups, rewards):
        return "most answers were cut off. Start a new run with a higher method.max_tokens."
    if 2 * rewards[None] > len(episodes):
        return "the rewards gave None for most answers. Check the columns that they read."
    if all(len({episode.reply.text for episode in group.episodes}) < 2 for group in groups):
        return "the answers to each prompt were all the same. Start a new run with a lower optimizer.learning_rate."
    seen = ", ".join(f"{reward:g}" for reward, _ in rewards.most_common(3) if reward is not None)
    return (
        f"the answers to each prompt all had the same reward ({seen}). If that is low, check the reward, train a "
        "supervised stage first, or start a new run with a higher method.group_size; if it is high, use harder rows."
    )


def _lost_to_length(groups: Sequence[Group], rewards: Counter[float | None]) -> bool:
    """Whether being cut off can be the cause: the answers were skipped for it, or earned nothing."""
    skipped = any(
        x is None and e.cut_off for group in groups for e, x in zip(group.episodes, group.advantages, strict=True)
    )
    return skipped or all(reward is None or reward <= 0 for reward in rewards)
