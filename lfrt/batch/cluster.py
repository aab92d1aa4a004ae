"""The same tasks on Ray Data, with one engine to a worker."""

import logging
import os
import pickle
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from lfrt.batch.job import BatchJob, Outcome
from lfrt.batch.tasks import Task
from lfrt.batch.worker import Worker
from lfrt.core.errors import Error, brief, require

MOST_TASKS_AT_ONCE = 8  # within which a worker overlaps reading, inference and writing
RETRIES = 3  # an input that kills every worker must not do so for ever


class _RayWorker:
    def __init__(self, job: BatchJob) -> None:
        self._job = job
        self._worker: Worker | None = None

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        return {"outcomes": pickle.dumps(self._outcomes(pickle.loads(row["tasks"])))}

    def _outcomes(self, tasks: list[Task]) -> list[Outcome] | str:
        try:
            if not self._job.ledger.is_claimed():
                raise Error(f"It does not see {self._job.ledger.folder}. Use a shared file system.")
            self._worker = self._worker or Worker(self._job)
        except Error as error:
            return str(error)
        if self._job.ledger.count_attempt(tasks[0].name) > 1 + RETRIES:  # Ray would try for ever
            cause = f"Its worker died {1 + RETRIES} times. Run it alone, without --ray."
            return [
                self._job.settled(task) or Outcome(task.name, "failed", cause) for task in tasks
            ]
        # After a worker's death, its successor finds some of these done.
        settled = {task: self._job.settled(task) for task in tasks}
        done = [
            o._replace(state="made") if o.state == "skipped" else o for o in settled.values() if o
        ]
        return [*done, *self._worker.run(task for task in tasks if not settled[task])]


def run_on_ray(
    job: BatchJob, tasks: Sequence[Task], address: str, workers: int | None
) -> Generator[Outcome, None, None]:
    if address == "local":
        raise Error(
            "--ray joins a cluster. Start one with `ray start --head`, and give its address."
        )
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray, data = (require(name, "ray", "--ray") for name in ("ray", "ray.data"))
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise Error(f"Cannot join Ray at {address} ({brief(error)}). Check the address.") from error
    try:
        yield from _outcomes(ray, data, job, tasks, workers)
    except ray.exceptions.RayError as error:
        raise Error(f"Ray failed ({brief(error)}). Run the command again to go on.") from error
    finally:
        ray.shutdown()


def _outcomes(
    ray: Any, data: Any, job: BatchJob, tasks: Sequence[Task], workers: int | None
) -> Iterator[Outcome]:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    data.DataContext.get_current().enable_progress_bars = False
    gpus = 0 if job.running.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
    # On a CPU, one engine uses all of a machine's cores.
    workers = min(len(tasks), workers or gpus or sum(node["Alive"] for node in ray.nodes()))
    count = min(len(tasks), max(4 * workers, -(-len(tasks) // MOST_TASKS_AT_ONCE)))
    rows = [{"tasks": pickle.dumps(list(tasks[start::count]))} for start in range(count)]
    results = data.from_items(rows, override_num_blocks=count).map(
        _RayWorker,
        fn_constructor_args=[job],
        compute=data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=workers),
        num_cpus=0 if gpus else 1,
        num_gpus=min(gpus, 1),
    )
    for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
        for outcomes in map(pickle.loads, batch["outcomes"]):
            if isinstance(outcomes, str):
                raise Error(f"A worker cannot start. {outcomes}")
            yield from outcomes
