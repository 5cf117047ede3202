"""The typed config. Every default lives here; the files in conf/ state only what differs."""

from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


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
Sources = str | list[str]
"""A file, a glob, `hf:ID[:SUBSET]@SPLIT`, or a list of these."""
Plugin = str | dict[str, Any]
"""A built-in name or `module.attribute`, or a mapping of `name` and its arguments."""


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class ServiceConfig(Section):
    kind: Literal["local", "tinker"] = "local"
    base_url: str | None = None
    client: Literal["http", "sdk"] = "http"
    stall_timeout_s: Positive = 1800.0
    sdk_version: str | None = None
    allow_large_model: bool = False


class PriceConfig(Section):
    """USD per million tokens."""

    train: NonNegative | None = None
    prefill: NonNegative | None = None
    sample: NonNegative | None = None


class ModelConfig(Section):
    name: Annotated[str, Field(min_length=1)] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    max_length: Annotated[int, Field(ge=2)] = 2048
    chat_template: str | None = None
    template_args: dict[str, Any] = {}
    template_date: date | None = None
    price: PriceConfig = PriceConfig()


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


class DataConfig(Section):
    train: Sources | None = None
    eval: Sources | None = None
    test: Sources | None = None
    eval_fraction: Fraction = 0.1
    prompt_field: str | None = None
    completion_field: str | None = None
    prompt_template: str | None = None
    system: str | None = None
    shuffle: bool = True
    skip_broken_rows: bool = False
    overlong: Literal["drop", "truncate", "error"] = "drop"


class TrainerConfig(Section):
    epochs: Count = 1
    batch_size: Count = 8
    max_steps: Count | None = None
    lookahead: Whole = 2
    budget_usd: Positive | None = None
    init_from: str | None = None
    patience: Count | None = None
    callbacks: list[Plugin] = []
    gradient_hooks: list[Plugin] = []


class EvalConfig(Section):
    every: Whole = 20
    scorers: list[str] = []
    max_tokens: Count = 256


class CheckpointConfig(Section):
    every: Whole | None = None
    metric: str = "eval/loss"
    mode: Mode | None = None
    keep_best: Count = 2
    keep_last: Whole = 1
    ttl_seconds: Annotated[int, Field(ge=3600, le=10 * 365 * 86400)] | None = 7 * 86400


class TrackingConfig(Section):
    uri: str | None = None
    tags: dict[str, str | bool] = {}


class SweepConfig(Section):
    method: Literal["grid", "tpe", "asha"] = "grid"
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")] | None = None
    trials: Count | None = None
    parallel: Count = 1
    budget_usd: Positive | None = None
    reduction_factor: Annotated[int, Field(ge=2)] = 4


class Config(Section):
    name: Annotated[str, Field(min_length=1, max_length=250)] = "default"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    output_dir: str = "outputs"
    service: ServiceConfig = ServiceConfig()
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    data: DataConfig = DataConfig()
    trainer: TrainerConfig = TrainerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()
    sweep: SweepConfig = SweepConfig()
    overridden: frozenset[str] = Field(default=frozenset(), exclude=True, repr=False)
    """The keys that the user named in overrides; inherited settings give way to them."""

    @property
    def weights_dir(self) -> Path:
        return Path(self.output_dir, "weights")

    @property
    def cache_dir(self) -> Path:
        return Path(self.output_dir, "cache")

    def flatten(self) -> dict[str, Any]:
        return flatten(self.model_dump(mode="json"))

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


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def is_under(key: str, *sections: str) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """For each key of two flattened configs that differs, a line that shows both values."""
    return {
        key: f"{key}: {before.get(key)!r} -> {after.get(key)!r}"
        for key in sorted({*before, *after})
        if before.get(key) != after.get(key)
    }
