"""Config files: where the packaged ones lie, and reading one however its editor saved it."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from crucible_hydra.errors import ConfigError
from crucible_hydra.redaction import redacted_source

_PACKAGE = Path(__file__).resolve().parents[1]
PACKAGED_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

# Hydra itself stops looking for this line at `---` or at an ordinary comment.
_PACKAGE_LINE = re.compile(r"(?:[ \t]*(?:(?:#|---|%).*)?\n)*?(?:---)?[ \t]*#\s*@package\s+(\S+)")


@dataclass(frozen=True)
class Layer:
    """What one file put into a composed config."""

    path: str
    """As Hydra names it, such as `model/qwen3-8b`."""
    packaged: bool
    values: dict[str, Any]
    """By config key, with interpolations unresolved."""

    @property
    def group(self) -> str:
        return self.path.rpartition("/")[0]


def read_text(file: Path) -> str:
    content = file.read_bytes()
    try:
        text = content.decode(yaml.reader.Reader(content).encoding or "utf-8")
    except yaml.YAMLError as error:
        raise ConfigError(f"{file} is not YAML text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def read_config_file(
    file: Path, rewrite: Callable[[str | None, str], str] | None = None
) -> tuple[Container, str | None]:
    """Its content, and the package that its `# @package` line names. `rewrite` gets that and the text."""
    text = read_text(file)
    package = line[1] if (line := _PACKAGE_LINE.match(text)) else None
    try:
        content = OmegaConf.load(io.StringIO(rewrite(package, text) if rewrite else text))
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_problem(file, text, error)) from None
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"{file}, {error.full_key}: {cause}. To keep ${{ as text, write \\${{.") from None
    except ValueError as error:
        raise ConfigError(f"{file}, {error}.") from None
    except (OSError, AssertionError):
        raise ConfigError(f"{file} holds one value. Write lines of `key: value`.") from None
    return content, package


def _syntax_problem(file: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    """Quotes the lines, so that a tab or a no-break space shows."""
    lines = redacted_source(text).split("\n")
    start = error.context_mark or error.problem_mark
    numbers = range(max(start.line - 1, 0), start.line + 1) if start else ()  # The cause is often one line up.
    shown = "".join(f"\n  line {number + 1}: {lines[number][:200]!r}" for number in numbers if number < len(lines))
    cause = ", ".join(filter(None, (error.context, error.problem)))
    return f"{file} is not valid YAML: {cause}.{shown}"


def first_comment(file: Path) -> str:
    """An experiment's description, without the command that follows it."""
    try:
        comments = [line[1:].strip() for line in read_text(file).splitlines() if line.startswith("#")]
    except ConfigError as error:
        return str(error)
    return next((comment for comment in comments if not comment.startswith("@package")), "").partition(": python")[0]
