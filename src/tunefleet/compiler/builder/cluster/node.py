"""One job, in one of Ray's workers."""

import pickle
from functools import cache

import ray

from tunefleet.compiler.builder.jobs import JobError
from tunefleet.compiler.builder.workers import LocalExecutor
from tunefleet.core.errors import TunefleetError, last_line


@cache
def _executor() -> LocalExecutor:
    """It ends with this process, however that ends."""
    return LocalExecutor(1)


def work_on(job: bytes, deadline_s: float) -> tuple[bytes, str | None, tuple[str, str] | None]:
    """The answer, or the job's error, or this node's id and what is wrong with it."""
    try:
        return pickle.dumps(_executor().submit(pickle.loads(job), deadline_s).result()), None, None
    except JobError as error:
        return b"", str(error), None
    except (TunefleetError, OSError) as error:
        return b"", None, (ray.get_runtime_context().get_node_id(), last_line(error))
