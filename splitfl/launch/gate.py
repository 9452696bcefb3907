"""`privacy.max_recovered`: an owner's ends send only what an audit has tested, and has found within that limit.

A test holds for a range of steps. Where that ends, the ends ask for a checkpoint, and test it before they send more.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from splitfl.core.errors import InputError
from splitfl.core.memory import return_freed_memory
from splitfl.job.load import build, settings_of, with_owners
from splitfl.job.schema import Config
from splitfl.job.topology import Route, topology_of
from splitfl.privacy.audit import run as auditing
from splitfl.reporting import findings, gate_record
from splitfl.reporting.gate_record import GateRecord, GateTest
from splitfl.runs.checkpoints.store import Store
from splitfl.runtime.party.gate import Gate

# The step of the second test. From there on each comes at twice the step of the one before.
SECOND_TEST = 16

log = logging.getLogger(__name__)


def of(config: Config, name: str, run: Path, attend: Callable[[], None]) -> Gate:
    """It lets everything pass, unless that party is an owner's end in a job with a limit."""
    for route in topology_of(config).routes:
        if config.privacy.max_recovered and name in (route.names[0], route.last):
            return AuditGate(owners_job(config, route), run, attend)
    return Gate()


def owners_job(config: Config, route: Route) -> Config:
    owner = topology_of(config).parties[route.last].owner
    return build(with_owners(settings_of(config), [owner])) if owner else config


def lock(run: Path, head: str) -> FileLock:
    """The embedding and the head may be started apart. The first does the work, and the other finds it done."""
    return FileLock(run / f".{head}.preflight.lock")


def has_passed(config: Config, head: Path, step: int) -> bool:
    """Whether that head's checkpoint of `step` has met this job's limits, or lies between two tests that have."""
    tests = _tests_of(config, gate_record.read(head))
    if exact := [test for test in tests if test.step == step]:
        return any(not _objection(test.findings, config) for test in exact)
    before = [test for test in tests if test.step < step]
    after = [test for test in tests if test.step > step]
    if not (before and after and step <= before[-1].until):
        return False
    return not (_objection(before[-1].findings, config) or _objection(after[0].findings, config))


class AuditGate(Gate):
    """One end's. Each method that raises does so before anything of that step is sent."""

    def __init__(self, config: Config, run: Path, attend: Callable[[], None] = lambda: None) -> None:
        """`config` has one owner. `attend` is called again and again while the other end runs a test."""
        (route,) = topology_of(config).routes
        self._config, self._run, self._attend = config, run, attend
        self._ends, self._head = (route.names[0], route.last), run / route.last
        privacy = config.privacy
        # The noise of a row that is sent again can be averaged away, and each evaluation sends the same rows.
        self._counts_evaluations = bool(privacy.embedding_dp or (privacy.activations and privacy.activations.noise))
        self._test: GateTest | None = None
        self._planned = self._evaluations = 0

    def before_run(self, planned: int, evaluates: bool) -> None:
        """The caller holds the lock. A run that `evaluates` does so at least at its start and at its end."""
        self._planned, evaluations = planned, 2 if evaluates and self._counts_evaluations else 0
        self._require(gate_record.read(self._head), 0, min(1, planned), evaluations)

    def begin(self, step: int) -> None:
        """The run goes on from `step`, and may reach other weights than those that were tested later."""
        self._test = None
        with self._record() as record:
            self._evaluations = len(record.evaluations)
            if any(test.step > step for test in record.tests):
                record.tests = [test for test in record.tests if test.step <= step]
                record.findings = record.tests[-1].findings if record.tests else None
                gate_record.write(self._head, record)

    def before_step(self, step: int, planned: int) -> None:
        self._planned = max(planned, step)
        if not (self._test and _holds(self._test, step, self._next_evaluation())):
            with self._record() as record:
                self._require(record, step - 1, step, self._next_evaluation())

    def before_evaluation(self, step: int) -> None:
        with self._record() as record:
            evaluations = sorted({*record.evaluations, step}) if self._counts_evaluations else []
            self._require(record, step, step, len(evaluations))
            self._evaluations = len(evaluations)
            if evaluations != record.evaluations:
                record.evaluations = evaluations
                gate_record.write(self._head, record)

    def wants_checkpoint(self, step: int) -> bool:
        """Whether the step after `step` needs another test."""
        return not (self._test and _holds(self._test, step + 1, self._next_evaluation()))

    def end(self, step: int) -> None:
        """The last weights are tested too, since they are the ones that are used."""
        self._planned = step
        with self._record() as record:
            tests = [test for test in _tests_of(self._config, record) if test.step == step == test.planned]
            self._enforce(tests[-1] if tests else self._audit(record, step, 0), record)

    def _next_evaluation(self) -> int:
        return self._evaluations + 1 if self._counts_evaluations else 0

    def _require(self, record: GateRecord, weights: int, until: int, evaluations: int) -> None:
        """That the weights after the step `weights` may be used up to the step `until`."""
        self._planned = max(self._planned, weights)
        tests = [test for test in _tests_of(self._config, record) if test.step <= weights]
        test = tests[-1] if tests and _holds(tests[-1], until, evaluations) else None
        # A shorter run sends each row less often, and may pass where a longer one has failed.
        if test and _objection(test.findings, self._config) and weights < self._planned < test.planned:
            test = None
        # An earlier release attacked the gradients of fewer models.
        if test and test.findings.get("unattacked_text") and _objection(test.findings, self._config):
            test = None
        self._enforce(test or self._audit(record, weights, evaluations), record)

    def _audit(self, record: GateRecord, step: int, evaluations: int) -> GateTest:
        lacking = [name for name in self._ends if step not in Store(self._run / name).steps()]
        if step and lacking:
            raise InputError(
                f"privacy.max_recovered has to test the checkpoint of step {step}, and {self._run / lacking[0]} lacks"
                f" it; start the {self._ends[0]} and the {self._ends[1]} with one --out that both can read"
            )
        log.info("Auditing %s on this machine, for privacy.max_recovered.", f"step {step:,}" if step else "the job")
        sendings = max(1, evaluations, len(record.evaluations))
        if evaluations:  # With room for as many again, so that these tests too come at growing intervals.
            sendings = max(sendings, 2 * len(record.evaluations))
        found = auditing.audit_for_gate(self._config, self._run, step, self._planned, sendings)
        return_freed_memory()
        until = SECOND_TEST
        while until <= step:
            until *= 2
        test = GateTest(
            step=step,
            until=min(until, self._planned),
            planned=self._planned,
            defences=gate_record.defences_of(self._config),
            passed=not _objection(found, self._config),
            findings=found,
        )
        record.tests.append(test)
        record.findings = found
        gate_record.write(self._head, record)
        if test.passed:
            secrets = f" and {found['secrets_recovered']:.1%} of its planted secrets" if "secrets" in found else ""
            share = f"{found['recovered']:.1%} of the {found['unit']}{secrets}"
            log.info("The audit recovers %s, within privacy.max_recovered.", share)
        return test

    def _enforce(self, test: GateTest, record: GateRecord) -> None:
        outcome = "the job is refused"
        if test.step:
            outcome = f"the run stops at its checkpoint of step {test.step:,}, and sends no more"
        if objection := _objection(test.findings, self._config):
            problem, advice = objection
            raise InputError(f"{problem}, so {outcome}; {advice}")
        if not test.passed:  # The limit has been raised since.
            test.passed = True
            gate_record.write(self._head, record)
        self._test = test

    @contextmanager
    def _record(self) -> Iterator[GateRecord]:
        held = lock(self._run, self._head.name)
        while not held.is_locked:
            try:
                held.acquire(timeout=0)
            except Timeout:
                self._attend()
        try:
            yield gate_record.read(self._head)
        finally:
            held.release()


def _tests_of(config: Config, record: GateRecord) -> list[GateTest]:
    defences = gate_record.defences_of(config)
    return [test for test in record.tests if test.defences == defences]


def _holds(test: GateTest, step: int, evaluations: int) -> bool:
    return step <= test.until and evaluations <= test.findings.get("epochs", evaluations)


def _objection(found: dict[str, Any], config: Config) -> tuple[str, str] | None:
    """What keeps those findings from meeting the job's limits, and what to do about it."""
    limits = config.privacy.max_recovered
    assert limits
    if found["recovered"] is None:
        return "privacy.max_recovered cannot be checked", found["note"].removesuffix(".")
    if limits.data is not None and found.get("unattacked_text"):
        return (
            "privacy.max_recovered cannot be checked",
            "this model's gradients carry its text, and splitfl has no attack on them; with privacy.mask, set"
            " privacy.max_recovered: {secrets: SHARE}",
        )
    if limits.secrets is not None and found.get("secrets_recovered") is None:
        return "privacy.max_recovered.secrets cannot be checked", "this data is not text"
    objection = None if limits.secrets is None else _objection_to_secrets(found, config, limits.secrets)
    if objection:
        return objection
    if limits.data is not None and found["recovered"] > limits.data:
        masks = "privacy.mask hides only identifiers, whose limit is privacy.max_recovered: {secrets: SHARE}"
        return (
            f"the audit recovers {found['recovered']:.1%} of the {found['unit']}, and privacy.max_recovered allows"
            f" {limits.data:.1%}",
            masks if config.privacy.mask else "docs/privacy.md has the defences",
        )
    return None


def _objection_to_secrets(found: dict[str, Any], config: Config, limit: float) -> tuple[str, str] | None:
    # Only a narrow cut is relied on to hide a secret that the model has read.
    if config.privacy.narrow:
        key, planted, share = "recovered", found["secrets_recovered"], found["secrets_recovered"]
    else:
        key, planted, share = "read", found["secrets_read"], findings.unmasked_secrets(found)
    allowed = f"privacy.max_recovered allows {limit:.1%}"
    if planted > limit:
        advice = "docs/masking.md says how privacy.mask finds them"
        kinds = [kind for kind, own in found["secrets"].items() if own[key] and not own["masked"]]
        if config.privacy.mask and kinds:
            advice = f"add {', '.join(kinds)} to privacy.mask.detect in a new run, or raise the limit"
        return f"the provider could read {planted:.1%} of the audit's planted secrets, and {allowed}", advice
    if share > limit:
        left = found["own_text"]["unmasked"]
        return (
            f"the mask leaves {left:,} strings in your text that look like identifiers, which makes {share:.1%} of all"
            f" readable, and {allowed}",
            "splitfl data lists them: mask them with privacy.mask.patterns, or name them in privacy.mask.keep",
        )
    return None
