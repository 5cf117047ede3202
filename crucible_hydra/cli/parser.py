"""The commands and their flags. Flags may stand anywhere, also before the command."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os.path import expanduser
from typing import Any, NoReturn

from crucible_hydra.errors import ConfigError

FOLDER = {"type": expanduser, "metavar": "DIR"}  # A shell leaves the `~` in `--output-dir=~/runs` as it is.
FLAGS: dict[str, dict[str, Any]] = {
    "--json": {"action": "store_true", "help": "print only JSON on stdout"},
    "--multirun -m": {"action": "store_true", "help": "sweep over the overrides that give several values"},
    "--config-dir -cd": {**FOLDER, "help": "your own config files (default: ./conf)"},
    "--cfg -c": {"choices": ["job", "hydra", "all"], "help": "show the composed config and exit"},
    "--resolve": {"action": "store_true", "help": "with --cfg, resolve interpolations"},
    "--package -p": {"metavar": "KEY", "help": "with --cfg, show only this section"},
    "--info -i": {"nargs": "?", "const": "all", "metavar": "TOPIC", "help": "show Hydra's search path and defaults"},
    "--hydra-help": {"action": "store_true", "help": "show Hydra's own help"},
    "--shell-completion -sc": {"metavar": "install=bash", "help": "print the script that turns on tab completion"},
    "--run": {"metavar": "ID", "help": "scope: one run"},
    "--sweep": {"metavar": "NAME", "help": "scope: one sweep"},
    "--experiment": {"metavar": "NAME", "help": "scope: one experiment (default: the one that you ran last)"},
    "--output-dir": {**FOLDER, "default": "outputs", "help": "where runs are written (default: outputs)"},
    "--tracking-uri": {"metavar": "URI", "help": "the MLflow store, if it is not the one in the output folder"},
    "--base-url": {"metavar": "URL", "help": "the self-hosted server that may receive your API key"},
    "--client": {"choices": ["http", "sdk"], "default": "http", "help": "sdk goes through the official Tinker SDK"},
    "--metric": {"help": "judge by this metric (default: the newest run's own)"},
    "--mode": {"choices": ["min", "max"], "help": "whether lower or higher is better"},
    "--keep": {"type": int, "metavar": "N", "required": True, "help": "how many of the best to keep"},
    "--dry-run": {"action": "store_true", "help": "show what would go, and delete nothing"},
    "--mixed-data": {"action": "store_true", "help": "rank together what was scored on different held-out data"},
    "--alias": {"help": "also make models:/NAME@ALIAS mean this version"},
    "--if-better": {"action": "store_true", "help": "only if it beats the version that has --alias; else status 4"},
    "--a": {"action": "append", "dest": "a_overrides", "metavar": "KEY=VALUE", "help": "for A alone; repeatable"},
    "--b": {"action": "append", "dest": "b_overrides", "metavar": "KEY=VALUE", "help": "for B alone; repeatable"},
    "--require": {"choices": ["better", "no-worse"], "help": "exit with status 4 unless B is so"},
    "--baseline": {"metavar": "CKPT", "help": "what to compare with (default: the weights that the run began with)"},
    "--all": {"action": "store_true", "help": "scope: every experiment, with the total cost"},
    "--since": {"metavar": "DATE", "help": "only what began or was spent since then, with the total cost"},
    "--by": {"metavar": "KEYS", "help": "total the cost by any of experiment,month,user,command"},
    "--from": {"metavar": "RUN_ID", "dest": "from_run", "help": "write this run's settings, in place of a starter"},
    "--merge": {"action": "store_true", "help": "write a plain model in place of an adapter"},
    "--overwrite": {"action": "store_true", "help": "replace files that exist"},
    "--to-mlflow": {"action": "store_true", "help": "also store the folder among the run's artifacts"},
    "--local": {"action": "store_true", "help": "delete the downloaded copy too"},
    "--temperature": {"type": float, "default": 0.7, "help": "0 is greedy (default: 0.7)"},
    "--top-p": {"type": float, "default": 0.95, "help": "default: 0.95"},
    "--max-tokens": {"type": int, "help": "default: eval.max_tokens; in sample and chat, 512 or room to think"},
    "--messages": {"type": expanduser, "metavar": "FILE", "help": "a JSON chat to continue, in place of PROMPT"},
    "--output -o": {
        "type": expanduser,
        "metavar": "OUT",
        "required": True,
        "help": "a .csv, .tsv, .jsonl, .json or .parquet file; .html for report",
    },
    "--column": {"metavar": "NAME", "default": "prediction", "help": "the new column (default: prediction)"},
    "--budget-usd": {"type": float, "metavar": "USD", "help": "the most that the answers may cost"},
    "--confidence": {"action": "store_true", "help": "add each answer's probability"},
    "--choices": {"metavar": "A,B|auto", "help": "allow only these answers; auto means the run's classes"},
    "--samples": {"type": int, "metavar": "K", "help": "K answers a row, written as rows to train on"},
    "--seed": {"type": int, "default": 0, "help": "another seed gives other samples"},
    "--min-confidence": {
        "type": float,
        "metavar": "P",
        "help": "write only answers this probable, as rows to train on",
    },
    "--data": {"action": "append", "metavar": "[NAME=]FILE", "help": "in place of the held-out rows; repeatable"},
    "--scorers": {"metavar": "A,B", "help": "score with these in place of the run's eval.scorers; '' for none"},
    "--refresh": {"action": "store_true", "help": "fetch the prices that Tinker publishes"},
    "--url": {"help": "with --refresh, fetch them from this address"},
    "--name": {"help": "the experiment's name (default: the file's)"},
    "--model": {"action": "append", "metavar": "NAME", "help": "a hub id or a folder; repeatable"},
    "--host": {"default": "127.0.0.1", "help": "any but a loopback address needs TINKER_API_KEY"},
    "--device": {"choices": ["auto", "cpu", "cuda", "mps"], "default": "auto", "help": "default: auto"},
    "--dtype": {"choices": ["auto", "float32", "bfloat16"], "default": "auto", "help": "default: bfloat16 on a GPU"},
    "--port": {"type": int, "help": "default: 5000 for ui, 8000 for serve"},
    "--version": {"action": "store_true", "help": "show the version and exit"},
}
PREDICT_FLAGS: dict[str, dict[str, Any]] = {
    "--temperature": {"type": float, "help": "0 is greedy (default: 0, or 1 with --samples)"},
    "--top-p": {"type": float, "default": 1.0, "help": "default: 1.0"},
    "--keep": {"metavar": "SCORER", "help": "write only the answers that it scores 1, as rows to train on"},
}

PLACE = "--output-dir --tracking-uri --base-url"
COMPOSING = f"--json --config-dir {PLACE}"
STORE = f"--json {PLACE} --client"
SCOPED = f"{STORE} --run --sweep --experiment"
SCORING = f"{SCOPED} --data --scorers --max-tokens"
JUDGING = "--data --scorers --metric --mode"
SAMPLING = f"{SCOPED} --temperature --top-p --max-tokens"


@dataclass(frozen=True)
class Command:
    handler: str
    """`module:function` within `cli`, which is imported only when the command runs."""
    arguments: str
    flags: str
    summary: str
    own_flags: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """Those that mean something else here than in `FLAGS`."""


COMMANDS = {
    "": Command(
        "training:train",
        "OVERRIDES*",
        f"{COMPOSING} --multirun --cfg --resolve --package --info --hydra-help --shell-completion --version",
        "",
    ),
    "plan": Command(
        "training:plan", "OVERRIDES*", f"{COMPOSING} --multirun", "steps, tokens, cost and loss masks; spends nothing"
    ),
    "resume": Command("training:resume", "RUN_ID OVERRIDES*", COMPOSING, "continue a run from its latest checkpoint"),
    "rerun": Command("training:rerun", "RUN_ID OVERRIDES*", COMPOSING, "a new run from a stored config"),
    "stop": Command("runs:stop", "RUN_ID", STORE, "ask a live run to save and end"),
    "best": Command("runs:best", "", f"{SCOPED} --metric --mode", "the best live checkpoint"),
    "checkpoints list": Command("checkpoints:listing", "", SCOPED, "live checkpoints, with sizes and storage cost"),
    "checkpoints show": Command("checkpoints:details", "CKPT", SCOPED, "all that is known about one"),
    "checkpoints download": Command(
        "checkpoints:download", "CKPT DIR", f"{SCOPED} --merge --overwrite --to-mlflow", "as a PEFT adapter"
    ),
    "checkpoints register": Command(
        "checkpoints:register", "CKPT NAME", f"{SCOPED} --alias --if-better {JUDGING}", "to MLflow's registry"
    ),
    "checkpoints delete": Command("checkpoints:delete", "CKPT", f"{STORE} --local", "delete one, by name"),
    "checkpoints prune": Command(
        "checkpoints:prune",
        "",
        f"{SCOPED} --keep --metric --mode --mixed-data --dry-run",
        "keep only the best of a scope",
    ),
    "checkpoints pin": Command("checkpoints:pin", "CKPT", SCOPED, "protect one from pruning and expiry"),
    "checkpoints unpin": Command("checkpoints:unpin", "CKPT", SCOPED, "lift that protection"),
    "sample": Command("answers:sample", "CKPT PROMPT?", f"{SAMPLING} --messages", "generate a reply; reads stdin too"),
    "chat": Command("answers:chat", "CKPT OVERRIDES*", SAMPLING, "a conversation in the terminal"),
    "predict": Command(
        "answers:predict",
        "CKPT FILE OVERRIDES*",
        f"{SAMPLING} --output --column --budget-usd --overwrite --confidence --choices --samples --seed --keep "
        "--min-confidence",
        "write FILE's rows to --output, each with its answer",
        PREDICT_FLAGS,
    ),
    "evaluate": Command("scores:evaluate", "CKPT OVERRIDES*", SCORING, "score on held-out or new data"),
    "compare": Command(
        "scores:compare",
        "A B OVERRIDES*",
        f"{SCORING} --a --b --require --metric --mode",
        "the paired difference of two CKPTs, with its interval",
    ),
    "report": Command(
        "scores:write_report",
        "CKPT?",
        f"{SCOPED} --output --baseline --overwrite {JUDGING}",
        "one HTML page for people to decide by",
    ),
    "prices": Command("prices:prices", "", "--json --output-dir --refresh --url", "the hosted prices in use"),
    "runs": Command("runs:runs", "", f"{SCOPED} --all --since --by", "what was trained, how far, and at what cost"),
    "summary": Command("runs:summary", "RUN_ID", STORE, "one run's figures"),
    "sync": Command("checkpoints:sync", "", STORE, "deliver records that waited for MLflow"),
    "init": Command(
        "training:init",
        "FILE? OVERRIDES*",
        f"--name --from {PLACE}",
        "write an experiment for a data file, or --from a run",
    ),
    "ui": Command("servers:ui", "", f"{PLACE} --experiment --port", "the MLflow UI on this store"),
    "serve": Command(
        "servers:serve",
        "CKPT? OVERRIDES*",
        f"{PLACE} --client --run --sweep --experiment --budget-usd --model --host --port --device --dtype",
        "CKPT for OpenAI clients; or with --model, the local service alone",
    ),
}

DESCRIPTION = """\
LoRA fine-tuning on the Tinker API, tracked in MLflow.

  python -m crucible_hydra +experiment=quickstart lora.rank=8         train
  python -m crucible_hydra -m +experiment=quickstart lora.rank=4,16   sweep

commands (each takes --help):
{commands}

CKPT is a checkpoint's name, a run id (its best), `best`, `base` (the untuned model), base:MODEL (any other),
a tinker:// path, models:/NAME/VERSION or models:/NAME@ALIAS.
RUN_ID is a run's id, its first few characters, or `latest`."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> tuple[str, argparse.Namespace]:
    """The command, which is empty for training, and its arguments."""
    places = _positional_places(argv)
    words = [argv[place] for place in places]
    name = max((name for name in COMMANDS if words[: len(name.split())] == name.split()), key=len)
    if words[:1] == ["checkpoints"] and not name and not {"-h", "--help"} & set(argv):
        actions = ", ".join(name.split()[1] for name in COMMANDS if " " in name)
        raise ConfigError(f"`checkpoints` needs one of: {actions}.")
    length = len(name.split())
    rest = [word for place, word in enumerate(argv) if place not in places[:length]]
    if "--" in rest:  # argparse cannot both intermix and honour `--`.
        return name, parser_of(name).parse_args(
            [word for place, word in enumerate(argv) if place not in places and word != "--"] + ["--", *words[length:]]
        )
    return name, parser_of(name).parse_intermixed_args(rest)


def place_of(arguments: argparse.Namespace) -> dict[str, str]:
    """The flags that say where the store and the server are, by the config keys that mean the same."""
    keys = {"output_dir": "output_dir", "tracking.uri": "tracking_uri", "service.base_url": "base_url"}
    return {key: value for key, flag in keys.items() if (value := getattr(arguments, flag)) is not None}


def flags_of(name: str) -> list[str]:
    """Every spelling of the command's flags."""
    return [flag for names in FLAGS if names.split()[0] in COMMANDS[name].flags.split() for flag in names.split()]


def _positional_places(argv: Sequence[str]) -> list[int]:
    takes_a_value = {
        name for names, spec in FLAGS.items() for name in names.split() if spec.get("action") != "store_true"
    }
    end = argv.index("--") if "--" in argv else len(argv)
    before = [
        place
        for place, word in enumerate(argv[:end])
        if not word.startswith("-") and (place == 0 or argv[place - 1] not in takes_a_value)
    ]
    return [*before, *range(end + 1, len(argv))]


def parser_of(name: str) -> Parser:
    command = COMMANDS[name]
    listing = "\n".join(
        f"  {f'{other} {found.arguments}'.replace('OVERRIDES*', '...').replace('?', ''):<33}{found.summary}"
        for other, found in COMMANDS.items()
        if other
    )
    parser = Parser(
        prog=f"python -m crucible_hydra {name}".strip(),
        usage=None if name else "%(prog)s [COMMAND] [key=value ...] [flags]",
        description=command.summary or DESCRIPTION.format(commands=listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    # Shared code reads these for every command, also for one that does not take them.
    parser.set_defaults(client="http", run=None, sweep=None, experiment=None, max_tokens=None, budget_usd=None)
    if "OVERRIDES" not in command.arguments:
        parser.set_defaults(overrides=[])
    for argument in command.arguments.split():
        word = argument.rstrip("*?")
        nargs = argument.removeprefix(word) or None
        parser.add_argument(word.lower(), metavar=word, nargs=nargs, default=[] if nargs == "*" else None)
    for names, spec in {**FLAGS, **command.own_flags}.items():
        if names.split()[0] in command.flags.split():
            parser.add_argument(*names.split(), **spec)
    if "--config-dir" in command.flags:
        parser.set_defaults(output_dir=None)  # There, the config has the default.
    return parser
