"""Which player a run's config asks for."""

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.config.schema import Config
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.methods.rl.environment import Environment
from crucible_hydra.methods.rl.episodes import Player


def player_of(config: Config, chat: ChatFormat, *, in_use: bool = False) -> Player | None:
    """None where an episode is one answer. `in_use` is for answering people: nothing is rewarded or plays the user."""
    if not (isinstance(config.method, RlConfig) and config.method.has_player):
        return None
    if config.method.agent:
        from crucible_hydra.methods.agent.player import AgentPlayer  # Only an agent needs an HTTP server.

        return AgentPlayer(config, chat, in_use=in_use)
    return Environment(config, chat, in_use=in_use)
