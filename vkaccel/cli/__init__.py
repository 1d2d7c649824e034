"""The `vkaccel` command."""

import sys
from collections.abc import Sequence

import typer

from vkaccel.cli.commands import app
from vkaccel.cli.report import printable
from vkaccel.errors import Error


def main(arguments: Sequence[str] | None = None) -> int:
    """A user's mistake is one line on stderr and a status other than 0."""
    given = sys.argv[1:] if arguments is None else list(arguments)
    try:
        return int(app(given or ["--help"], prog_name="vkaccel", standalone_mode=False) or 0)
    except Error as error:
        status, message = 1, f"{type(error).__name__}: {error}"
    except OSError as error:  # a timeout, or output that cannot be written
        status, message = 1, str(error)
    except MemoryError:
        status, message = 1, "the host is out of memory"
    except typer.TyperException as error:
        status, message = 2, f"{error.format_message()} (see `vkaccel --help`)"
    print(f"vkaccel: {printable(message)}", file=sys.stderr)
    return status
