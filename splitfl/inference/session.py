"""One checkpoint's parties, read-only, and a scheduler that asks them to evaluate, predict or generate."""

import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from splitfl.core.control import Control
from splitfl.core.errors import InputError, RunError
from splitfl.data.text import prompts
from splitfl.engines.ranks.world import World
from splitfl.federation import extensions
from splitfl.inference import generation, prediction
from splitfl.inference.batcher import Batcher
from splitfl.inference.generation import Generation, Refused
from splitfl.inference.prediction import Predicted, Predictions
from splitfl.job.load import Settings, override
from splitfl.job.names import PROVIDER, SCHEDULER
from splitfl.job.resolved import Mode, ResolvedJob, resolve
from splitfl.job.schema import CAUSAL_LM, Config
from splitfl.job.topology import Topology, topology_of
from splitfl.launch import ranks
from splitfl.launch.consent import CheckpointGate
from splitfl.launch.ports import reserve_port
from splitfl.launch.threads import Main, Threads
from splitfl.privacy.exposure import without_limit
from splitfl.reporting.records import EvalRecord
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.manifest import Commit
from splitfl.runs.checkpoints.store import Store
from splitfl.runs.stored import StoredRun
from splitfl.runtime.party.checkpointer import Checkpointer
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.loop import PartyLoop
from splitfl.runtime.party.worker import Worker
from splitfl.runtime.scheduler.explanation import Explanation
from splitfl.runtime.scheduler.quorum import Quorum
from splitfl.tasks.registry import load_task, task_of
from splitfl.tasks.table_metrics import TableMetrics
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.link import Network
from splitfl.transport.mailbox import Interrupted, Mailbox
from splitfl.transport.memory import MemoryNetwork
from splitfl.transport.provider_client import ProviderClient
from splitfl.transport.wire import splitfl_pb2 as pb

FOR_EVER = 1e12
# How often a checkpoint may be released by a run that is still training, between its choice and its loading.
_ATTEMPTS = 50

# What the scheduler does once the parties hold the checkpoint of that step.
Ask = Callable[[Quorum, Mailbox, int], Any]
# What else a party does, beside what the job's shape asks of it.
Extend = Callable[[Worker], list[PartyExtension]]


class Standing(Protocol):
    """Whoever keeps a session going until it is stopped, through any loss of a party."""

    stop: threading.Event

    def interrupted(self, reason: str) -> None: ...


class Checkpoint(NamedTuple):
    run_id: str
    commit: Commit


@dataclass(frozen=True)
class Session:
    """Each call starts the parties in `folders` on threads. The others are at a provider's service, or are live."""

    config: Config
    run: Path
    folders: Mapping[str, Path]
    # None at a partner's site, which has no scheduler and is told the checkpoint.
    choose: Callable[[], Checkpoint] | None
    # Of many owners with rows of their own, the only one that takes part.
    owner: str | None = None

    @classmethod
    def of(cls, stored: StoredRun, config: Config | None = None) -> "Session":
        """It holds on to `stored`, and so training does not delete the checkpoint."""
        return cls(
            config or stored.config(),
            stored.run,
            stored.folders,
            lambda: Checkpoint(stored.manifest.run_id, stored.commit),
        )

    @classmethod
    def to_predict(
        cls, stored: StoredRun, data: Sequence[str], files: Sequence[Path] = (), pairs: Sequence[str] = ()
    ) -> "Session":
        """`data` has each owner's `[OWNER=]FILE`."""
        settings, named = prediction.data_settings(stored.as_one_model().job(), data)
        absent = [owner for owner in stored.topology.owners if owner not in named]
        if absent:
            raise InputError(f"add --data {absent[0]}=FILE; if that owner keeps its file at its own site, use --live")
        return cls.of(stored, stored.config(files, pairs, settings))

    @property
    def topology(self) -> Topology:
        whole = topology_of(self.config)
        return whole.without(set(whole.row_owners) - {self.owner}) if self.owner else whole

    @property
    def step(self) -> int:
        return self.choose().commit.step if self.choose else 0

    def evaluate(self) -> EvalRecord:
        config, task = self.config, task_of(self.config)
        sources = [config.as_read_by(owner).data for owner in config.owners or [""]]
        is_demo = task.name == CAUSAL_LM and not (config.owners or config.data.train)
        if not (is_demo or any(data.eval or data.eval_fraction for data in sources)):
            raise InputError("this run has no held-out data; add --set data.eval=FILE")

        def ask(quorum: Quorum, _: Mailbox, step: int) -> EvalRecord:
            scores = quorum.evaluate(step, config.train.evaluation_size)
            assert scores, "nobody asks for a stop"
            return EvalRecord.of(step, quorum.topology, scores, task.unit)

        return self._run(Mode.EVALUATE, ask)

    def importance(self) -> dict[str, float]:
        """Of a table's columns, on some of the held-out rows."""
        session, predictions = self.explaining(), Predictions()
        size = self.config.train.evaluation_size

        def ask(quorum: Quorum, _: Mailbox, step: int) -> None:
            if quorum.evaluates:
                Explanation.of(quorum).evaluate(quorum, step, size, is_sample=True)

        session._run(Mode.EVALUATE, ask, predictions)
        assert isinstance(predictions.metrics, TableMetrics)
        return predictions.metrics.importance

    def explaining(self) -> "Session":
        """No audit has covered a row's variants, so a limit does not stand in for trust."""
        if not self.config.is_explainable:
            raise InputError("only the model of a table can be explained, and only without noise on its activations")
        return replace(self, config=without_limit(self.config))

    def predict(self, path: Path | None, reasons: int = 0) -> int | None:
        """For the rows of `data.eval`. Returns how many it has written to `path`, which a partner's site has not."""
        if self.choose and not path:
            raise InputError("add --to FILE.csv, where the predictions go")
        if path and not self.choose:
            raise InputError("only the labels' owner gets the scores; leave out --to")
        if reasons and not self.choose:
            raise InputError("only the labels' owner gets the reasons; leave out --reasons")
        found = self.predicted(reasons)
        if not (found and path):
            return None
        found.write(path)
        return len(found.order)

    def predicted(self, reasons: int = 0) -> Predicted | None:
        """For the rows of `data.eval`. A partner's site takes part, and gets None."""
        session = self.explaining() if reasons else self
        if self.choose and task_of(self.config).name == CAUSAL_LM:
            return self._continue_prompts()
        predictions, size = Predictions(reasons), self.config.train.evaluation_size

        def ask(quorum: Quorum, _: Mailbox, step: int) -> None:
            if reasons:
                Explanation.of(quorum).evaluate(quorum, step, size, is_sample=False)
            else:
                quorum.evaluate(step, size)

        session._run(Mode.PREDICT, ask, predictions)
        return predictions.of_files() if self.choose else None

    def generate(self, requests: Sequence[pb.Generate], show: Callable[[str], object] | None = None) -> list[str]:
        """The text that the model adds to each prompt. `show` is given every piece as it comes."""

        def ask(_: Quorum, mailbox: Mailbox, step: int) -> list[str]:
            texts = [""] * len(requests)
            for piece in Generation(mailbox, step).pieces(requests):
                texts[piece.text_id] += piece.text
                if show:
                    show(piece.text)
            return texts

        return self._run(Mode.SERVE, ask)

    def serve(self, batcher: Batcher) -> None:
        """Generates for the batcher's askers."""
        self.stand(Mode.SERVE, lambda _, mailbox, step: batcher.serve(Generation(mailbox, step)), batcher)

    def stand(
        self,
        mode: Mode,
        ask: Ask,
        standing: Standing,
        predictions: Predictions | None = None,
        extend: Extend | None = None,
    ) -> None:
        """Until it is stopped. It waits for ever for a party that is lost, and then asks again."""
        patient = replace(self, config=override(self.config, {"timeouts.wait": FOR_EVER}))
        patient._run(mode, ask, predictions, standing, extend)

    def _continue_prompts(self) -> Predicted:
        """Each prompt's likeliest continuation, of at most `data.seq_length` tokens."""
        data_state = Store(self.folders.get(self._head, self.run / self._head)).data_state()
        job = resolve(self.config, self._head, Mode.PREDICT)
        found = prompts.read(job, self.run, migrations.began_earlier(data_state))
        requests = [generation.request(prompt.text, self.config.data.seq_length) for prompt in found]
        for request, prompt in zip(requests, found, strict=True):
            request.messages.extend(pb.Message(role=role, content=content) for role, content in prompt.messages)
        ids = [prompt.id for prompt in found]
        return Predicted(ids, {"prediction": self.generate(requests)}, range(len(found)))

    @property
    def _head(self) -> str:
        return next(iter(self.topology.present_routes.values())).last

    def _run(
        self,
        mode: Mode,
        ask: Ask,
        predictions: Predictions | None = None,
        standing: Standing | None = None,
        extend: Extend | None = None,
    ) -> Any:
        """Returns what `ask` does. Every way to use a checkpoint comes here, so the gate precedes every link."""
        config, topology = self.config, topology_of(self.config)

        def take_part(mailbox: Mailbox, _: ExitStack) -> object:
            job, folder = resolve(config, mailbox.name, mode), self.folders[mailbox.name]
            return read_only_party(job, self.run, folder, mailbox, Control(), gate, None, predictions, extend).run()

        mains: dict[str, Main] = dict.fromkeys(self.folders, take_part)
        if self.choose:
            mains = {SCHEDULER: lambda mailbox, _: self._schedule(mailbox, ask, standing), **mains}
        folders = {name: self.folders.get(name, self.run / name) for name in topology.parties}
        gate = CheckpointGate(config, mains, "inference", folders)
        gate.begin(self.step)

        control = Control()
        if standing:
            control.stop = standing.stop
        with ExitStack() as stack:
            network = self._network(stack, control.stop)
            if self.folders:
                results = Threads(config, control, network).run(mains) or {}
                result = results.get(SCHEDULER)
            else:  # `Threads` would tell the live parties of any error here, and so end them.
                endpoint = stack.enter_context(network(SCHEDULER, topology))
                result = self._schedule(Mailbox(endpoint, config, topology), ask, standing)
        if isinstance(result, Refused):
            raise result.error
        return result

    def _schedule(self, mailbox: Mailbox, ask: Ask, standing: Standing | None) -> Any:
        own_extensions = extensions.for_scheduler(mailbox, self.config, only=self.owner)
        quorum = Quorum(mailbox, self.config, threading.Event(), own_extensions)
        while True:
            try:
                step = self._restore(quorum)
                result = ask(quorum, mailbox, step)
                break
            except Refused as refusal:
                result = refusal
                break
            except Interrupted as why:
                if not standing:
                    raise RunError(str(why)) from None
                standing.interrupted(str(why))
        # Those that were started for this session end with it, and those of `splitfl serve` go on.
        if self.folders:
            hosted = self.topology.at_site(PROVIDER) if self.config.provider else ()
            quorum.dismiss([*self.folders, *self.topology.partners, *hosted], step)
        return result

    def _restore(self, quorum: Quorum) -> int:
        assert self.choose
        for _ in range(_ATTEMPTS):
            chosen = self.choose()
            try:
                joins = quorum.gather()
                self._check_partners(joins)
                quorum.restore(chosen.run_id, chosen.commit, joins)
                return chosen.commit.step
            except (InputError, Interrupted):
                if self.choose() == chosen:
                    raise
        raise RunError("the run keeps releasing its checkpoint before it is loaded; raise train.keep_checkpoints")

    def _check_partners(self, joins: Mapping[str, pb.Join]) -> None:
        for name in self.topology.partners:
            if joins[name].scores_requests != joins[self._head].scores_requests:
                raise InputError(
                    f"{self.topology.site_of(name)} runs another command than the labels' owner; run splitfl serve at"
                    " both sites, or splitfl predict --live at both",
                    public=True,
                )

    def _network(self, stack: ExitStack, stop: threading.Event) -> Network:
        config, topology = self.config, self.topology
        other_sites = {party.site for name, party in topology.present.items() if name not in self.folders}
        if not other_sites:
            return MemoryNetwork()
        if other_sites != {PROVIDER}:  # They dial this site, at the addresses that they know.
            return GrpcNetwork(config, run=self.run)
        # On ports of their own, so that any number of sessions can run beside the training.
        wiring: Settings = {}
        for name in (SCHEDULER, *self.folders):
            wiring[f"parties.{name}.address"] = reserve_port(stack)
            wiring |= {f"parties.{name}.{key}": None for key in ("listen", "health", "metrics")}
            if config.provider:
                wiring[f"parties.{name}.tls"] = None
        if config.provider:
            wired = override(config, wiring | {"provider.session": secrets.token_hex(8)})
            ProviderClient.of(wired, self.run, stop).await_start(topology.owners)
            return GrpcNetwork(wired, run=self.run)
        if topology.row_owners and config.node(self._head).tls:
            # An owner lacks the coordinator's certificate. A serving backbone takes a head's for a scheduler's.
            wiring[f"parties.{SCHEDULER}.tls"] = config.party(self._head).model_dump()["tls"]
            wiring[f"parties.{SCHEDULER}.certificate_name"] = config.certificate_name(self._head)
        return GrpcNetwork(override(config, wiring), run=self.run)


def read_only_party(
    job: ResolvedJob,
    run: Path,
    folder: Path,
    mailbox: Mailbox,
    control: Control,
    gate: CheckpointGate,
    world: World | None = None,
    predictions: Predictions | None = None,
    extend: Extend | None = None,
) -> PartyLoop:
    """A head adds its scores to any `predictions`."""
    cache = None if job.mode is Mode.SERVE else run
    task = load_task(job, cache, Store(folder).data_state())
    metrics = predictions.of(task) if predictions and job.party.reads == "labels" else None
    state = Checkpointer(task, folder, read_only=True)
    worker = Worker(task, lambda: ranks.stage_for(task, world), state, mailbox, control, metrics=metrics, gate=gate)
    picked = extensions.for_party(worker, cache, gate.permit)
    return PartyLoop(worker, [*picked, *extend(worker)] if extend else picked)
