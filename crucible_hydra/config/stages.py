"""What a pipeline's own experiment file and its command line say, as overrides that each stage can be given."""

from collections.abc import Sequence

from hydra.types import RunMode
from omegaconf import OmegaConf

from crucible_hydra.config.compose import Composer, explained_hydra_errors
from crucible_hydra.config.hydra_internals import chosen_groups
from crucible_hydra.config.keys import is_under
from crucible_hydra.config.overrides import key_of, normalize, parse, spelled

PIPELINES_OWN = ("experiment", "name", "pipeline")


def from_pipeline_file(composer: Composer, overrides: Sequence[str]) -> list[str]:
    """Its choices from groups, then its values. Interpolations stay open, so that each stage fills in its own."""
    found = composer.composition(overrides := normalize(overrides, sweeping=False))
    chosen, typed = chosen_groups(composer.loader, found.overrides), {*map(key_of, overrides), "experiment"}
    layers = [
        layer
        for layer in found.layers
        if layer.group == "experiment" or not (layer.packaged or layer.group in {*chosen} | typed)
    ]
    values = [(key, value) for layer in layers for key, value in layer.values.items()]
    return [
        *(f"{group}={choice}" for group, choice in chosen.items() if group not in typed and group != "sweep"),
        *(spelled(key, value) for key, value in values if not is_under(key, *PIPELINES_OWN, "hydra", "sweep")),
    ]


def from_command_line(overrides: Sequence[str]) -> list[str]:
    return [override for override in overrides if not is_under(key_of(override), *PIPELINES_OWN)]


def swept_pipeline(composer: Composer, overrides: Sequence[str]) -> tuple[list[str], list[str]] | None:
    """If the overrides sweep over a pipeline: those that describe the pipeline, and those that describe the sweep."""
    normalize(overrides, sweeping=True)
    others = [word for word in overrides if key_of(word) != "experiment"]
    named = [parse(word) for word in overrides if word not in others]
    varied = named and named[-1].is_choice_sweep()
    choices = [[f"+experiment={name}"] for name in named[-1].sweep_string_iterator()] if varied else []
    for experiment in choices or [[word for word in overrides if word not in others]]:
        found = composer.composition(normalize([*experiment, *others], sweeping=True), RunMode.MULTIRUN)
        with explained_hydra_errors():
            if not OmegaConf.select(found.tree, "pipeline.stages"):
                continue
        swept = [word for word in others if parse(word).is_sweep_override() or _is_about_sweeps(key_of(word))]
        return [*experiment, *(word for word in others if word not in swept)], [*found.swept_in_files(), *swept]
    return None


def _is_about_sweeps(key: str) -> bool:
    return is_under(key, "sweep", "hydra/launcher", "hydra.launcher")
