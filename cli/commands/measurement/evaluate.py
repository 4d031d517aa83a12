"""The `evaluate` command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from siamedge.cli import options
from siamedge.cli.base import OUTPUT_DIRECTORY, OUTPUT_FILE, PATH, ApiCommand, DerivedOption
from siamedge.cli.formatting import print_line, sanitize_text, save_json
from siamedge.runtime import defaults
from siamedge.runtime.errors import InputError, describe_missing_package


def _is_comparison(arguments: Mapping[str, Any]) -> bool:
    """One bundle gets a row for each sequence. Anything else gets a row for each tracker."""
    from siamedge.benchmarks.leaderboard.sources import is_result_directory

    trackers = arguments["trackers"]
    return bool(len(trackers) > 1 or arguments["kcf"] or is_result_directory(trackers[0]))


def _derive_output(arguments: Mapping[str, Any]) -> Path:
    if _is_comparison(arguments):
        return defaults.get_comparison_directory(arguments["data"])
    return defaults.get_results_directory(arguments["trackers"][0], arguments["data"])


def _derive_report(arguments: Mapping[str, Any]) -> Path | None:
    return arguments["output"] / "report.html" if _is_comparison(arguments) and not arguments["no_report"] else None


@click.command(cls=ApiCommand)
@click.argument("trackers", type=PATH, nargs=-1, required=True)
@click.argument("data", type=PATH)
@click.option(
    "-o",
    "--output",
    cls=DerivedOption,
    derive_default=_derive_output,
    type=OUTPUT_DIRECTORY,
    metavar="DIR",
    help="Write result files for the toolkits here.  [default: results/BUNDLE/DATA, or results/comparison/DATA]",
)
@click.option(
    "--report",
    cls=DerivedOption,
    derive_default=_derive_report,
    type=OUTPUT_FILE,
    metavar="FILE",
    help="The HTML report to write.  [default: DIR/report.html for a comparison, and none for one bundle]",
)
@click.option("--no-report", is_flag=True, help="Write no HTML report, which needs the export extra.")
@click.option("--name", "names", multiple=True, help="A tracker's name. Give one for each, in order.")
@click.option(
    "--kcf/--no-kcf", default=None, help="Also run OpenCV's KCF.  [default: in a comparison, if OpenCV has it]"
)
@click.option("--format", metavar="NAME", help="The format of DATA's annotations.  [default: detected]")
@click.option("--track", type=int, metavar="ID", help="The target in a CVAT or MOTChallenge file that has several.")
@click.option("--resets/--no-resets", default=True, help="Also run VOT's protocol, for accuracy, robustness and EAO.")
@click.option(
    "--eao-range",
    nargs=2,
    type=int,
    help="The sequence lengths that EAO averages over.  [default: the VOT year's, or else 100 356]",
)
@click.option(
    "--jobs", default=defaults.EVALUATION_JOBS, type=click.IntRange(1, 1024), help="The number of worker processes."
)
@click.option("--scheduler", metavar="ADDRESS", help="A Dask scheduler whose workers track the sequences.")
@options.settings
@options.recover
@options.run_options
@options.json_file
def evaluate(json_file: Path | None, report: Path | None, no_report: bool, **arguments: Any) -> None:
    """Score one or more trackers on a dataset, with the OTB, LaSOT, GOT-10k and VOT metrics.

    Each of TRACKERS is a bundle, or a directory of another tracker's result files.
    """
    from siamedge.benchmarks.evaluate import evaluate
    from siamedge.benchmarks.leaderboard.compare import compare_trackers
    from siamedge.benchmarks.leaderboard.result import LeaderboardEntry, rank_entries
    from siamedge.benchmarks.leaderboard.sources import open_sources
    from siamedge.cli.tables.evaluation import print_evaluation, print_leaderboard

    if report and no_report:
        raise click.UsageError("--report cannot be combined with --no-report.")
    if report:
        try:
            from siamedge.pipeline.report.leaderboard import write_report
        except ModuleNotFoundError as error:
            hint = describe_missing_package(error, "export")
            raise InputError(f"Cannot write the report: {hint} Or give --no-report.") from error
    if _is_comparison(arguments):
        leaderboard = compare_trackers(**arguments, allow_partial=True)
        save_json(json_file, leaderboard)
        print_leaderboard(leaderboard)
    else:
        del arguments["kcf"]
        ((name, bundle),) = open_sources(arguments.pop("trackers"), arguments.pop("names")).items()
        result = evaluate(bundle, **arguments, allow_partial=True)
        save_json(json_file, result)
        print_evaluation(result)
        entry = LeaderboardEntry(name=name, kind="bundle", result=result)
        leaderboard = rank_entries([entry], settings=arguments["settings"])
    for message in leaderboard.errors:
        click.echo(sanitize_text(message), err=True)
    if report:
        write_report(leaderboard, report, arguments["data"].resolve().name)
        print_line(f"The report is {report}")
    if leaderboard.partial:
        raise InputError(f"The totals are partial. {leaderboard.errors[0]}")
