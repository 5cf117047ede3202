"""Finds a model's tokenizer and chat template without importing transformers, which takes seconds."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from crucible_hydra.errors import ConfigError

# tokenizer.json comes last, so that its presence in the cache means that the others were fetched too.
_FILES = (
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer_config.json",
    "tokenizer.json",
)
_SLOW_TOKENIZER_FILES = ("vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_NAMED_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


@dataclass(frozen=True)
class ModelFiles:
    tokenizer: Tokenizer
    fingerprint: str
    template: str | None
    special_tokens: dict[str, str]
    """`bos_token` and the like, which templates use as variables."""
    end_tokens: list[int]


def load_model_files(name: str) -> ModelFiles:
    folder = Path(name) if os.path.isdir(name) else _cached_snapshot(name) or _download(name)  # noqa: PTH112
    stamps = [(file.name, file.stat().st_mtime_ns) for file in map(folder.joinpath, _FILES) if file.exists()]
    return _load(name, folder, (folder.absolute(), *stamps))


@lru_cache(maxsize=4)
def _load(name: str, folder: Path, version: object) -> ModelFiles:
    """Kept until a file changes, because a sweep asks again for each trial."""
    settings = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    model_settings = _read_json(folder / "config.json") | _read_json(folder / "generation_config.json")
    tokenizer, definition = _load_tokenizer(name, folder)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    added = _add_configured_tokens(tokenizer, settings)
    special_tokens = _special_tokens(tokenizer, settings, model_settings)
    ends = [*_ids(model_settings.get("eos_token_id")), tokenizer.token_to_id(special_tokens.get("eos_token", ""))]
    return ModelFiles(
        tokenizer,
        hashlib.sha256(definition + json.dumps([added, special_tokens]).encode()).hexdigest(),
        _template(folder, settings),
        special_tokens,
        [token for token in dict.fromkeys(ends) if token is not None and tokenizer.id_to_token(token)],
    )


def _cached_snapshot(name: str) -> Path | None:
    """Follows the hub cache's documented layout, which spares a slow import and a request."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    repository = cache / f"models--{name.replace('/', '--')}"
    with suppress(OSError, ValueError):
        snapshot = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        vocabularies = ("tokenizer.json", *_SLOW_TOKENIZER_FILES)
        if (snapshot / "tokenizer_config.json").is_file() and any((snapshot / f).is_file() for f in vocabularies):
            return snapshot
    return None


def _download(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    folder = None
    unknown = f"model.name: {name!r} is neither a folder nor a model on the Hugging Face hub. Check the spelling"
    try:
        for file in _FILES:
            try:
                folder = Path(hf_hub_download(name, file)).parent
            except errors.LocalEntryNotFoundError:
                raise
            except errors.EntryNotFoundError:
                continue
    except errors.GatedRepoError:
        raise ConfigError(
            f"model.name: {name} is gated. Accept its licence on its Hugging Face page, then set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ConfigError(f"{unknown}; a private model needs HF_TOKEN.") from None
    except Exception as error:  # Network failures come from whichever HTTP library the hub client uses.
        raise ConfigError(
            f"model.name: the tokenizer of {name} is not cached and could not be downloaded. Check the name, the "
            f"connection, HF_TOKEN and HF_HUB_OFFLINE. ({str(error).strip().splitlines()[0]})"
        ) from None
    if folder is None:
        raise ConfigError(f"{unknown}.")
    return folder


def _load_tokenizer(name: str, folder: Path) -> tuple[Tokenizer, bytes]:
    try:
        if (folder / "tokenizer.json").is_file():
            definition = (folder / "tokenizer.json").read_bytes()
        else:
            definition = _convert_with_transformers(name, folder)
        return Tokenizer.from_buffer(definition), definition
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ConfigError(
            f"model.name: cannot load a tokenizer from {name}: {str(error).strip()[:300]}\n"
            "It needs a tokenizer.json, or files that transformers can convert without running the model's own code."
        ) from None


def _convert_with_transformers(name: str, folder: Path) -> bytes:
    downloaded = any((folder / file).is_file() for file in _SLOW_TOKENIZER_FILES)
    if not downloaded and folder == Path(name):
        raise FileNotFoundError("the folder has no tokenizer files")
    from transformers import AutoTokenizer

    converted: Any = AutoTokenizer.from_pretrained(folder if downloaded else name, trust_remote_code=False)
    return str(converted.backend_tokenizer.to_str()).encode()


def _add_configured_tokens(tokenizer: Tokenizer, settings: dict[str, Any]) -> list[str]:
    """Some models list tokens in tokenizer_config.json that tokenizer.json lacks."""
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    listed = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    missing = [token for _, token in listed if token["content"] not in known]
    options = ("single_word", "lstrip", "rstrip", "normalized", "special")
    tokenizer.add_tokens([AddedToken(t["content"], **{key: t[key] for key in options if key in t}) for t in missing])
    return [token["content"] for token in missing]


def _special_tokens(tokenizer: Tokenizer, settings: dict[str, Any], model_settings: dict[str, Any]) -> dict[str, str]:
    tokens = {}
    for kind in _NAMED_TOKENS:
        # GPT-2's files name its tokens by id only.
        ids = _ids(model_settings.get(f"{kind}_token_id"))
        token = settings.get(f"{kind}_token", tokenizer.id_to_token(ids[0]) if ids else None)
        if token:
            tokens[f"{kind}_token"] = token["content"] if isinstance(token, dict) else token
    return tokens


def _template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    template = settings.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def _ids(value: int | list[int] | None) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if token is not None and token >= 0]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"model.name: cannot read {path}: {error}. Download or save the model again.") from None
