"""A party's state, and how it goes to its checkpoints and back."""

import logging
from collections.abc import Mapping
from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.core.memory import return_freed_memory
from splitfl.core.tensors import Lazy
from splitfl.engines.stage import QUANTISED_BITS, Stage, frozen_type, quantised_as
from splitfl.job import saved
from splitfl.job.fingerprint import first_difference
from splitfl.job.load import build, override
from splitfl.job.names import PROVIDER
from splitfl.job.resolved import Mode
from splitfl.privacy.secret import Secret
from splitfl.reporting import history, links
from splitfl.runs.checkpoints import lineage, migrations, shared_weights
from splitfl.runs.checkpoints.data_state import DataState, wording_of
from splitfl.runs.checkpoints.mirror import StoreMirror
from splitfl.runs.checkpoints.record import Damaged
from splitfl.runs.checkpoints.store import Held, Progress, Store, writing
from splitfl.runtime.party.loss_scale import LossScaleCell
from splitfl.tasks.task import BASE, Task
from splitfl.transport.mailbox import Interrupted
from splitfl.transport.wire import splitfl_pb2 as pb

# In the data state of a run under `privacy.dp`. At the head it sums up the ledger.
DP_BUDGET = "privacy.dp"

log = logging.getLogger(__name__)


class Checkpointer:
    def __init__(
        self,
        task: Task,
        folder: Path,
        read_only: bool,
        mirror: StoreMirror | None = None,
        protection: Mapping[str, str] | None = None,
    ) -> None:
        """`protection` is that of the links to other sites, which the folder keeps a record of."""
        self._protection = protection or {}
        self.cell = LossScaleCell(task.config.party(task.party.name))
        self.run_id = self.dp_budget = ""
        self.step = self.updates = 0
        self._task, self.folder, self.read_only = task, folder, read_only
        self._store, self._mirror = Store(folder), mirror
        self.secret: Secret | None = None
        if task.needs_secret:
            fresh = not (read_only or any(self._store.progress(part.step).secret for part in self._store.held()))
            self.secret = Secret.kept_in(folder, may_create=fresh)
        self._damaged: set[int] = set()
        self._frozen_digest: str | None = None
        self._stored: Progress | None = None
        # Of a checkpoint whose rows an earlier reader made: what today's changes in its data state.
        self._corrections: DataState | None = None

    def attach(self, stage: Stage) -> None:
        """`start` or `restore` comes next."""
        self._stage, self._stored = stage, None
        self._frozen = [name for name, parameter in self._task.spec.parameters.items() if parameter.frozen]

    def held(self) -> list[Held]:
        return [part for part in self._store.held() if part.step not in self._damaged]

    @property
    def has_new_eval_rows(self) -> bool:
        """Whether the checkpoint that was just restored was evaluated on rows that today's reader corrects."""
        return any(id_.startswith("data.eval") for id_ in self._corrections or {})

    def start(self) -> None:
        weights = self._task.first_weights(self.secret)
        self._stage.load(self._sharing(weights), self._task.first_optimizer_state(weights))
        self.cell, self.step, self.updates = LossScaleCell(self._task.spec.local), 0, 0
        self._frozen_digest = self._stored = None
        self._task.resume({})

    def restore(self, step: int) -> None:
        store = self._store
        try:
            pin = store.pin(step)  # Another process may be training in this folder.
            progress = store.progress(step)
            self._check_dp(progress)
            self._check_quantisation()
            self._check_data(progress)
            if self.secret and self.secret.fingerprint != progress.secret:
                raise InputError(f"the secret in {store.folder} is not this run's; restore it from a backup")
            if not (self.read_only and progress == self._stored):
                weights = self._frozen_weights(progress) | store.weights(step)
                self._check_fit(weights)
                if self.read_only and self._task.config.keeps_other_weights:
                    weights |= store.averages(step)
                self._stage.load(self._sharing(weights), self._optimizer_state(step))
            pin.release()
        except Damaged as damage:
            log.warning("%s", damage)
            self._damaged.add(step)
            raise Interrupted(f"the {self._task.party.name}'s checkpoint of step {step} is damaged") from None
        self.cell = LossScaleCell(self._task.spec.local, progress.loss_scale, progress.good_steps)
        self.step, self.updates = step, progress.updates
        self._frozen_digest, self._stored = progress.frozen, progress
        self._task.resume(progress.data_terms)

    def save(self) -> str:
        """Returns the checkpoint's digest."""
        task, folder = self._task, self._store.folder
        if self._frozen and not self._frozen_digest:
            return_freed_memory()  # Or reading them again would add to the room that the activations took.
            self._frozen_digest = self._store.save_frozen(task.first_weights(self.secret).only(self._frozen))
        if task.party.reads == "labels" and not (self._stored and (folder / BASE).exists()):
            with writing(folder / BASE):
                task.save_base(folder)
        data_state = (task.dataset.data_state() if task.dataset else {}) | task.data_state
        if task.dataset and task.config.privacy.dp:
            data_state[DP_BUDGET] = self.dp_budget
        progress = Progress(
            run_id=self.run_id,
            step=self.step,
            updates=self.updates,
            loss_scale=self.cell.stored_scale,
            good_steps=self.cell.good_steps,
            data_terms=data_state,
            frozen=self._frozen_digest,
            secret=self.secret.fingerprint if self.secret else None,
        )
        digest = self._store.save(progress, *self._stage.state())
        self._damaged.discard(self.step)
        self._stored = progress
        return digest

    def release(self, keep: set[int]) -> pb.Released:
        self._keep_corrections()
        self._store.release(keep | set(lineage.read(self.folder).inherited))
        links.record(self.folder, self._protection)  # A quorum's first release comes before its first step.
        config = self._task.config
        if self._task.party.site != PROVIDER:
            history.record(self.folder, config)
        # A backbone's folder may be handed on, and a mask's patterns can be secret.
        is_private = config.privacy.mask and not self._task.party.reads
        saved.save(override(config, {"privacy.mask": None}) if is_private else config, self._store.folder)
        if self._mirror is None:
            return pb.Released()
        self._mirror.update(keep, self.run_id)
        return pb.Released(mirrors=True, pending=keep - self._mirror.copied)

    def _optimizer_state(self, step: int) -> Lazy:
        if not self.read_only:
            return self._store.optimizer(step)
        is_needed = self._task.job.mode is Mode.EVALUATE and not self._task.config.train.is_supervised
        return self._store.reference(step) if is_needed else Lazy.of({})

    def _check_dp(self, progress: Progress) -> None:
        """An owner does not rely on the scheduler to refuse this."""
        had_dp = DP_BUDGET in progress.data_terms
        if self._task.dataset and not self.read_only and had_dp != bool(self._task.config.privacy.dp):
            raise InputError(
                f"this run was started {'with' if had_dp else 'without'} privacy.dp; restore that to continue it, or"
                " choose another --out",
                public=True,
            )

    def _check_quantisation(self) -> None:
        """The adapters have learnt on top of the rounded weights, and an export rounds them as the folder says."""
        spec = self._task.spec
        if self.read_only or not any(one.can_be_quantised for one in spec.parameters.values()):
            return
        try:
            before = build(migrations.saved_settings(self.folder)).party(spec.party.name).frozen_precision
        except InputError:  # The file is damaged, and will be written again.
            return
        now = spec.local.frozen_precision
        if now != before and QUANTISED_BITS.keys() & {now, before}:
            raise InputError(
                f"this run was started with parties.{spec.party.role}.frozen_precision {before or 'unset'}; restore"
                " that to continue it, or choose another --out",
                public=True,
            )

    def _check_data(self, progress: Progress) -> None:
        dataset, config = self._task.dataset, self._task.config
        data = config.as_read_by(self._task.party.owner).data
        # Rows are held out by their places, so in changed files an evaluation would score training rows.
        must_match = not self.read_only or (data.eval_fraction and not data.eval)
        if not (dataset and must_match):
            return
        today, stored = dataset.data_state(), migrations.data_state(progress.data_terms, self.folder)
        if migrations.has_earlier_rows(stored):
            owner = self._task.party.owner
            corrections = migrations.corrections(stored, today, dataset.readings(), config, self.folder, owner)
            self._corrections = None if self.read_only else corrections
            stored = stored | corrections
        if key := first_difference(today, stored):
            remedy = ", or name other held-out files" if self.read_only else " to continue it, or choose another --out"
            other = ", or another tokenizer" if self._task.text_model else ""
            raise InputError(
                f"this run was started with another {wording_of(key)}{other}; restore that{remedy}", public=True
            )

    def _keep_corrections(self) -> None:
        """Only once every party is ready, so that a start which one of them refuses leaves no trace."""
        if self._corrections is None:
            return
        with writing(self.folder / migrations.ROWS_FILE):
            migrations.keep_corrections(self._corrections, self.folder)
        if self._corrections and self._task.party.reads == "labels":  # Both ends read the same rows.
            keys = [key for key in ("data.eval", "data.train") if any(id_.startswith(key) for id_ in self._corrections)]
            log.warning(
                "This splitfl corrects how the files of %s become rows. The run goes on from its weights at step"
                " %d with the corrected rows, so its losses from here on are not comparable with the earlier ones.",
                " and ".join(keys) or "data.train",
                self.step,
            )
        self._corrections = None

    def _sharing(self, weights: Lazy) -> Lazy:
        """Under `shared_weights`, the frozen ones of a language model come from files that other jobs map too."""
        local = self._task.spec.local
        if not (local.shared_weights and local.device == "cpu" and self._task.model):
            return weights
        names = [name for name in self._frozen if not quantised_as(local, self._task.spec.parameters[name])]
        frozen, folder = weights.only(names), Path(local.shared_weights)
        return weights | shared_weights.mapped(frozen, folder, lambda kind: frozen_type(local, len(kind.shape)))

    def _check_fit(self, weights: Lazy) -> None:
        """The code of a user's own model is no part of the job, and may have changed."""
        built = {name: parameter.shape for name, parameter in self._task.spec.parameters.items()}
        stored = {name: shape for name, (_, shape) in weights.layout.items()}
        if name := min((name for name, _ in built.items() ^ stored.items()), default=None):
            raise InputError(
                f"{name} is {stored.get(name, 'absent')} in the checkpoint, but {built.get(name, 'absent')} in the"
                " model; restore the model's code, or choose another --out"
            )

    def _frozen_weights(self, progress: Progress) -> Lazy:
        """All checkpoints share one copy, so there is no older one to fall back to. It is made again instead."""
        try:
            return self._store.frozen(progress.step)
        except Damaged as damage:
            if self.read_only:
                raise
            log.warning("%s. Writing it again from the first weights.", damage)
        self._store.save_frozen(self._task.first_weights(self.secret).only(self._frozen), progress.frozen)
        return self._store.frozen(progress.step)
