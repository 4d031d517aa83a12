"""The `siamedge` command."""

import logging
import os
import signal
import sys
import traceback
from typing import NoReturn

import click

from siamedge import __version__
from siamedge.cli.commands import list_commands
from siamedge.cli.formatting import sanitize_text
from siamedge.runtime.errors import SiamEdgeError, describe_missing_package, summarize_error

EXIT_BAD_INPUT = 2
# Not 1, which would tell CI that the tracker has regressed.
EXIT_INTERNAL_ERROR = 70


@click.group(
    commands=list_commands(),
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__)
@click.option("-q", "--quiet", is_flag=True, help="Print no progress.")
def cli(quiet: bool) -> None:
    """From a Siamese tracker's checkpoint to a fast, verified bundle."""
    log = logging.getLogger("siamedge")
    log.handlers, log.propagate = [_StderrLogHandler()], False
    log.setLevel(logging.WARNING if quiet else logging.INFO)


class _StderrLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(sanitize_text(record.getMessage()), err=True)


def _exit_with_error(message: str) -> NoReturn:
    click.echo(f"Error: {sanitize_text(message)}", err=True)
    sys.exit(EXIT_BAD_INPUT)


def main() -> None:
    """Run the command line, and exit. An expected error is printed as one line, with exit code 2."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that temporary files are removed.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # Our errors give the cause. Only the command line sets this.
    try:
        sys.exit(cli.main(prog_name="siamedge", standalone_mode=False))
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except click.UsageError as error:
        if len(sys.argv) == 1:
            click.echo(cli.get_help(click.Context(cli, info_name="siamedge")))
            sys.exit(EXIT_BAD_INPUT)
        _exit_with_error(
            f"{error.format_message()} See '{error.ctx.command_path if error.ctx else 'siamedge'} --help'."
        )
    except SiamEdgeError as error:
        _exit_with_error(str(error))
    except ModuleNotFoundError as error:
        _exit_with_error(
            describe_missing_package(error, {"cv2": "cpu", "accelerate": "train"}.get(str(error.name), "export"))
        )
    except OSError as error:
        _exit_with_error(f"{summarize_error(error)}. Check the path, its permissions and the free space.")
    except Exception:
        traceback.print_exc()
        sys.exit(EXIT_INTERNAL_ERROR)
    finally:
        try:
            sys.stdout.flush()
        except BrokenPipeError:  # Python would report it again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
