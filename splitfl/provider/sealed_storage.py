"""How an attested service keeps its jobs: in memory, and on its disk only under their owners' keys.

The disk is the operator's, so all that is read from it in the clear is a job's usage and whether it is open. The
service knows no more of a job until an owner has come with its key.
"""

import hashlib
import re
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from splitfl.core import files, vault
from splitfl.core.errors import InputError, reason
from splitfl.core.vault import Vault
from splitfl.job.load import override
from splitfl.job.names import OWNER_NAME
from splitfl.job.schema import Config
from splitfl.launch import model_digests
from splitfl.privacy.attestation import guest
from splitfl.provider import admission, jobs
from splitfl.provider.jobs import Job
from splitfl.provider.policy import Policy
from splitfl.provider.sizing import Needs
from splitfl.provider.storage import Storage
from splitfl.runs.checkpoints.record import MAX_RECORD_BYTES
from splitfl.transport.provider_client import LOG
from splitfl.transport.wire import splitfl_pb2 as pb
from splitfl.transport.wire.frames import CHUNK_BYTES

# A job's vaults, besides one for each backbone.
_RECORD, _MODEL = "record", "model"
_MAX_LOG_BYTES = 1 << 18


class SealedStorage(Storage):
    shares_weights = False
    log_advice = "read its log with splitfl jobs log"

    def __init__(self, out: Path, policy: Policy, memory: Path) -> None:
        super().__init__(out, policy)
        self.work = memory
        # By job, for those that are unlocked.
        self._keys: dict[str, bytes] = {}
        self._mounting, self._copying = threading.Lock(), threading.Lock()

    def kept(self) -> Iterator[Job]:
        for job in jobs.kept_in(self.out):
            if re.fullmatch(f"{OWNER_NAME}/{OWNER_NAME}", job.id, re.ASCII):
                yield _in_the_clear(job)

    def is_unlocked(self, job_id: str) -> bool:
        return job_id in self._keys

    def unlock(self, job_id: str, key: bytes) -> Job | None:
        """Returns its whole record, if it has one."""
        self._keys[job_id] = key
        try:
            path = self._vault(job_id, _RECORD).folder / jobs.FILE
            job = Job.model_validate_json(path.read_bytes()) if path.exists() else None
            if job and job.id != job_id:  # The operator has moved it to another tenant.
                raise InputError(f"the files of the job {job_id} belong to another tenant")
            for name in (_MODEL, *(job.backbones if job else ())):
                self._vault(job_id, name)
        except BaseException:
            self.lock(job_id)
            raise
        return job

    def lock(self, job_id: str) -> None:
        self._keys.pop(job_id, None)
        vault.unmount(self.work / "jobs" / job_id)
        shutil.rmtree(self.work / "jobs" / job_id, ignore_errors=True)

    def discard(self, job_id: str) -> None:
        """What a submission has left that never became a job."""
        self.lock(job_id)
        shutil.rmtree(self.out / "jobs" / job_id / _MODEL, ignore_errors=True)
        with suppress(OSError):
            (self.out / "jobs" / job_id).rmdir()

    def admit(
        self, tenant: str, name: str, submission: pb.Submission, model_files: Mapping[str, str]
    ) -> tuple[Config, Needs]:
        """The job runs on its own copy of the model, which the operator cannot change."""
        self._check_gpus()
        job_id, rules = f"{tenant}/{name}", self._policy.tenant(tenant)
        config = admission.job_of(submission, self._policy, rules)
        if not config.model.pretrained:
            return config, admission.needs_of(config, submission.model, self._policy, rules)
        admission.check_base(config, submission.model, rules)
        with self._copying, admission.hiding_folder(config, submission.model):
            size = self._copy_model(config, self._vault(job_id, _MODEL), model_files)
        config = self._with_own_model(job_id, config)
        needs = admission.needs_of(config, str(config.model.pretrained), self._policy, rules)
        return config, needs.model_copy(update={"disk": needs.disk + size})

    def config_of(self, job: Job) -> Config:
        self._check_gpus()
        return self._with_own_model(job.id, super().config_of(job))

    def vaults(self, job: Job, party: str, read_only: bool) -> tuple[Vault, ...]:
        return self._vault(job.id, _MODEL), replace(self._vault(job.id, party), read_only=read_only)

    def log(self, job: Job) -> Path:
        return job.folder(self.work) / _RECORD / LOG

    def save(self, job: Job) -> None:
        if self.is_unlocked(job.id):
            record, log = self._vault(job.id, _RECORD), self.log(job)
            if log.exists() and log.stat().st_size > _MAX_LOG_BYTES:
                log.write_bytes(log.read_bytes()[-_MAX_LOG_BYTES // 2 :])
            files.replace_text(record.folder / jobs.FILE, job.model_dump_json())
            record.persist()
        _in_the_clear(job).save(self.out)

    def delete(self, job: Job) -> None:
        self.lock(job.id)
        _in_the_clear(job).delete(self.out)

    def _check_gpus(self) -> None:
        if self._policy.gpus:
            guest.require_confidential_gpus()

    def _with_own_model(self, job_id: str, config: Config) -> Config:
        if not config.model.pretrained:
            return config
        return override(config, {"model.pretrained": str(self._vault(job_id, _MODEL).folder), "model.revision": None})

    def _vault(self, job_id: str, name: str) -> Vault:
        """It is mounted to be read. The service persists its own vaults itself, and never a backbone's."""
        place = Path("jobs", job_id, name)
        with self._mounting:
            if mounted := vault.holding(self.work / place):
                return mounted
            if job_id not in self._keys:
                raise InputError(f"the job {job_id} has been deleted")
            found = Vault(self.work / place, self.out / place, self._keys[job_id].hex(), read_only=True)
            try:
                found.restore()
            except OSError as error:
                raise InputError(
                    f"cannot read {place}: {reason(error)}; have the provider restore it, or delete the job"
                ) from None
            vault.mount(found)
            return found

    def _copy_model(self, config: Config, own: Vault, digests: Mapping[str, str]) -> int:
        """Returns its size. A file is in the vault under its name only once it has been found to be the owner's."""
        held = {path.name for path in own.folder.glob("[!.]*")}
        wanted = [name for name in digests if name not in held or not _matches(own.folder / name, digests[name])]
        if wanted or not digests:
            paths = model_digests.paths_of(config)
            if odd := paths.keys() ^ digests.keys():
                raise _another_model(min(odd))
            for name in wanted:
                _copy(paths[name], own, name, digests[name])
        for name in held - digests.keys():
            (own.folder / name).unlink()
        own.persist()
        return sum(path.stat().st_size for path in own.disk.iterdir())


def _matches(path: Path, digest: str) -> bool:
    try:
        return files.sha256(path) == digest
    except OSError:
        return False


def _copy(source: Path, own: Vault, name: str, digest: str) -> None:
    """What is hashed is what is kept, whatever happens to the source meanwhile."""
    draft, found = own.folder / ".draft", hashlib.sha256()
    try:
        with source.open("rb") as file:
            if name.endswith(".json"):
                settings = file.read(MAX_RECORD_BYTES)
                found.update(settings)
                draft.write_bytes(settings)
            else:
                with own.create(draft) as copy:
                    while chunk := file.read(CHUNK_BYTES):
                        found.update(chunk)
                        copy.write(chunk)
        if found.hexdigest() != digest:
            raise _another_model(name)
        draft.replace(own.folder / name)
    finally:
        draft.unlink(missing_ok=True)


def _another_model(name: str) -> InputError:
    return InputError(
        f"its copy of model.pretrained differs from yours in {name:.200}; have it list the same revision", public=True
    )


def _in_the_clear(job: Job) -> Job:
    """What the operator needs for its bills and its quotas."""
    return Job(
        tenant=job.tenant,
        name=job.name,
        submission="",
        needs=Needs(memory=0, serving_memory=0, disk=job.needs.disk, devices=0),
        backbones=[],
        owners=[],
        state=job.state,
        seconds=job.seconds,
        bytes=job.bytes,
    )
