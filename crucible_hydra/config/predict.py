"""The options of `predict`, which the command, the function and a pipeline's stage share."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from crucible_hydra.config.fields import Count, NonNegative, Section, Whole
from crucible_hydra.errors import ConfigError


class PredictOptions(Section):
    temperature: NonNegative | None = None
    """None is greedy for one answer a row, and 1 for several."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    max_tokens: Count | None = None
    confidence: bool = False
    choices: Literal["auto"] | Annotated[list[str], Field(min_length=2, max_length=1000)] | None = None
    samples: Annotated[Count, Field(le=1024)] | None = None
    seed: Whole = 0
    keep: str | None = None
    min_confidence: Annotated[float, Field(ge=0, le=1)] | None = None

    @classmethod
    def checked(cls, **given: Any) -> Self:
        try:
            return cls(**given)
        except ValidationError as error:
            found = error.errors()[-1]
            place = f"{found['loc'][0]}: " if found["loc"] else ""
            raise ConfigError(f"{place}{found['msg'].removeprefix('Value error, ')}.") from None

    @property
    def selects(self) -> bool:
        """Whether the result is the answers that pass, as rows to train on."""
        return not (self.samples is None and self.keep is None and self.min_confidence is None)

    @property
    def sampling_temperature(self) -> float:
        return float((self.samples or 1) > 1) if self.temperature is None else self.temperature

    @model_validator(mode="after")
    def _each_takes_effect(self) -> Self:
        if self.choices and self.sampling_temperature:
            raise ValueError("With choices, the answer is the likeliest one. Remove the temperature and the samples")
        if (self.samples or 1) > 1 and not self.sampling_temperature:
            raise ValueError("Greedy samples would all be the same. Give a temperature above 0")
        if self.seed and not self.sampling_temperature:
            raise ValueError("A seed has no effect on greedy answers. Give a temperature above 0")
        return self


class PredictStage(PredictOptions):
    """Writes the next stage's training rows."""

    predict: str
    checkpoint: str | None = None
    """None stands for the best checkpoint of the stage before."""
    overrides: list[str] = []


def checked_predict_stage(stage: Any) -> Any:
    """One plain error, in place of one for each kind of stage."""
    try:
        return PredictStage.checked(**stage) if isinstance(stage, dict) and "predict" in stage else stage
    except ConfigError as error:
        raise ValueError(str(error).removesuffix(".")) from None
