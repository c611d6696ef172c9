"""Command-line entry point: parses `argv`, runs a command, and prints its report or error."""

import json
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from unjello.app.cli.argument_parser import COMMAND_SUMMARIES, import_command, make_command_parser, make_main_parser
from unjello.app.cli.console import print_notes, print_report, use_flag_names
from unjello.core.errors import UnjelloError


def main(argv: list[str] | None = None) -> int:
    command, command_argv = _split_command(sys.argv[1:] if argv is None else argv)
    parser = make_command_parser(command)
    args = parser.parse_args(command_argv)
    with use_flag_names(parser), _interrupt_on_termination():
        try:
            with _configure_threads(command):
                report = import_command(command).run_command(args)
        except (UnjelloError, OSError) as error:
            print_notes([str(error)])
            return 1
        except KeyboardInterrupt as interrupt:
            print_notes(["interrupted"])
            return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
        if getattr(args, "json", False):
            print(json.dumps(report))
        else:
            print_report(report)
    return 0


def _split_command(argv: list[str]) -> tuple[str, list[str]]:
    """Return the command's name and its arguments. The default command is `view`."""
    first = argv[0] if argv else ""
    if first in COMMAND_SUMMARIES:
        return first, argv[1:]
    if first in ("-h", "--help", "--version") or (first.isalpha() and not Path(first).exists()):
        make_main_parser().parse_args(argv)  # exits with the help, the version or an "invalid choice" error
    return "view", argv


def _configure_threads(command: str) -> AbstractContextManager[None]:
    if command == "train":  # it runs no scheduler, and a training server may lack threadpoolctl
        return nullcontext()
    from unjello.pipeline.runtime import configure_runtime

    return configure_runtime()


@contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Raise KeyboardInterrupt(signal number) on SIGTERM and SIGHUP, so that they clean up as Ctrl+C does."""

    def raise_interrupt(signal_number: int, _frame: object) -> None:
        raise KeyboardInterrupt(signal_number)

    with ExitStack() as restore_stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal.Signals:
                if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:  # not nohup
                    restore_stack.callback(signal.signal, number, signal.signal(number, raise_interrupt))
        yield
