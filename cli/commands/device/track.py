"""The `track` command."""

import signal
import sys
import threading
from pathlib import Path
from typing import Any

import click

from siamedge.cli import options
from siamedge.cli.base import PATH, SOURCE, ApiCommand
from siamedge.cli.formatting import sanitize_text, save_json
from siamedge.runtime import defaults


@click.command(cls=ApiCommand)
@click.argument("bundle", type=PATH)
@click.argument("source", type=SOURCE)
@click.option(
    "--box",
    "boxes",
    multiple=True,
    type=options.BoxParamType(),
    help="A target in the first frame. Repeat it for several.",
)
@options.output_file("-o", "--output", help="Write the boxes here.  [default: standard output]")
@options.output_file("--video", help="Write an annotated video.")
@click.option("--jsonl", is_flag=True, help="Stream JSON Lines to standard output.")
@click.option("--show", is_flag=True, help="Show a window. Without --box, drag one in it.")
@options.recover
@click.option(
    "--confidence/--no-confidence",
    default=True,
    help="Estimate the state and the confidence. Without it, they are always 'tracking' and 1.",
)
@click.option(
    "--timeout",
    default=defaults.STREAM_TIMEOUT_SECONDS,
    type=click.FloatRange(0.1, 3600),
    help="The seconds without a frame after which a stream is reopened.",
)
@click.option(
    "--give-up",
    default=defaults.STREAM_GIVE_UP_SECONDS,
    type=click.FloatRange(0.1),
    help="The seconds without a frame after which the run fails.",
)
@options.settings
@options.run_options
@options.json_file
def track(json_file: Path | None, **arguments: Any) -> int:
    """Track targets in a video or a live source.

    SOURCE is a video, a directory of images, a camera index, csi:0 or csi:0,1920x1080@60, an RTSP or HTTP address, or
    a GStreamer pipeline.
    """
    from siamedge.runtime.io.playback import track

    stop, received_signals = threading.Event(), []

    def request_stop(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        stop.set()
        signal.signal(signal_number, signal.SIG_DFL)  # A second signal ends the process at once.

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, request_stop)
    summary = track(
        stream=sys.stdout if arguments["jsonl"] or not arguments["output"] else None, stop=stop, **arguments
    )
    save_json(json_file, summary)
    summary_parts = [
        f"{'Tracked' if summary.finished else 'Stopped early, after'} {summary.frames} frames with {summary.variant}"
    ]
    summary_parts += [f"{summary.update_ms:.2f} ms an update", f"{summary.fps:.0f} FPS in all", f"{summary.lost} lost"]
    summary_parts += [f"{summary.dropped} dropped"] * bool(summary.dropped) + [
        f"wrote {path}" for path in summary.written
    ]
    click.echo(sanitize_text("; ".join(summary_parts)), err=True)
    return 128 + received_signals[0] if received_signals and not summary.finished else 0
