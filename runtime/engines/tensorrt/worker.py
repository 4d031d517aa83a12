"""Running TensorRT's builder in a child process, where a crash is an error and its memory is returned at the end."""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from siamedge.runtime.engines.tensorrt import builder
from siamedge.runtime.errors import EngineError, summarize_error
from siamedge.runtime.inference.cache import Cache
from siamedge.runtime.progress import create_progress_bar


@dataclass(frozen=True)
class BuildOutcome:
    plan: bytes | None
    error: str
    log: bytes
    """All that the builder printed."""


def run_worker(request: builder.BuildRequest, device_index: int, cache: Cache | None, tactics_key: str) -> BuildOutcome:
    """Build `request` in a child process, which ends when this process does."""
    script = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve_request; serve_request()"
    command, pipe = [sys.executable, "-c", script, *sys.path], subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log_file,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log_file, bufsize=0) as worker,
        create_progress_bar(None, f"Building {request.path.name}", unit="s") as bar,
    ):
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):
            worker.stdin.write(pickle.dumps((request, device_index, cache, tactics_key)))
        replies: list[bytes] = []
        reader = threading.Thread(target=lambda pipe: replies.append(pipe.read()), args=[worker.stdout], daemon=True)
        reader.start()
        try:
            while reader.is_alive():
                reader.join(1)
                bar.update()
        except BaseException:
            worker.kill()
            raise
        exit_code = worker.wait()
        log_file.seek(0)
        log = log_file.read()
    if exit_code == 0:
        plan, error = pickle.loads(replies[0])
        return BuildOutcome(plan, error, log)
    last_line = log.decode(errors="replace").strip().rpartition("\n")[2][:300]
    return BuildOutcome(None, f"The builder of {request.path.name} ended with status {exit_code}: {last_line}.", log)


def _exit_with_parent() -> None:
    os.read(0, 1)  # Returns when the parent's end of the pipe closes, even after SIGKILL.
    os._exit(1)


def serve_request() -> None:
    """Run the child process: read a request from standard input, and write its outcome to standard output."""
    reply = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # NVIDIA's libraries print to standard output.
    request, device_index, cache, tactics_key = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
    builder.builder_log.setLevel(logging.DEBUG)
    from siamedge.runtime.engines.tensorrt import cuda
    from siamedge.runtime.engines.tensorrt.engine import trt

    outcome: tuple[bytes | None, str]
    try:
        cuda.CudaDevice(device_index).retain(ExitStack())
        outcome = builder.build_plan(trt, request, cache, tactics_key), ""
    except EngineError as error:
        outcome = None, str(error)
    except Exception as error:  # The bindings raise TypeError and RuntimeError where a C++ call returns null.
        logging.exception("The build raised an exception")
        outcome = None, f"TensorRT {trt.__version__} cannot build {request.path.name}: {summarize_error(error)}."
    pickle.dump(outcome, reply)
    reply.flush()
    os._exit(0)  # Destroying TensorRT's objects during interpreter shutdown can crash.
