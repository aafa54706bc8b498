"""Write Python parameters and parsed arguments as text that can be pasted into a shell."""

import ast
import contextlib
import re
import shlex
from argparse import Namespace

from posthoc_uq.cli.arguments import create_parser, get_flags

_ASSIGNMENT_PATTERN = re.compile(
    r"(?<![\w/\\.-])(Backbone\((?:model, |\.\.\., )?)?(?P<name>[a-z_]+)="
    r"""(?P<value>'\w*'|"\w*"|\[[^][]*\]|\([^()]*\)|\d*\.?\d+|True)(?(1)\))"""
)
# These arguments of report do not affect the estimator, or are positional.
_OMITTED_ARGUMENTS = ("command", "models", "data", "output", "cache", "jobs", "device", "debug")


def _to_words(flag: str, value: object) -> list[str]:
    if value is True:
        return [flag]
    if not isinstance(value, list | tuple):
        flag = "--img-size" if flag == "--input-size" else flag
        return [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    if flag == "--classes":
        return _to_words(flag, ",".join(map(str, value)))
    if flag in ("--checkpoint", "--label-column"):
        return [word for item in value for word in _to_words(flag, item)]
    return [flag, *map(str, value)]


def replace_parameters(text: str, command: str) -> str:
    """Rewrite each ``name=value`` in `text` that `command` has a flag for."""

    def replace_assignment(match: re.Match[str]) -> str:
        with contextlib.suppress(ValueError, SyntaxError):
            (flag,) = get_flags(command, [match["name"]])
            value = ast.literal_eval(match["value"])
            if " " not in flag and not (isinstance(value, list) and ... in value):
                return shlex.join(_to_words(flag, value))
        return match[0]

    return _ASSIGNMENT_PATTERN.sub(replace_assignment, text)


def format_fit_command(args: Namespace, **options: object) -> str:
    """Return the fit command with the models, data and flags of `args`, and with `options`."""
    defaults = vars(create_parser().parse_args(["fit", "MODEL", "DATA"]))
    words = ["posthoc-uq", "fit", *args.models, args.data]
    for name, value in (vars(args) | options).items():
        if name not in _OMITTED_ARGUMENTS and value not in (None, defaults.get(name, value)):
            words += _to_words(f"--{name.replace('_', '-')}", value)
    return shlex.join(words)
