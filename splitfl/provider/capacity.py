"""Whether there is room for a job beside the others: on the disk, within the quotas, and on the GPUs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.core.sizes import size_text
from splitfl.provider.jobs import Job
from splitfl.provider.policy import Policy
from splitfl.provider.worker import Worker

# For each tenant.
MAX_KEPT_JOBS = 1000


def check_disk(job: Job, kept: Iterable[Job], policy: Policy, out: Path) -> None:
    others = [other for other in kept if other.id != job.id]
    own = [other for other in others if other.tenant == job.tenant]
    if len(own) >= MAX_KEPT_JOBS:
        raise InputError(f"{job.tenant} has the limit of {MAX_KEPT_JOBS:,} jobs; delete some")
    for limit, counted in ((policy.tenant(job.tenant).disk, own), (policy.limits.disk, others)):
        if not limit:
            continue
        used = sum(one.reserved_disk(out) for one in counted)
        if used + job.needs.disk > limit:
            raise InputError(
                f"the job needs {size_text(job.needs.disk)} of disk, and {size_text(max(0, limit - used))} are left"
                " within the limit; delete a job, or lower train.keep_checkpoints"
            )


def obstacle(worker: Worker, running: Sequence[Worker], policy: Policy) -> str | None:
    """Why it has to wait for some of those that are running, if it has to."""
    tenant = worker.job.tenant
    own = [other for other in running if other.job.tenant == tenant]
    for whose, limits, others in ((tenant, policy.tenant(tenant), own), ("the provider", policy.overall, running)):
        if limits.jobs and len(others) >= limits.jobs:
            return f"{whose} has its limit of {limits.jobs} jobs running"
        if limits.memory and others:
            left = max(0, limits.memory - sum(one.memory for one in others))
            if worker.memory > left:
                return f"it needs {size_text(worker.memory)} of memory, and {whose} has {size_text(left)} free"
    if policy.runner.kind != "kubernetes" and len(free_gpus(worker.job, running, policy)) < worker.job.needs.devices:
        return "the provider's devices are in use" if running else "the provider has no devices that it fits"
    return None


def free_gpus(job: Job, running: Sequence[Worker], policy: Policy) -> list[str]:
    """As many as the job needs, if there are so many, of those that it fits."""
    taken = {gpu for other in running for gpu in other.gpus}
    fitting = [gpu for gpu in policy.gpus if job.needs.gpu_memory <= policy.memory_of(gpu)]
    return [gpu for gpu in fitting if gpu not in taken][: job.needs.devices]
