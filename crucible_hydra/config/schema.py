"""The typed config. Every default lives here; the files in conf/ state only what differs."""

from collections.abc import Container, Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationInfo, field_validator

from crucible_hydra.config.data import DataConfig, source_list
from crucible_hydra.config.fields import (
    Adjustable,
    Companion,
    Count,
    Earlier,
    Fraction,
    Incidental,
    Inherited,
    Mode,
    NonNegative,
    Plugin,
    Positive,
    Section,
    Shared,
    Text,
    Whole,
)
from crucible_hydra.config.keys import IN_A_FILE, Trait, flatten, is_under, marked_keys
from crucible_hydra.config.method import MethodConfig as MethodConfig
from crucible_hydra.config.method import classes_with, config_class_of
from crucible_hydra.config.predict import PredictStage, checked_predict_stage

RATE = "optimizer.learning_rate"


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
    learning_rate: Annotated[Positive, Earlier(5e-4)] = 5e-4
    """If it is null or left out, `Config` fills in the method's rate for the model."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    grad_clip_norm: NonNegative = 0.0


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
    metric: Annotated[Shared[str], Earlier("eval/loss")] = "auto"
    mode: Shared[Mode | None] = None
    keep_best: Adjustable[Count] = 2
    keep_last: Adjustable[Whole] = 1
    ttl_seconds: Annotated[Adjustable[Annotated[int, Field(ge=3600, le=10 * 365 * 86400)] | None], Earlier(604800)] = (
        None
    )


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
    stages: list[Annotated[str | StageConfig | PredictStage, BeforeValidator(checked_predict_stage)]] = []
    budget_usd: Positive | None = None


class Config(Section):
    name: Annotated[Text[str], Field(min_length=1, max_length=250)] = "default"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    output_dir: Annotated[Shared[Incidental[Text[str]]], Trait.PATH] = "outputs"
    service: Shared[ServiceConfig] = ServiceConfig()
    model: ModelConfig = ModelConfig()
    method: SerializeAsAny[MethodConfig] = MethodConfig()
    lora: Annotated[LoraConfig, Trait.BOUND_TO_WEIGHTS] = LoraConfig()
    optimizer: OptimizerConfig = Field(default=OptimizerConfig(), validate_default=True)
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

    @field_validator("method", mode="before")
    @classmethod
    def _with_the_methods_keys(cls, values: Any) -> Any:
        return config_class_of(values.get("name")).model_validate(values) if isinstance(values, dict) else values

    @field_validator("optimizer", mode="before")
    @classmethod
    def _with_a_rate(cls, given: Any, earlier: ValidationInfo) -> Any:
        values = given.model_dump(exclude_unset=True) if isinstance(given, OptimizerConfig) else given
        if not isinstance(values, dict) or values.get("learning_rate") is not None:
            return given
        valid = cls.model_construct(**earlier.data)  # Defaults stand in for sections that were refused.
        return values | {"learning_rate": valid.default_rate}

    @property
    def default_rate(self) -> float:
        return self.method.default_rate(self.model.name, self.service.kind)

    @property
    def states_rate(self) -> bool:
        return not self.overridden.isdisjoint((RATE, IN_A_FILE + RATE))

    def defaults(self) -> "Config":
        """Every key of this config, its method's included, at its default."""
        return Config(method=type(self.method)(), optimizer=OptimizerConfig(learning_rate=self.default_rate))

    def in_todays_keys(self, stored: Mapping[str, Any], wanted: Container[str]) -> dict[str, Any]:
        """Flat settings that were stored for this config. A wanted key that did not exist then had its default."""
        return {key: value for key, value in self.defaults().flatten().items() if key in wanted} | {
            key: value
            for key, value in stored.items()
            if not (is_under(key, "method") and self.method.is_placeholder(key.removeprefix("method."), value))
        }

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
        """A validated copy with the given dotted keys replaced. A default rate follows the method and the model."""
        tree = self.model_dump()
        if self.optimizer.learning_rate == self.default_rate and not self.states_rate:
            del tree["optimizer"]["learning_rate"]
        for key, value in values.items():
            *sections, leaf = key.split(".")
            node = tree
            for section in sections:
                node = node[section]
            node[leaf] = value
        return self.model_validate({**tree, "overridden": self.overridden})


def keys_with(trait: Trait, config: Config | None = None) -> tuple[str, ...]:
    """With a config, its method's keys are included."""
    own = marked_keys(type(config.method), trait) if config else ()
    return (*marked_keys(Config, trait), *(f"method.{key}" for key in own))


def has_trait(key: str, trait: Trait) -> bool:
    """A key that several methods declare has the traits that they all give it."""
    section, _, rest = key.partition(".")
    if section == "method" and rest not in ("", "name"):
        declaring = classes_with(rest.partition(".")[0])
        return bool(declaring) and all(is_under(rest, *marked_keys(found, trait)) for found in declaring)
    return is_under(key, *keys_with(trait))
