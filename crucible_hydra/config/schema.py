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
TEMPLATE_DATE = "model.template_date"


class ServiceConfig(Section):
    kind: Literal["local", "tinker"] = "local"
    """Chosen with `service=local` or `service=tinker`."""
    base_url: str | None = None
    """The server of `service=tinker`. Null is `TINKER_BASE_URL`, or else hosted Tinker."""
    client: Incidental[Literal["http", "sdk"]] = "http"
    """`sdk` goes through the official SDK."""
    stall_timeout_s: Incidental[Positive] = 1800.0
    """Stop after this long without a finished request."""
    sdk_version: Incidental[str | None] = None
    """The protocol version that our client declares. Null is the tested one."""
    allow_large_model: Adjustable[bool] = False
    """Let the local service load one of the hosted models."""
    device: Incidental[Literal["auto", "cpu", "cuda", "mps"]] = "auto"
    """Where the local service computes."""
    dtype: Annotated[Incidental[Literal["auto", "float32", "bfloat16"]], Earlier("float32")] = "auto"
    """The local service's precision; auto is bfloat16 on a CUDA card that has it, else float32."""


class PriceConfig(Section):
    """USD per million tokens."""

    train: NonNegative | None = None
    """USD per million trained tokens. Null is the price in our table."""
    prefill: NonNegative | None = None
    """USD per million tokens of prompt."""
    sample: NonNegative | None = None
    """USD per million generated tokens."""
    cached: NonNegative | None = None
    """USD per million prompt tokens that the service finds in its cache. If unknown, the prefill price."""


class ModelConfig(Section):
    name: Annotated[Text[str], Field(min_length=1), Trait.BOUND_TO_WEIGHTS] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id, or a folder with the local service."""
    tokenizer: Inherited[Companion[Text[str | None]]] = None
    """A hub id or folder to take the tokenizer and template from, in place of the model's own."""
    max_length: Inherited[Annotated[int, Field(ge=2)]] = 2048
    """The longest row, in tokens."""
    chat_template: Annotated[Inherited[Companion[Adjustable[Text[str | None]]]], Trait.PATH] = None
    """A Jinja file, in place of the model's own template."""
    template_args: Annotated[Inherited[dict[str, Any]], Trait.OPEN] = {}
    """Variables for the template, such as `enable_thinking`."""
    list_tools: Annotated[Inherited[bool], Earlier(False)] = True
    """Write the tools into the system prompt where the chat template lists none."""
    template_date: Annotated[date | None, Trait.SWEEP_MAY_CHANGE] = None
    """The date that a template sees. Null is the day on which the run starts."""
    price: Inherited[Companion[Incidental[PriceConfig]]] = PriceConfig()


class LoraConfig(Section):
    rank: Count = 16
    """Alpha is always 32; Tinker offers no dropout or module list."""
    train_attn: bool = True
    """Adapt the attention layers."""
    train_mlp: bool = True
    """Adapt the MLP layers and experts."""
    train_unembed: bool = False
    """Adapt the unembedding. vLLM serves that with a flag, but not for gpt-oss or DeepSeek."""


class OptimizerConfig(Section):
    learning_rate: Annotated[Positive, Earlier(5e-4)] = 5e-4
    """The peak rate of AdamW. Unset, it is the method's rate for the model."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` would reach 0 one step after the last."""
    warmup_steps: Whole = 0
    """A linear rise to the peak."""
    beta1: Fraction = 0.9
    """AdamW's decay of the mean gradient."""
    beta2: Fraction = 0.95
    """AdamW's decay of the mean squared gradient."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    grad_clip_norm: NonNegative = 0.0
    """The largest norm of a gradient; 0 does not clip."""


class TrainerConfig(Section):
    epochs: Adjustable[Count] = 1
    """Passes over the training rows."""
    batch_size: Count = 8
    """Rows in a step. The last, short batch is kept."""
    max_steps: Adjustable[Count | None] = None
    """A cap; it never adds an epoch."""
    lookahead: Adjustable[Whole] = 2
    """Steps queued ahead of the results, up to 16; 0 is lockstep."""
    budget_usd: Incidental[Positive | None] = None
    """The run stops, resumable, before it would spend more."""
    init_from: Text[str | None] = None
    """The checkpoint to start from. It brings its model, LoRA shape and prompt settings."""
    patience: Adjustable[Count | None] = None
    """Stop after this many evaluations with no better `checkpoint.metric`."""
    callbacks: Adjustable[list[Plugin]] = []
    """Each is `module.Class`, or `{name: module.Class, argument: value}`."""
    gradient_hooks: Adjustable[list[Plugin]] = []
    """`norm`, `flow`, `health`, or your own `module.function`."""
    plugin_timeout_s: Incidental[Positive] = 600.0
    """The longest that one call of your scorer, reward or environment may take."""


class JudgeConfig(Section):
    model: Text[str | None] = None
    """The untuned model, on the run's service, that the `judge` scorer asks."""
    rubric: Text[str | None] = None
    """What the judge is to look for."""
    price: Incidental[PriceConfig] = PriceConfig()


class EvalConfig(Section):
    every: Whole = 20
    """Steps between evaluations; unset, a large run chooses. The first, last and saved steps are always evaluated."""
    scorers: list[str] = []
    """Built-in names or `module.function`. With any, held-out prompts are answered and scored."""
    max_tokens: Annotated[Count | None, Earlier(256)] = None
    """The longest answer in an evaluation. Null is 256, or 4,096 for a model that thinks."""
    samples: Count = 1
    """Answers for each held-out row."""
    temperature: NonNegative | None = None
    """Of those answers; null is 0 for one sample, else 1."""
    max_rows: Count | None = None
    """The most held-out rows; unset, a large run chooses. A surplus split off `data.train` is trained on."""
    judge: JudgeConfig = JudgeConfig()


class CheckpointConfig(Section):
    every: Whole | None = None
    """Steps between saves. Null follows `eval.every`; 0 saves the last step only."""
    metric: Annotated[Shared[str], Earlier("eval/loss")] = "auto"
    """What ranks checkpoints. `auto` is the first built-in scorer, or else the method's own metric."""
    mode: Shared[Mode | None] = None
    """Null is the metric's own direction. Your own scorer needs one."""
    keep_best: Adjustable[Count] = 2
    """How many of its best checkpoints a run keeps."""
    keep_last: Adjustable[Whole] = 1
    """How many of its latest checkpoints a run keeps."""
    ttl_seconds: Annotated[Adjustable[Annotated[int, Field(ge=3600, le=10 * 365 * 86400)] | None], Earlier(604800)] = (
        None
    )
    """If set, checkpoints expire after this long, except for a run's best and latest."""


class TrackingConfig(Section):
    uri: Shared[Text[str | None]] = None
    """The MLflow store. Null is `MLFLOW_TRACKING_URI`, or else SQLite in `output_dir`."""
    artifact_location: Text[str | None] = None
    """Where a new experiment's artifacts go."""
    tags: Annotated[Text[dict[str, str | bool]], Trait.OPEN] = {}
    """Tags for the MLflow run."""


class SweepConfig(Section):
    method: Literal["grid", "tpe", "asha"] = "grid"
    """Chosen with `sweep=grid`, `sweep=tpe` or `sweep=asha`."""
    name: Text[Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")] | None] = None
    """Names the sweep, so that it can be continued. Null is the time."""
    trials: Incidental[Count | None] = None
    """Null is the whole grid, or else 16."""
    parallel: Incidental[Count] = 1
    """Trials at once."""
    budget_usd: Incidental[Positive | None] = None
    """Caps the whole sweep, across parallel trials and resumes."""
    reduction_factor: Annotated[int, Field(ge=2)] = 4
    """With `asha`, one trial in this many passes each rung."""
    stop_on_failure: Incidental[bool] = False
    """At the first failed trial, start no more, and have the running ones save and stop."""


class StageConfig(Section):
    experiment: str
    overrides: list[str] = []


class PipelineConfig(Section):
    stages: list[Annotated[str | StageConfig | PredictStage, BeforeValidator(checked_predict_stage)]] = []
    """Experiments in order, each from the best checkpoint of the one before."""
    budget_usd: Positive | None = None
    """Caps all stages together."""


class Config(Section):
    name: Annotated[Text[str], Field(min_length=1, max_length=250)] = "default"
    """The MLflow experiment; by default the experiment file's name. A run in it is named by its overrides."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Decides the adapter's start and the order of rows, but not the held-out split."""
    output_dir: Annotated[Shared[Incidental[Text[str]]], Trait.PATH] = "outputs"
    """Everything written goes under it."""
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
