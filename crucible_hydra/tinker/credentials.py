"""Where the service is and which key opens it, found the way the official SDK finds them."""

import json
import os
import re
import subprocess
from pathlib import Path

from crucible_hydra.errors import ConfigError

HOSTED_URL = "https://tinker.thinkingmachines.dev/services/tinker-prod"

FROM_COMMAND = "TINKER_CREDENTIAL_CMD"
"""Stands in for the key when this variable names a command that prints one. Clients run it whenever they need to."""

_FIX = "Set TINKER_API_KEY, or store a key with `tinker auth login`."


def default_base_url() -> str:
    return (os.environ.get("TINKER_BASE_URL", "").strip() or HOSTED_URL).rstrip("/")


def find_api_key() -> str:
    key = os.environ.get("TINKER_API_KEY", "").strip() or (FROM_COMMAND if os.environ.get(FROM_COMMAND) else None)
    key = key or _stored_key(Path.home() / ".tinker" / "credentials.json")
    if not key:
        raise ConfigError(f"No Tinker API key was found. {_FIX} To train on this machine, use service=local.")
    return key


def fits_a_header(credential: str) -> bool:
    """An HTTP library would refuse anything else, with an error that quotes it."""
    return re.fullmatch(r"[!-~]+", credential) is not None


def run_credential_command() -> str:
    """What it writes to stderr reaches the user, since that may ask them to log in."""
    done = subprocess.run(os.environ[FROM_COMMAND], shell=True, stdout=subprocess.PIPE, text=True, errors="replace")
    if not fits_a_header(credential := done.stdout.strip()):
        raise ConfigError(
            f"{FROM_COMMAND} must print one credential and nothing else, but did not (exit status {done.returncode}). "
            "Run that command by hand to see why."
        )
    return credential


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
