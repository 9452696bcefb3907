"""Where the service keeps its jobs, and how an ordinary one does: in the clear, in its folder."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from splitfl.core.vault import Vault
from splitfl.job.schema import Config
from splitfl.provider import admission, jobs
from splitfl.provider.jobs import Job
from splitfl.provider.policy import Policy
from splitfl.provider.sizing import Needs
from splitfl.transport.provider_client import LOG
from splitfl.transport.wire import splitfl_pb2 as pb


class Storage:
    shares_weights = True
    # How a tenant can learn what its job's backbones have printed.
    log_advice = "give the provider the job's name, and ask what its log says"

    def __init__(self, out: Path, policy: Policy) -> None:
        # The disk, and the root of the folders that jobs' processes are given.
        self.out = self.work = out
        self._policy = policy

    def kept(self) -> Iterator[Job]:
        return jobs.kept_in(self.out)

    def admit(
        self, tenant: str, name: str, submission: pb.Submission, model_files: Mapping[str, str]
    ) -> tuple[Config, Needs]:
        return admission.admit(submission, self._policy, self._policy.tenant(tenant))

    def config_of(self, job: Job) -> Config:
        """For one start."""
        submission = pb.Submission.FromString(bytes.fromhex(job.submission))
        return admission.job_of(submission, self._policy, self._policy.tenant(job.tenant))

    def vaults(self, job: Job, party: str, read_only: bool) -> tuple[Vault, ...]:
        """Those that the process of that backbone needs."""
        return ()

    def log(self, job: Job) -> Path:
        return job.folder(self.work) / LOG

    def save(self, job: Job) -> None:
        job.save(self.out)

    def delete(self, job: Job) -> None:
        job.delete(self.out)
