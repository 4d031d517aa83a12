"""The `doctor` command."""

from pathlib import Path

import click

from siamedge.cli import options
from siamedge.cli.base import ApiCommand
from siamedge.cli.formatting import print_line, save_json
from siamedge.runtime.errors import EngineError

EXIT_SELF_TEST_FAILED = 1


@click.command(cls=ApiCommand)
@click.option("--self-test", is_flag=True, help="Also build and run tiny TensorRT engines. Exits 1 if one fails.")
@options.json_file
def doctor(self_test: bool, json_file: Path | None) -> None:
    """Report this machine's setup, with fixes. Attach the --json file to a bug report."""
    from siamedge.runtime.system.doctor import Diagnostic, diagnose_tensorrt_operators, run_diagnostics

    def print_diagnostics(diagnostics: list[Diagnostic]) -> None:
        width = max(len(diagnostic.name) for diagnostic in diagnostics) + 1
        for diagnostic in diagnostics:
            print_line(f"{diagnostic.name:<{width}} {diagnostic.value}")
            if diagnostic.fix:
                print_line(f"{'':<{width}} Fix: {diagnostic.fix}")

    diagnostics, self_test_diagnostics = run_diagnostics(), []
    print_diagnostics(diagnostics)
    try:
        if self_test:
            self_test_diagnostics = diagnose_tensorrt_operators()
            print_diagnostics(self_test_diagnostics)
    except EngineError as error:
        self_test_diagnostics = [Diagnostic(name="Self-test", value=f"cannot run: {error}")]
        raise
    finally:
        save_json(json_file, diagnostics + self_test_diagnostics)
    if any(diagnostic.fix for diagnostic in self_test_diagnostics):
        click.get_current_context().exit(EXIT_SELF_TEST_FAILED)
