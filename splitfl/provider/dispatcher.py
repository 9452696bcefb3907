"""Which jobs run. A job's backbones are started when its owners ask for them, and there is room.

So a crash of a job, a restart of the service and an owner that has gone need no rule each: an owner that still wants
its job keeps dialling. Any thread may call these methods. They raise `InputError` with words for the tenant.
"""

import logging
import re
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from splitfl.core import prometheus
from splitfl.core.errors import InputError, SplitflError
from splitfl.core.sizes import size_text
from splitfl.job.names import OWNER_NAME, PROVIDER
from splitfl.job.topology import topology_of
from splitfl.launch.child import Restarts
from splitfl.provider import capacity, devices, failures
from splitfl.provider.failures import Action
from splitfl.provider.jobs import Job, State
from splitfl.provider.policy import Policy
from splitfl.provider.runners import Runner, RunnerError, memory_limit
from splitfl.provider.sealed_storage import SealedStorage
from splitfl.provider.storage import Storage
from splitfl.provider.worker import Worker, remove_leftovers
from splitfl.runs.checkpoints.store import Store
from splitfl.transport.provider_client import UNLISTED_FOLDER
from splitfl.transport.wire import splitfl_pb2 as pb

# For each tenant.
MAX_WORKERS = 64
_SAVE_SECONDS = 5.0
# Between two starts, while the hub or the cluster is out.
_RETRY_SECONDS = 15.0
_STATES = ("idle", "waiting", "running", "serving", "stopped", "ended", "failed")

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, storage: Storage, policy: Policy, runner: Runner) -> None:
        self._storage, self._policy, self._runner = storage, policy, runner
        self._lock = threading.RLock()
        remove_leftovers(storage.work)
        self._jobs = {job.id: job for job in storage.kept()}
        # By job and session, in the order in which they were asked for. Those that were running keep their places.
        self._workers: dict[tuple[str, str], Worker] = {}
        for job in self._jobs.values():
            if job.has_a_place:
                self._add_worker(job, "", ())
        # Why each has failed, the latest last.
        self._failed_sessions: dict[str, str] = {}
        # The jobs whose records on disk are out of date.
        self._unsaved: set[str] = set()
        self._ticked = self._saved = time.monotonic()

    def submit(self, tenant: str, submission: pb.Submission, model_files: Mapping[str, str] | None = None) -> pb.Job:
        name = submission.job.removeprefix(f"{tenant}/")
        if not re.fullmatch(OWNER_NAME, name, re.ASCII):
            raise InputError("a job's name should be up to 40 letters, digits, - and _")
        with self._lock:
            earlier = self._jobs.get(f"{tenant}/{name}")
        if earlier and submission.model == UNLISTED_FOLDER and submission.run_id:  # A run goes on with its model.
            submission.model = pb.Submission.FromString(bytes.fromhex(earlier.submission)).model or UNLISTED_FOLDER
        config, needs = self._storage.admit(tenant, name, submission, model_files or {})
        # The run gets its id once it has begun, and is then still the same job.
        run_id = submission.run_id
        submission.run_id = ""
        text = submission.SerializeToString(deterministic=True).hex()
        topology = topology_of(config)
        backbones, owners = list(topology.at_site(PROVIDER)), list(topology.owners)
        job = Job(tenant=tenant, name=name, submission=text, needs=needs, backbones=backbones, owners=owners)
        with self._lock:
            capacity.check_disk(job, self._jobs.values(), self._policy, self._storage.out)
            if earlier := self._jobs.get(job.id):
                self._check_same_run(earlier, job, run_id)
                worker = self._workers.get((job.id, ""))
                if worker and worker.links and earlier.submission != text:
                    raise InputError(f"the job {job.id} is running with other settings; stop it first")
                job.seconds, job.bytes = earlier.seconds, earlier.bytes
                job.has_a_place = bool(worker and worker.links)
                if worker and not worker.links:
                    self._end(worker)
            self._storage.save(job)
            for worker in self._of(job):
                worker.job = job
            self._jobs[job.id] = job
            log.info("%s: submitted.", job.id)
            told = self._describe(job)
        told.reason = devices.substitution(submission, config)
        return told

    def unlock(self, job_id: str, key: bytes, is_submitted: bool) -> None:
        """Of a sealed job, nothing but its usage and its state is known until an owner brings its key."""
        assert isinstance(self._storage, SealedStorage)
        with self._lock:
            known = self._jobs.get(job_id)
            if self._storage.is_unlocked(job_id) or not (known or is_submitted):
                return
            job = self._storage.unlock(job_id, key)
            self._jobs.pop(job_id, None)
            self._unsaved.discard(job_id)
            if job:
                state = known.state if known else job.state
                self._jobs[job_id] = job.model_copy(update={"state": state, "has_a_place": False})

    def discard_if_refused(self, job_id: str) -> None:
        """After a submission to an attested service."""
        assert isinstance(self._storage, SealedStorage)
        with self._lock:
            if job_id not in self._jobs:
                self._storage.discard(job_id)

    def find(self, tenant: str, name: str, as_guest: bool = False) -> Job:
        """Another tenant's job is as absent as one that does not exist, but to a guest: one of its owners."""
        with self._lock:
            job = self._jobs.get(name if "/" in name else f"{tenant}/{name}")
        if not (job and (job.tenant == tenant or (as_guest and tenant in job.owners))):
            raise InputError(f"{tenant} has no job {name:.100}")
        return job

    def demand(self, job: Job, session: str, owners: Sequence[str]) -> Worker:
        """A session serves those `owners`."""
        with self._lock:
            job = self.find(job.tenant, job.name)  # It may have been deleted, or submitted anew, meanwhile.
            if not session and job.state == "failed":
                raise InputError(f"the job {job.id} has failed: {job.reason}")
            if not session and job.state != "open":
                raise Closed(f"the job {job.id} has {job.state}; splitfl launch --provider continues it")
            if (job.id, session) not in self._workers:
                self._check_new_worker(job, session, owners)
                self._add_worker(job, session, owners or job.owners)
            worker = self._workers[job.id, session]
            worker.demanded = time.monotonic()
            return worker

    def describe(self, job: Job, session: str = "") -> pb.Job:
        with self._lock:
            return self._describe(job, session)

    def of_tenant(self, tenant: str) -> list[pb.Job]:
        with self._lock:
            return [self._describe(job) for job in self._jobs.values() if job.tenant == tenant]

    def stop(self, job: Job) -> None:
        """A job that is training saves first, and its owner's processes end with it. Its sessions end too."""
        with self._lock:
            self._close(job, "stopped")
            for worker in self._of(job):
                if worker.session:
                    self._fail(worker, "its job was stopped")
                elif worker.running and worker.links:
                    worker.running.stop()
                else:
                    self._end(worker)

    def delete(self, job: Job) -> None:
        with self._lock:
            for worker in self._of(job):
                self._end(worker)
            self._storage.delete(job)
            self._jobs.pop(job.id, None)
            self._unsaved.discard(job.id)
            log.info("%s: deleted.", job.id)

    def tick(self, tenants: Collection[str]) -> None:
        """`tenants` are those that are not revoked."""
        with self._lock:
            now, before = time.monotonic(), self._ticked
            self._ticked = now
            saves = now - self._saved > _SAVE_SECONDS
            for worker in list(self._workers.values()):
                if worker.is_running:
                    worker.job.seconds += now - before
                try:
                    if worker.job.tenant not in tenants:
                        self._end(worker)
                    elif worker.running:
                        self._watch(worker, now)
                    else:
                        self._start_if_there_is_room(worker, now)
                    if saves:
                        self._save(worker.job)
                except Exception as error:  # One job's trouble must not end the service.
                    log.warning("%s: %s", worker.job.id, error)
            if saves:
                self._saved = now
                self._save_again()
            if int(now) != int(before):
                self._publish(tenants)

    def close(self) -> None:
        """Without a save, so that the owners wait for the service and do not stop."""
        with self._lock:
            for worker in self._workers.values():
                try:
                    worker.end()
                except RunnerError as error:  # The service ends it when it starts again.
                    log.warning("%s: %s", worker.job.id, error)
                self._save(worker.job)
            self._save_again()

    def _save(self, job: Job) -> None:
        """A job goes on, stops or ends on a full disk too. Its record follows once there is room."""
        if job.id not in self._jobs:  # It has been deleted meanwhile.
            return
        try:
            self._storage.save(job)
            self._unsaved.discard(job.id)
        except OSError as error:
            if job.id not in self._unsaved:
                log.warning("%s: cannot write its record: %s. The service keeps trying.", job.id, error.strerror)
            self._unsaved.add(job.id)

    def _save_again(self) -> None:
        for name in list(self._unsaved):
            self._save(self._jobs[name])

    def _describe(self, job: Job, session: str = "") -> pb.Job:
        return job.as_told(self._storage.out, *self._state(job, session), bool(self._policy.tenant(job.tenant).export))

    def _publish(self, tenants: Collection[str]) -> None:
        for tenant in {*tenants, *(job.tenant for job in self._jobs.values())}:
            own = [job for job in self._jobs.values() if job.tenant == tenant]
            counts = Counter(self._state(job)[0] for job in own)
            for state in _STATES:
                prometheus.JOBS.labels(tenant, state).set(counts[state])
            prometheus.JOB_SECONDS.labels(tenant).set(sum(job.seconds for job in own))
            prometheus.JOB_BYTES.labels(tenant).set(sum(job.bytes for job in own))

    def _state(self, job: Job, session: str = "") -> tuple[str, str]:
        """And the reason for it."""
        if worker := self._workers.get((job.id, session)):
            return ("running", "") if worker.is_running else ("waiting", worker.reason)
        sessions = [worker for worker in self._of(job) if worker.is_running]
        if sessions and not session:
            return "serving", f"{len(sessions)} sessions"
        return "idle" if job.state == "open" else job.state, job.reason

    def _of(self, job: Job) -> Sequence[Worker]:
        return [worker for worker in self._workers.values() if worker.job.id == job.id]

    def _stores(self, job: Job) -> list[Store]:
        return [Store(job.folder(self._storage.work) / name) for name in job.backbones]

    def _add_worker(self, job: Job, session: str, owners: Sequence[str]) -> None:
        self._workers[job.id, session] = Worker(job, session, owners, Restarts(self._policy.max_restarts))

    def _check_new_worker(self, job: Job, session: str, owners: Sequence[str]) -> None:
        if sum(worker.job.tenant == job.tenant for worker in self._workers.values()) >= MAX_WORKERS:
            raise InputError(f"{job.tenant} has the limit of {MAX_WORKERS} jobs and sessions running or waiting")
        if session in self._failed_sessions:
            raise InputError(f"this session has failed: {self._failed_sessions[session]}")
        if session and not all(store.data_state() is not None for store in self._stores(job)):
            raise InputError(f"the job {job.id} has no checkpoint yet")
        if not set(owners) <= set(job.owners):
            raise InputError(f"the job {job.id} has other owners")

    def _check_same_run(self, earlier: Job, job: Job, run_id: str) -> None:
        """A job that has checkpoints belongs to the run that made them."""
        held = {part.run_id for store in self._stores(earlier) for part in store.held()}
        if held - {run_id}:
            raise InputError(f"the job {job.id} holds another run's checkpoints; choose another --job, or delete it")
        if held and job.backbones != earlier.backbones:
            raise InputError(
                f"the job {job.id} was started with model.backbones = {len(earlier.backbones)}; restore that value"
            )

    def _start_if_there_is_room(self, worker: Worker, now: float) -> None:
        if now - worker.demanded > self._policy.idle_seconds:
            self._end(worker)
            return
        if now < worker.not_before:
            return
        job, running = worker.job, [other for other in self._workers.values() if other.running]
        if obstacle := capacity.obstacle(worker, running, self._policy):
            worker.reason = obstacle
            return
        try:
            config = self._storage.config_of(job)
        except InputError as error:
            self._fail(worker, str(error))
            return
        try:
            worker.start(config, self._runner, self._storage, capacity.free_gpus(job, running, self._policy))
        except (SplitflError, OSError) as error:
            log.warning("%s: %s", job.id, error)
            if isinstance(error, RunnerError):
                self._postpone(worker, error.for_peers("it cannot be started yet"))
            else:
                self._crashed(worker, "its backbone could not be started")
            return
        if not worker.session:
            job.has_a_place = True
        self._save(job)
        log.info("%s: %s.", job.id, "serving a session" if worker.session else "started")

    def _watch(self, worker: Worker, now: float) -> None:
        assert worker.running
        status, policy = worker.running.status(), self._policy
        worker.reason = worker.running.obstacle() or ""
        if worker.reason:  # A wait for a node or an image may take any time.
            worker.started = now
        if worker.links:
            worker.linked = now
        # One that has never had a link may still be starting.
        unwanted = now - (worker.linked or worker.demanded) > policy.idle_seconds
        memory = max(worker.memory, worker.host_memory)
        if status == 0:
            self._end(worker)
            if not worker.session and worker.job.state == "open":
                self._close(worker.job, "ended")
        elif worker.running.exceeds(memory_limit(memory)):
            self._fail(
                worker,
                f"it took more than twice the {size_text(worker.host_memory)} of memory that it was admitted with;"
                " raise train.micro_batches, or lower train.batch_size",
            )
        elif status:
            self._after_failure(worker, status)
        elif unwanted or (not worker.linked and now - worker.started > policy.timeouts.wait):
            self._end(worker)

    def _after_failure(self, worker: Worker, status: int) -> None:
        action, reason = failures.verdict(status, worker.reports(), self._storage.log_advice)
        if action is Action.WAIT:
            self._postpone(worker, reason)
        elif action is Action.RESTART:
            self._crashed(worker, reason)
        else:
            self._fail(worker, reason)

    def _crashed(self, worker: Worker, how: str) -> None:
        if not worker.restarts.allow(f"{worker.job.id}: {how}"):
            self._fail(worker, f"{how}, after {worker.restarts.limit} restarts; {self._storage.log_advice}")
            return
        successor = self._replace(worker)
        if worker.running:
            self._start_if_there_is_room(successor, time.monotonic())

    def _postpone(self, worker: Worker, reason: str) -> None:
        """It costs no restart. Meanwhile, other jobs may have its memory and its GPUs."""
        log.warning("%s waits: %s.", worker.job.id, reason)
        successor = self._replace(worker)
        successor.reason, successor.not_before = reason, time.monotonic() + _RETRY_SECONDS

    def _replace(self, worker: Worker) -> Worker:
        """Its successor keeps its place, ahead of the jobs that wait."""
        worker.end()
        successor = self._workers[worker.job.id, worker.session] = worker.successor()
        return successor

    def _fail(self, worker: Worker, reason: str) -> None:
        self._end(worker)
        if worker.session:
            self._failed_sessions = dict([*self._failed_sessions.items(), (worker.session, reason)][-MAX_WORKERS:])
        else:
            self._close(worker.job, "failed", reason)

    def _close(self, job: Job, state: State, reason: str = "") -> None:
        job.state, job.reason = state, reason
        self._save(job)
        log.info("%s: %s.", job.id, f"{state}: {reason}" if reason else state)

    def _end(self, worker: Worker) -> None:
        worker.end()
        self._workers.pop((worker.job.id, worker.session), None)
        if not worker.session:
            worker.job.has_a_place = False
        self._save(worker.job)


class Closed(InputError):
    """The job is not open. A process that dials it may only be a moment late in hearing of the end."""
