"""Where the service is and which key opens it, found the way the official SDK finds them."""

import json
import os
from pathlib import Path

from crucible_hydra.errors import ConfigError

HOSTED_URL = "https://tinker.thinkingmachines.dev/services/tinker-prod"

_FIX = "Set TINKER_API_KEY, or store a key with `tinker auth login`."


def default_base_url() -> str:
    return (os.environ.get("TINKER_BASE_URL", "").strip() or HOSTED_URL).rstrip("/")


def find_api_key() -> str:
    key = os.environ.get("TINKER_API_KEY", "").strip() or _stored_key(Path.home() / ".tinker" / "credentials.json")
    if not key:
        raise ConfigError(f"No Tinker API key was found. {_FIX} To train on this machine, use service=local.")
    return key


def _stored_key(file: Path) -> str | None:
    try:
        stored = json.loads(file.read_bytes())
        if stored.get("version", 1) != 1:
            raise ConfigError(f"{file} has a newer format than this release reads. Set TINKER_API_KEY instead.")
        record = stored.get("keys", {}).get(stored.get("default"))
        return None if record is None else str(record["key"].strip())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        # The cause stays out, since it may quote the file.
        raise ConfigError(f"{file} is not a readable credentials file ({type(error).__name__}). {_FIX}") from None
