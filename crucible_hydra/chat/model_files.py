"""Finds a model's tokenizer and chat template without importing transformers, which takes seconds."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from crucible_hydra.chat import kimi
from crucible_hydra.errors import ConfigError
from crucible_hydra.tinker.adapter_files import published_name

_USUAL_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json")
_OPTIONAL_FILES = ("special_tokens_map.json", "chat_template.jinja")
_IMAGE_FILES = ("preprocessor_config.json", "processor_config.json")
_FILES = (*_USUAL_FILES, *_OPTIONAL_FILES, "chat_template.json", kimi.RANKS_FILE)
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
    name: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those of config.json and generation_config.json."""


def load_model_files(name: str, key: str = "model.name") -> ModelFiles:
    """`name` is a folder or a model on the hub, and `key` the setting that gave it."""
    try:
        name = published_name(name)
        folder = _folder_of(name, _FILES, _USUAL_FILES, _OPTIONAL_FILES)
        stamps = [(file.name, file.stat().st_mtime_ns) for file in map(folder.joinpath, _FILES) if file.exists()]
        return _load(name, folder, (folder.absolute(), *stamps))
    except ConfigError as error:
        raise ConfigError(f"{key}: {error} model.tokenizer can name another folder or model to take it from.") from None


def load_image_settings(name: str) -> dict[str, Any]:
    """Those of the model's processor and image processor. Only rows with pictures need these files."""
    folder = _folder_of(name, _IMAGE_FILES, (), _IMAGE_FILES)
    older, processor = (_read_json(folder / file) for file in _IMAGE_FILES)
    if not (settings := processor.get("image_processor") or older):
        raise ConfigError(f"{folder} has no {_IMAGE_FILES[0]}, so pictures cannot be sized. Save its processor there.")
    return processor | settings


@lru_cache(maxsize=4)
def _load(name: str, folder: Path, version: object) -> ModelFiles:
    """Reads a model's files. The result is kept until `version` changes, since a sweep asks for each trial."""
    settings = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    model_settings = _read_json(folder / "config.json") | _read_json(folder / "generation_config.json")
    tokenizer, definition = _load_tokenizer(name, folder, settings)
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
        name,
        model_settings,
    )


def _folder_of(name: str, files: tuple[str, ...], usual: tuple[str, ...], optional: tuple[str, ...]) -> Path:
    """A local folder, or the model's in the hub's cache. The hub is asked only if that is not known to be complete."""
    if os.path.isdir(name):  # noqa: PTH112  Unlike Path.is_dir, it never raises.
        return Path(name)
    from huggingface_hub import errors, snapshot_download

    snapshot = partial(snapshot_download, name, allow_patterns=list(files))
    try:
        with suppress(errors.LocalEntryNotFoundError):
            if not _unaccounted(name, usual + optional):
                return Path(snapshot(local_files_only=True))
        folder = Path(snapshot())
        # Without the hub and without its list of files, the library hands back whatever is cached.
        if missing := _unaccounted(name, usual):
            raise FileNotFoundError(f"{folder} lacks {', '.join(missing)}")
        return folder
    except errors.GatedRepoError:
        raise ConfigError(
            f"the tokenizer of {name} is gated. Accept its licence on its Hugging Face page, then set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ConfigError(
            f"{name!r} is neither a folder nor a model on the Hugging Face hub, so it has no tokenizer. Check the "
            "spelling; a private model needs HF_TOKEN."
        ) from None
    except Exception as error:  # Network failures come from whichever HTTP library the hub client uses.
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"the tokenizer of {name} is not wholly cached and could not be downloaded ({cause}). Check the name, the "
            "connection, HF_TOKEN and HF_HUB_OFFLINE."
        ) from None


def _unaccounted(name: str, files: tuple[str, ...]) -> list[str]:
    """The files that are neither cached nor known not to exist.

    A cache that snapshot_download filled has the model's list of files, which that function checks for itself.
    """
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    with suppress(errors.CachedRepoTreeNotFoundError):
        get_cached_repo_tree(name)
        return []
    return [file for file in files if try_to_load_from_cache(name, file) is None]


def _load_tokenizer(name: str, folder: Path, settings: dict[str, Any]) -> tuple[Tokenizer, bytes]:
    try:
        if (folder / "tokenizer.json").is_file():
            definition = (folder / "tokenizer.json").read_bytes()
        elif settings.get("tokenizer_class") == kimi.TOKENIZER_CLASS:
            definition = kimi.kimi_tokenizer(folder, settings.get("added_tokens_decoder", {})).to_str().encode()
        else:
            definition = _convert_with_transformers(name, folder)
        return Tokenizer.from_buffer(definition), definition
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ConfigError(
            f"cannot load a tokenizer from {name}: {str(error).strip()[:300]}\n"
            "It needs a tokenizer.json, or files that transformers can convert without running the model's own code."
        ) from None


def _convert_with_transformers(name: str, folder: Path) -> bytes:
    if folder == Path(name) and not any((folder / file).is_file() for file in _SLOW_TOKENIZER_FILES):
        raise FileNotFoundError("the folder has no tokenizer files")
    from transformers import AutoTokenizer

    converted: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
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
        raise ConfigError(f"cannot read {path}: {error}. Download or save the tokenizer again.") from None
