"""Each tenant's unfinished jobs, counted from inside the transaction that adds one.

Writes that overlap share a commit, so a count that waited for the commit would let all of them past the limit.
Counting rows would hold the one writer for as long as the tenant's backlog is.
"""

from collections import defaultdict

from pinfold.protocols.problems import Problem
from pinfold.store import jobs
from pinfold.store.db import Db
from pinfold.store.jobs import JobRecord


class JobCount:
    """`reserve` runs on the store's thread and the rest on the event loop. Each step is one operation on a set."""

    def __init__(self) -> None:
        #: Job ids, by tenant.
        self._unfinished: defaultdict[str, set[str]] = defaultdict(set)
        #: Those of them whose transaction is still open, or was rolled back.
        self._uncommitted: defaultdict[str, set[str]] = defaultdict(set)

    def reserve(self, db: Db, job: JobRecord, most: int) -> None:
        """Count a new job. Raise Problem if the tenant has `most` already."""
        unfinished = self._unfinished[job.tenant]
        if len(unfinished) >= most:
            self._forget_rolled_back(db, job.tenant)
        if len(unfinished) >= most:
            detail = (
                f"The tenant has {most} unfinished jobs, which is its limit. Retry when some have finished."
            )
            raise Problem(429, "queue_full", detail, retry_after=1)
        unfinished.add(job.id)
        self._uncommitted[job.tenant].add(job.id)

    def _forget_rolled_back(self, db: Db, tenant: str) -> None:
        for job_id in self._uncommitted[tenant].copy():
            try:
                jobs.get(db, tenant, job_id)
            except Problem:
                self._unfinished[tenant].discard(job_id)
                self._uncommitted[tenant].discard(job_id)

    def begun(self, job: JobRecord) -> None:
        self._unfinished[job.tenant].add(job.id)
        self._uncommitted[job.tenant].discard(job.id)

    def finished(self, job: JobRecord) -> None:
        self._unfinished[job.tenant].discard(job.id)
