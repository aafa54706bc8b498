"""The command-line interface."""

import contextlib
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from importlib import import_module

from posthoc_uq.cli.arguments import create_parser, get_flags
from posthoc_uq.cli.command_text import replace_parameters


class _Termination(BaseException):
    """Raised on SIGTERM, so that ``finally`` blocks delete their temporary files."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = create_parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), _raise_on_sigterm():
            warnings.showwarning = lambda message, *_, **__: _print_message(
                "warning", message, args.command
            )
            # The command's module imports torch, so --help must return before this line.
            return import_module(f"{__name__}.{args.command}").run_command(args) or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except _Termination:
        return 128 + signal.SIGTERM
    except Exception as error:
        if args.debug:
            raise
        _print_message("error", error, args.command)
        return 1


@contextlib.contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    def raise_termination(*_: object) -> None:
        raise _Termination

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, raise_termination)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)


def _print_message(level: str, exception: Exception | str, command: str) -> None:
    """Print one line to stderr, with the flags for the parameters that resolve `exception`."""
    text = " ".join(str(exception).split()) or type(exception).__name__
    text = replace_parameters(text, command)
    line = "".join(character if character.isprintable() else "?" for character in text)
    if flags := get_flags(command, getattr(exception, "parameters", ())):
        line += f" (Flags: {'; '.join(flags)}.)"
    print(f"posthoc-uq: {level}: {line}", file=sys.stderr)
