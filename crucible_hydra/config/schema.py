"""The typed config. Every default lives here; the files in conf/ state only what differs."""

import re
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, model_serializer

from crucible_hydra.config.keys import Trait, flatten, is_under, marked_keys


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a whole number")
    return value


Mode = Literal["min", "max"]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_boolean)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_boolean)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Paths = str | list[str]
"""A file, a glob, `hf:ID[:SUBSET]@SPLIT`, or a list of these."""
Plugin = str | dict[str, Any]
"""A built-in name or `module.attribute`, or a mapping of `name` and its arguments."""

T = TypeVar("T")
Text = Annotated[T, Trait.TEXT]
Adjustable = Annotated[T, Trait.RUN_MAY_CHANGE]
"""On a resume."""
Incidental = Annotated[T, Trait.RUN_MAY_CHANGE, Trait.SWEEP_MAY_CHANGE]
"""No part of what a run or a sweep is."""
Shared = Annotated[T, Trait.SHARED_BY_TRIALS]
Companion = Annotated[T, Trait.COMPANION]
Inherited = Annotated[T, Trait.INHERITED]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class ServiceConfig(Section):
    kind: Literal["local", "tinker"] = "local"
    base_url: str | None = None
    client: Incidental[Literal["http", "sdk"]] = "http"
    stall_timeout_s: Incidental[Positive] = 1800.0
    sdk_version: Incidental[str | None] = None
    allow_large_model: Adjustable[bool] = False
    device: Incidental[Literal["auto", "cpu", "cuda", "mps"]] = "auto"


class PriceConfig(Section):
    """USD per million tokens."""

    train: NonNegative | None = None
    prefill: NonNegative | None = None
    sample: NonNegative | None = None


class ModelConfig(Section):
    name: Annotated[Text[str], Field(min_length=1), Trait.BOUND_TO_WEIGHTS] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer: Inherited[Companion[Text[str | None]]] = None
    max_length: Inherited[Annotated[int, Field(ge=2)]] = 2048
    chat_template: Annotated[Inherited[Companion[Adjustable[Text[str | None]]]], Trait.PATH] = None
    template_args: Annotated[Inherited[dict[str, Any]], Trait.OPEN] = {}
    template_date: Annotated[date | None, Trait.SWEEP_MAY_CHANGE] = None
    price: Inherited[Companion[Incidental[PriceConfig]]] = PriceConfig()


class LoraConfig(Section):
    rank: Count = 16
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = False


class OptimizerConfig(Section):
    learning_rate: Positive = 5e-4
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    grad_clip_norm: NonNegative = 0.0


class SourceConfig(Section):
    """Files with settings of their own. One that is left out is that of `data`; null turns it off."""

    path: Paths
    name: str | None = None
    weight: Positive | None = None
    max_rows: Count | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    chosen_field: str | None = None
    rejected_field: str | None = None
    prompt_template: str | None = None
    system: str | None = None
    ignore_fields: list[str] = []
    encoding: str | None = None
    delimiter: str | None = None

    @model_serializer
    def _as_written(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}

    def own_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self._as_written().items() if key in DataConfig.model_fields}


Sources = str | SourceConfig | list[str | SourceConfig] | dict[str, Paths | SourceConfig]
"""One source, a list of them, or a mapping from their names."""


def source_list(sources: Any) -> list[SourceConfig]:
    """`Sources`, validated or as plain values, in one form. Raises ValueError with the cause."""
    if isinstance(sources, Mapping) and "path" not in sources:
        if misplaced := [key for key in sources if key in ("weight", "max_rows", "name")]:
            raise ValueError(f"a source with {misplaced[0]} needs a path")
        # By name, so that the rows' order does not depend on how a mapping was written or stored.
        found = [
            _source(sources[name], name=str(name)) for name in sorted(sources, key=str) if sources[name] is not None
        ]
    else:
        found = [*map(_source, sources if isinstance(sources, list | tuple) else [sources])]
    names = [source.name for source in found if source.name is not None]
    for name in names:
        # A name is part of metric names, where eval/reward/NAME is taken.
        if not re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII) or name == "reward":
            raise ValueError(f"{name!r} cannot name a source; use up to 64 letters, digits, _ and -, but not 'reward'")
        if names.count(name) > 1:
            raise ValueError(f"two sources are named {name}; rename one")
    if len({source.weight is None for source in found}) > 1:
        raise ValueError("give a weight to every source, or to none")
    return found


def _source(value: Any, **name: str) -> SourceConfig:
    written = value.model_dump() if isinstance(value, SourceConfig) else value
    written = dict(written) if isinstance(written, Mapping) else {"path": written}
    if name and written.get("name") not in (None, name["name"]):
        raise ValueError(f"{name['name']} is also named {written['name']}; keep one name")
    try:
        return SourceConfig.model_validate(written | name)
    except ValidationError as error:
        detail = error.errors()[0]
        key, known = detail["loc"][0], ", ".join(SourceConfig.model_fields)
        if detail["type"] == "extra_forbidden":
            raise ValueError(f"a source has no setting {key}; it has {known}") from None
        raise ValueError(f"a source's {key} is wrong ({detail['msg']})") from None


def _checked_sources(value: Any, info: ValidationInfo) -> Any:
    """One plain error, in place of one for each member of the union."""
    if value is not None and any(source.weight for source in source_list(value)) and info.field_name != "train":
        raise ValueError("a weight has an effect only in data.train; use max_rows")
    if not isinstance(value, Mapping):
        return value
    if "path" in value:
        return _source(value)
    return {str(name): source for name, source in value.items() if source is not None} or None


def map_paths(sources: Any, change: Callable[[str], str]) -> Any:
    """A path, or `Sources` as plain values, with `change` applied to every path."""
    if isinstance(sources, Mapping):
        keys = ["path"] if "path" in sources else sources
        return {**sources, **{key: map_paths(sources[key], change) for key in keys}}
    return [map_paths(source, change) for source in sources] if isinstance(sources, list) else change(sources)


CheckedSources = Annotated[Sources | None, BeforeValidator(_checked_sources)]


class DataConfig(Section):
    # Files may move between a run and its resume, since their content is compared.
    train: Annotated[Adjustable[CheckedSources], Trait.PATH] = None
    eval: Annotated[Companion[Adjustable[CheckedSources]], Trait.PATH] = None
    test: Annotated[Companion[Adjustable[CheckedSources]], Trait.PATH] = None
    eval_fraction: Fraction = 0.1
    prompt_field: Companion[Text[str | None]] = None
    completion_field: Companion[Text[str | None]] = None
    chosen_field: Companion[Text[str | None]] = None
    rejected_field: Companion[Text[str | None]] = None
    prompt_template: Inherited[Companion[Text[str | None]]] = None
    system: Inherited[Companion[Text[str | None]]] = None
    ignore_fields: Adjustable[list[str]] = []
    encoding: Adjustable[Text[str | None]] = None
    delimiter: Adjustable[Text[str | None]] = None
    shuffle: bool = True
    skip_broken_rows: bool = False
    overlong: Literal["drop", "truncate", "error"] = "drop"

    def for_source(self, source: SourceConfig) -> Self:
        """These settings under the source's own. Its way of giving the prompt replaces either of ours."""
        own = source.own_settings()
        if own.get("prompt_field") or own.get("prompt_template"):
            own = {"prompt_field": None, "prompt_template": None} | own
        return self.model_copy(update=own | {"ignore_fields": [*self.ignore_fields, *source.ignore_fields]})


class MethodConfig(Section):
    """Each method reads some of these keys, and refuses the others."""

    name: str = "sft"
    loss: str | None = None
    """None stands for the method's first."""
    beta: Positive = 0.1
    gamma: NonNegative = 0.5
    sft_weight: NonNegative = 0.0
    rewards: list[Plugin] = []
    group_size: Count = 8
    max_tokens: Count = 256
    kl_coef: NonNegative = 0.0
    lag: Annotated[Whole, Field(le=1)] = 0
    environment: Plugin | None = None
    max_turns: Count = 4
    teacher: Text[str | None] = None
    teacher_price: Incidental[NonNegative | None] = None


class TrainerConfig(Section):
    epochs: Adjustable[Count] = 1
    batch_size: Count = 8
    max_steps: Adjustable[Count | None] = None
    lookahead: Adjustable[Whole] = 2
    budget_usd: Incidental[Positive | None] = None
    init_from: Text[str | None] = None
    patience: Adjustable[Count | None] = None
    callbacks: Adjustable[list[Plugin]] = []
    gradient_hooks: Adjustable[list[Plugin]] = []
    plugin_timeout_s: Incidental[Positive] = 600.0


class JudgeConfig(Section):
    model: Text[str | None] = None
    rubric: Text[str | None] = None
    price: Incidental[PriceConfig] = PriceConfig()


class EvalConfig(Section):
    every: Whole = 20
    scorers: list[str] = []
    max_tokens: Count = 256
    max_rows: Count | None = None
    judge: JudgeConfig = JudgeConfig()


class CheckpointConfig(Section):
    every: Whole | None = None
    metric: Shared[str] = "eval/loss"
    mode: Shared[Mode | None] = None
    keep_best: Adjustable[Count] = 2
    keep_last: Adjustable[Whole] = 1
    ttl_seconds: Adjustable[Annotated[int, Field(ge=3600, le=10 * 365 * 86400)] | None] = 7 * 86400


class TrackingConfig(Section):
    uri: Shared[Text[str | None]] = None
    artifact_location: Text[str | None] = None
    tags: Annotated[Text[dict[str, str | bool]], Trait.OPEN] = {}


class SweepConfig(Section):
    method: Literal["grid", "tpe", "asha"] = "grid"
    name: Text[Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")] | None] = None
    trials: Incidental[Count | None] = None
    parallel: Incidental[Count] = 1
    budget_usd: Incidental[Positive | None] = None
    reduction_factor: Annotated[int, Field(ge=2)] = 4
    stop_on_failure: Incidental[bool] = False


class StageConfig(Section):
    experiment: str
    overrides: list[str] = []


class PipelineConfig(Section):
    stages: list[str | StageConfig] = []
    budget_usd: Positive | None = None


class Config(Section):
    name: Annotated[Text[str], Field(min_length=1, max_length=250)] = "default"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    output_dir: Annotated[Shared[Incidental[Text[str]]], Trait.PATH] = "outputs"
    service: Shared[ServiceConfig] = ServiceConfig()
    model: ModelConfig = ModelConfig()
    method: MethodConfig = MethodConfig()
    lora: Annotated[LoraConfig, Trait.BOUND_TO_WEIGHTS] = LoraConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    data: DataConfig = DataConfig()
    trainer: TrainerConfig = TrainerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: Incidental[TrackingConfig] = TrackingConfig()
    sweep: Shared[Adjustable[SweepConfig]] = SweepConfig()
    pipeline: PipelineConfig = PipelineConfig()
    vars: Annotated[dict[str, Any], Trait.OPEN] = {}
    """The user's own values, for `${vars.x}` and for their own config groups."""
    overridden: frozenset[str] = Field(default=frozenset(), exclude=True, repr=False)
    """The keys that the user named in overrides; inherited settings give way to them."""

    @property
    def weights_dir(self) -> Path:
        return Path(self.output_dir, "weights")

    @property
    def cache_dir(self) -> Path:
        return Path(self.output_dir, "cache")

    def flatten(self) -> dict[str, Any]:
        """By dotted key. Sources stay whole, even as mappings, so that every config has the same `data` keys."""
        tree = self.model_dump(mode="json")
        whole = {key: tree["data"][key] for key in ("train", "eval", "test")}
        tree["data"] |= dict.fromkeys(whole)
        return flatten(tree) | {f"data.{key}": sources for key, sources in whole.items()}

    def as_one_source(self) -> Self:
        """With the prompt settings that all training sources share at the top of `data`, where other rows get them."""
        sources = [self.data.for_source(source) for source in source_list(self.data.train or [])]
        keys = ("system", "prompt_field", "prompt_template", "completion_field")
        values = {key: {getattr(source, key) for source in sources} for key in keys}
        return self.with_values({f"data.{key}": found.pop() for key, found in values.items() if len(found) == 1})

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A validated copy with the given dotted keys replaced."""
        tree = self.model_dump()
        for key, value in values.items():
            *sections, leaf = key.split(".")
            node = tree
            for section in sections:
                node = node[section]
            node[leaf] = value
        return self.model_validate({**tree, "overridden": self.overridden})


def keys_with(trait: Trait) -> tuple[str, ...]:
    return marked_keys(Config, trait)


def has_trait(key: str, trait: Trait) -> bool:
    return is_under(key, *keys_with(trait))
