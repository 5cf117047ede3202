"""The README of a download. It is meant to be published, so it names local files without their folders."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from crucible_hydra.config.data import map_paths
from crucible_hydra.config.schema import Config
from crucible_hydra.config.stored import stored_form
from crucible_hydra.tinker.adapter_files import published_name

_DATASET_ID = re.compile(r'"hf:([\w.-]+(?:/[\w.-]+)?)')
_SHOTS = "These came before every prompt, as earlier turns. Each request must carry them."
_PICTURES = (
    "An adapter that was trained on pictures loads on `AutoModelForImageTextToText`. Turn each picture upright, put it "
    "on white, scale its longer side down to `max_side`, and give the processor the arguments for its size, if any."
)


def model_card(manifest: Mapping[str, Any], config: Config, vllm_line: str) -> str:
    """Every value stands in a code block or a quoted YAML string, where no character of it is markup."""
    settings = stored_form(config)
    sources = config.data.model_dump(mode="json", include={"train", "eval", "test"}, exclude_defaults=True)
    data = {split: map_paths(given, _without_folders) for split, given in sources.items()}
    origin = {key: manifest[key] for key in ("checkpoint", "run_id", "step")}
    training = {"method": settings["method"], "lora": settings["lora"], "optimizer": settings["optimizer"]}
    template = {key: manifest[key] for key in ("template_args", "stop_tokens")}
    sections = {
        "Origin": _yaml({"base_model": public_name(manifest["base_model"]), **origin}),
        "Data": _yaml(_data_summary(data, config)),
        "Scores": _yaml(dict(sorted(manifest["metrics"].items()))) if manifest["metrics"] else "None were measured.",
        "System prompt": _block(manifest["system"], "text") if manifest["system"] else "The run set none.",
        "Prompt template": manifest["prompt_template"] and _block(manifest["prompt_template"], "text"),
        "Examples": manifest["shots"] and f"{_SHOTS}\n\n{_yaml({'shots': manifest['shots']})}",
        "Pictures": manifest["pictures"] and f"{_PICTURES}\n\n{_yaml(manifest['pictures'])}",
        "Chat template": f"Render `chat_template.jinja` with these arguments; stop at these ids.\n\n{_yaml(template)}",
        "Serving": f"In this folder. Each request must carry the system prompt.\n\n{_block(vllm_line, 'sh')}",
        "Notes": manifest["notes"] and _block("\n".join(manifest["notes"]), "text"),
        "Training": _yaml(_tidy(training)),
    }
    title = "A fine-tuned model" if manifest["merged"] else "A LoRA adapter"
    body = "".join(f"\n## {heading}\n\n{text}\n" for heading, text in sections.items() if text)
    return (
        f"---\n{_front_matter(manifest, data.get('train', []))}---\n\n# {title}\n\nTrained with crucible_hydra.\n{body}"
    )


def public_name(model: str) -> str:
    return Path(model).name if _is_local(model) else model


def _is_local(model: str) -> bool:
    return Path(model).is_absolute() or Path(model).is_dir()


def _front_matter(manifest: Mapping[str, Any], train: Any) -> str:
    """The Hub accepts only its own ids as a base model or a data set."""
    fields: dict[str, Any] = {
        "library_name": "transformers" if manifest["merged"] else "peft",
        "pipeline_tag": "text-generation",
        "tags": ["lora", "crucible-hydra"],
    }
    if not _is_local(manifest["base_model"]):
        fields["base_model"] = published_name(manifest["base_model"])
    if datasets := sorted(set(_DATASET_ID.findall(json.dumps(train)))):
        fields["datasets"] = datasets
    return yaml.safe_dump(fields, default_style='"', width=float("inf"))


def _data_summary(data: Mapping[str, Any], config: Config) -> dict[str, Any]:
    summary = {"train": "rows given from Python", **data}
    if "eval" not in data and config.data.eval_fraction:
        summary["eval_fraction"] = config.data.eval_fraction
    return summary


def _without_folders(text: str) -> str:
    return Path(text).name if text.startswith(("/", "~")) else text


def _tidy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tidy(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_tidy(item) for item in value]
    return _without_folders(value) if isinstance(value, str) else value


def _yaml(value: Mapping[str, Any]) -> str:
    return _block(yaml.safe_dump(dict(value), sort_keys=False, allow_unicode=True).removesuffix("\n"), "yaml")


def _block(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
