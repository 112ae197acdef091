"""The planner's own process: it needs a fake process group, and patches torch."""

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

from packing.core.errors import PackingError, brief


class TraceError(PackingError):
    """The model does not run on tensors without values."""


@contextmanager
def planner() -> Iterator[Callable[..., Any]]:
    """Gives a function to be called once, with a "module:function" and its arguments."""
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(each or "." for each in sys.path)}
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        answer = Path(folder, "answer")
        command = [sys.executable, "-m", __name__, str(answer)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env) as process:

            def call(function: str, *arguments: Any) -> Any:
                process.communicate(pickle.dumps((function, arguments)))
                if not answer.exists():
                    tail = Path(log.name).read_text(errors="replace")[-300:]
                    raise TraceError(f"The planner's process ended with status {process.returncode}: {tail}")
                result = pickle.loads(answer.read_bytes())
                if isinstance(result, PackingError):
                    raise result
                return result

            try:
                yield call
            finally:
                process.kill()


def _serve(answer: Path) -> None:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        result = pkgutil.resolve_name(function)(*arguments)
    except PackingError as error:
        result = error
    except Exception as error:  # a model may do anything
        place = traceback.extract_tb(error.__traceback__)
        frame = next((each for each in reversed(place) if "/torch/" not in each.filename), place[-1])
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        result = TraceError(
            f"The step cannot be traced without weights: {type(error).__name__} at {where}: {brief(error)}"
        )
        result.add_note(traceback.format_exc())
    answer.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    from packing.planner import process  # so that errors are pickled under the module's name

    process._serve(Path(sys.argv[1]))
