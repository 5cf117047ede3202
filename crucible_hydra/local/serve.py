"""Runs the local service in the foreground."""

import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from crucible_hydra.errors import ConfigError
from crucible_hydra.local.launcher import require_local_extra
from crucible_hydra.local.server.openai.formats import LoadFormat
from crucible_hydra.local.weights import WeightStore


def serve(
    models: Sequence[str],
    weights_dir: Path,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str = "auto",
    chat_format: LoadFormat | None = None,
) -> None:
    """Serves until interrupted. Port 0 picks a free one. With `chat_format`, OpenAI clients are served too."""
    require_local_extra()
    from crucible_hydra.local.server.app import run_server
    from crucible_hydra.local.server.openai.routes import OPENAI_PREFIX
    from crucible_hydra.local.server.worker import Worker

    api_key = os.environ.get("TINKER_API_KEY", "").strip() or None
    with _listen(host, port, loopback_only=api_key is None) as listener, closing(WeightStore(weights_dir)) as store:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        access = "the key in TINKER_API_KEY" if api_key else "any key, such as tml-local"
        print(f"Serving {', '.join(models)} at {url} (accepts {access})", flush=True)
        if chat_format is not None:
            print(f"OpenAI clients take {url}{OPENAI_PREFIX} as their base URL", flush=True)
        run_server(listener, Worker(models, device=device), store, api_key, chat_format)


def _listen(host: str, port: int, *, loopback_only: bool) -> socket.socket:
    if not 0 <= port <= 65535:
        raise ConfigError(f"{port} is not a port. Choose one from 0 to 65535.")
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first.
        if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"Other machines can reach {host}, so serving there needs a key. "
                "Set TINKER_API_KEY to a secret that starts with 'tml-'."
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port} ({error}). Choose another host or port.") from error
