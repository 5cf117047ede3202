"""Runs the local service in the foreground."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from crucible_hydra.gateway.server import describe_access, listen, required_key, url_of
from crucible_hydra.local.launcher import require_local_extra
from crucible_hydra.local.weights import WeightStore


def serve(
    models: Sequence[str],
    weights_dir: Path,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str = "auto",
    dtype: str = "auto",
) -> None:
    """Serves until interrupted. Port 0 picks a free one."""
    require_local_extra()
    from crucible_hydra.local.server.app import OPENAI_PREFIX, run_server
    from crucible_hydra.local.server.worker import Worker

    api_key = required_key()
    with listen(host, port, api_key) as listener, closing(WeightStore(weights_dir)) as store:
        url = url_of(host, listener)
        print(f"Serving {', '.join(models)} at {url} ({describe_access(api_key)})", flush=True)
        print(f"OpenAI clients take {url}{OPENAI_PREFIX} as their base URL", flush=True)
        run_server(listener, Worker(models, device=device, dtype=dtype), store, api_key, for_openai=True)
