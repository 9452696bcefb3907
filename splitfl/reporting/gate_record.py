"""`preflight.json`, in the head's folder: which job was pretrained, and each test of `privacy.max_recovered`."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from splitfl.core import files, seeds
from splitfl.core.errors import InputError
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.reporting import findings
from splitfl.runs.checkpoints.store import writing

FILE = "preflight.json"


class GateTest(BaseModel):
    """An audit of the weights after `step`. It holds for the steps up to `until`, under those `defences`."""

    step: int
    until: int
    # The run's last step, as it was then planned.
    planned: int
    defences: str
    # Under the limits of that time.
    passed: bool
    findings: dict[str, Any]


class GateRecord(BaseModel):
    job: str = ""
    warmup_steps: int = 0
    # The newest test's.
    findings: dict[str, Any] | None = None
    # From the oldest.
    tests: list[GateTest] = []
    # The steps at which the held-out rows were sent with fresh noise.
    evaluations: list[int] = []

    def covers_all_steps(self, last: int) -> bool:
        """Whether tests that passed hold for every step up to `last`."""
        reached = 0
        for test in self.tests:
            if test.passed and test.step <= reached:
                reached = max(reached, test.until)
        return reached >= max(last, 1)


def defences_of(config: Config) -> str:
    """A digest of the settings that shape what is sent, and that can differ between two commands on one run."""
    mask = config.privacy.mask and config.privacy.mask.model_dump(mode="json", exclude={"table", "terms"})
    noise = config.privacy.model_dump(mode="json", include={"embedding_dp", "activations", "gradients", "narrow"})
    codecs = [(edge.activation_codec, edge.gradient_codec) for edge in topology_of(config).routes[0].edges]
    return seeds.digest(json.dumps([mask, noise, codecs], sort_keys=True)).hex()[:16]


def read(head: Path) -> GateRecord:
    try:
        return GateRecord.model_validate(findings.read(head / FILE) or {})
    except ValidationError:
        raise InputError(f"{head / FILE} is damaged; restore it from a backup, or choose another --out") from None


def write(head: Path, record: GateRecord) -> None:
    files.make_folder(head)
    with writing(head / FILE):
        files.replace_text(head / FILE, record.model_dump_json(indent=2) + "\n")
