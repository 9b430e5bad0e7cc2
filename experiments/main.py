"""The entry point: run one command through absl, and turn errors into a message and a status."""

# Imported on first use, so that the signal handlers are installed as early as possible.
__lazy_modules__ = ["absl", "importlib.metadata", "brainpace.io.console", f"{__package__}.flags"]

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from absl import app, flags, logging

from brainpace.errors import InputError, JobError, NumericalError, format_as_flags, require
from brainpace.io.console import format_messages, print_status
from brainpace.runtime.allocator import skip_collection_at_exit
from brainpace.runtime.signals import INTERRUPTED_STATUS, handle_stop_signals

from .flags import COMMANDS, define_command_flags, parse_command_flags

_HELP_FLAGS = {"--help", "-h"}
_STOP_MESSAGE = "stopped. The same command resumes the run."
_BROKEN_PIPE_STATUS = 141


def _format_help(command: str | None) -> str:
    if command in COMMANDS:
        flag_values, (description, _, required, _) = flags.FlagValues(), COMMANDS[command]
        define_command_flags(command, flag_values)
        usage = " ".join([command, *(f"--{name} {name.upper()}" for name in required)])
        return f"usage: brainpace {usage} [flags]\n\n{description}\n{flag_values.get_help()}"
    lines = [f"  {name:<9}{each.description}" for name, each in COMMANDS.items()]
    return "\n".join(
        [
            "usage: brainpace COMMAND [flags]\n",
            "Does curriculum or self-paced learning help on your brain scans?\n",
            *lines,
            "\nbrainpace COMMAND --help lists its flags, and --version prints the version.",
            "Every command takes --flagfile FILE, with one --flag=value on each line.",
        ]
    )


def _parse_arguments(argv: list[str]) -> tuple[str, flags.FlagValues]:
    """The flags parser for `app.run`. Each command has a registry of its own."""
    flags.FLAGS.mark_as_parsed()
    command = argv[1] if len(argv) > 1 else ""
    if command == "--version" or _HELP_FLAGS.intersection(argv):
        is_version = command == "--version"
        print(
            f"brainpace {version('brainpace')}" if is_version else _format_help(command), flush=True
        )
        sys.exit(0)
    require(command in COMMANDS, f"expected a command; got {command!r}.\n\n{_format_help(None)}")
    return command, parse_command_flags(command, argv[2:])


def _run_command(parsed: tuple[str, flags.FlagValues]) -> None:
    command, flag_values = parsed
    logging.set_verbosity(logging.WARNING)  # Orbax logs every checkpoint at absl's default level.
    with format_messages(format_as_flags):
        import_module(f".{command}", __package__).run_command(flag_values)


def _report_error(message: object, status: int) -> int:
    print_status(format_as_flags(f"brainpace: {message}"))
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: The arguments after the program name; `sys.argv[1:]` by default. With the
            default, SIGINT and SIGTERM end the process, and this function does not return.

    Returns:
        The exit status.
    """
    if argv is None:
        skip_collection_at_exit()
    arguments = ["brainpace", *(sys.argv[1:] if argv is None else argv)]
    try:
        with handle_stop_signals(f"brainpace: {_STOP_MESSAGE}" if argv is None else None):
            app.run(_run_command, arguments, flags_parser=_parse_arguments)
    except SystemExit as exit_request:
        if exit_request.code:
            raise
    except (InputError, flags.Error, UnicodeDecodeError) as error:
        return _report_error(error, 2)
    except (NumericalError, JobError) as error:
        return _report_error(f"{error}\nFinished jobs are kept.", 1)
    except BrokenPipeError:  # As in `brainpace --help | head`. The flush at exit must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except OSError as error:
        return _report_error(
            f"{error}\nFinished jobs are kept. The same command resumes the run.", 1
        )
    except KeyboardInterrupt:
        return _report_error(_STOP_MESSAGE, INTERRUPTED_STATUS)
    return 0


if __name__ == "__main__":
    sys.exit(main())
