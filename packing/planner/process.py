"""Running the planner in a process of its own, since it needs a fake process group and patches torch."""

import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from packing.compat.lookup import MissingPrivateName
from packing.core.errors import PackingError, brief


class TraceError(PackingError):
    """The planner cannot trace this step, though the step itself may well run. The message is the reason."""

    def explain(self) -> str:
        """Return whole sentences for the user."""
        return f"Could not estimate memory: {str(self).rstrip().removesuffix('.')}."


@contextmanager
def planner() -> Iterator[Callable[..., Any]]:
    """Start the process. Yield a function to call once, with a "module:function" to run there and its arguments.

    The call raises a `PackingError` for bad settings, and a `TraceError` for any other failure.
    """
    python_path = os.pathsep.join(folder or "." for folder in sys.path)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": python_path}
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        result_file = Path(folder, "result")
        command = [sys.executable, "-m", __name__, str(result_file)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment) as process:

            def call(function: str, *arguments: Any) -> Any:
                try:
                    request = pickle.dumps((function, arguments))
                except (pickle.PicklingError, AttributeError, TypeError) as error:  # such as a user's own objective
                    raise TraceError(f"The step cannot be sent to the planner's process: {brief(error)}") from error
                process.communicate(request)
                if not result_file.exists():
                    log_tail = Path(log.name).read_text(errors="replace")[-300:]
                    raise TraceError(f"The planner's process ended with status {process.returncode}: {log_tail}")
                result = pickle.loads(result_file.read_bytes())
                if isinstance(result, PackingError):
                    raise result
                return result

            try:
                yield call
            finally:
                process.kill()


def serve(result_file: Path) -> None:
    """In the planner's process: run the request on stdin, and write its result or its error."""
    try:
        function, arguments = pickle.load(sys.stdin.buffer)
        result = pkgutil.resolve_name(function)(*arguments)
    except MissingPrivateName as error:
        result = TraceError(str(error))
    except PackingError as error:
        result = error
    except Exception as error:  # a model may do anything
        result = _as_trace_error(error)
    result_file.write_bytes(pickle.dumps(result))


def _as_trace_error(error: Exception) -> TraceError:
    """Name the last line outside torch, which is usually the model's line that reads a value."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "/torch/" not in frame.filename), frames[-1])
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    reason = TraceError(f"The step cannot be traced without weights: {type(error).__name__} at {place}: {brief(error)}")
    reason.add_note("".join(traceback.format_exception(error)))
    return reason


if __name__ == "__main__":
    from packing.planner import process  # so that errors are pickled under the module's name

    process.serve(Path(sys.argv[1]))
