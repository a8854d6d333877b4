"""Run a study, or a run that needs Ray, in a process of its own.

Ray and Tune take over a process's signals, read settings only as they are imported, and end with `ray.shutdown`.
In a child they can do all that, while the caller's process and its own Ray stay as they were.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from grlora.errors import DivergedError, InputError, explain

ERRORS = {kind.__name__: kind for kind in (InputError, DivergedError, OSError)}


def in_child(request: Mapping[str, Any], listener: Any) -> dict[str, Any]:
    """Carry out `request` there, and pass its lines and progress to `listener`. Returns its ending.

    `request` holds the `kind` (run or study), the `arguments` of its function in `requests`, and the `placement`.
    """
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(each) for each in sys.path)}  # noqa: PTH100
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as child:
        assert child.stdin and child.stdout
        try:
            print(json.dumps(request), file=child.stdin, flush=True)
            for kind, *values in map(json.loads, child.stdout):
                if kind == "ending":
                    return dict(values[0])
                if kind in ERRORS:
                    raise ERRORS[kind](values[0])
                getattr(listener, kind)(*values)
        except KeyboardInterrupt:
            child.communicate()  # This closes its input, at which it records what it has and stops.
            raise
    raise ChildProcessError(f"The study's process ended with status {child.returncode}. Its traceback is above.")


class _Sender:
    """A listener that writes to the parent. Anything else that is printed goes to standard error."""

    def __init__(self) -> None:
        self._stream = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def send(self, *message: Any) -> None:
        with suppress(BrokenPipeError):
            print(json.dumps(message), file=self._stream, flush=True)

    def say(self, line: str) -> None:
        self.send("say", line)

    def progress(self, done: float, total: float, running: dict[str, float]) -> None:
        self.send("progress", done, total, running)


def _stop_with_parent(is_done: Callable[[], bool]) -> None:
    os.read(0, 1)  # It returns when the parent closes the pipe, or dies.
    if not is_done():
        os.kill(os.getpid(), signal.SIGINT)


def _carry_out(request: Mapping[str, Any], sender: _Sender) -> dict[str, Any]:
    from grlora.cluster.allocation import Placement
    from grlora.study.requests import request_run, request_study
    from grlora.study.runner import run_once, run_study

    placement = Placement(**request["placement"])
    if request["kind"] == "run":
        return {"result": run_once(request_run(*request["arguments"]), placement, sender).outcome}
    definition, output = request_study(*request["arguments"])
    ending = run_study(definition, output, placement, sender)
    return {"output": output, "answer": ending.outcome.answer, "failures": ending.failures}


def _main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    request, sender, done = json.loads(sys.stdin.readline()), _Sender(), threading.Event()
    threading.Thread(target=_stop_with_parent, args=(done.is_set,), daemon=True).start()
    try:
        message: tuple[str, Any] = "ending", _carry_out(request, sender)
    except KeyboardInterrupt:
        return
    except tuple(ERRORS.values()) as error:
        name = next(name for name, kind in ERRORS.items() if isinstance(error, kind))
        message = name, str(error) if isinstance(error, InputError) else explain(error)
    finally:
        done.set()
    sender.send(*message)


if __name__ == "__main__":
    _main()
