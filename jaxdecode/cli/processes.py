"""Runs jobs in other processes, so that one that crashes or hangs harms no other."""

import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from jaxdecode.bench.output import one_line

Job = TypeVar("Job", bound=Callable[[], Any])


class Failure(str):
    """Stands for a job's result, and says why there is none."""


def each(jobs: Iterable[Job], processes: int, seconds: float) -> Iterator[tuple[Job, Any]]:
    """Starts the jobs in order, and yields each with its result or `Failure` as it ends."""
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def run(job: Job) -> tuple[Job, Any]:
        try:
            worker = idle.get_nowait()
        except queue.Empty:
            worker = _Worker()
        result = worker.run(job, seconds)
        if isinstance(result, Failure):
            worker.stop()  # After a CUDA fault, every later call in that process would fail too.
        else:
            idle.put(worker)
        return job, result

    threads = ThreadPoolExecutor(processes)
    try:
        for future in as_completed([threads.submit(run, job) for job in jobs]):
            yield future.result()
    finally:
        threads.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().stop()


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # Neither JAX nor CUDA survives a fork.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def run(self, job: Callable[[], Any], seconds: float) -> Any:
        try:
            self._pipe.send(job)
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            return Failure(f"HUNG: stopped after {seconds:g} s")
        except (EOFError, OSError):
            self._process.join()
            status = self._process.exitcode or 0
            why = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Failure(f"CRASHED: {why}")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, with no traceback.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or each takes 75% of a GPU's memory.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while True:
        try:
            job = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(job())
        except Exception as error:
            pipe.send(Failure(f"FAILED: {one_line(error)}"))


def _end_with_parent() -> None:
    """Or a job that hangs would keep its GPU's memory for good."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
