"""One checkpoint of a run, with the job that it belongs to."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

from splitfl.core.errors import InputError, RunError, write_error
from splitfl.core.files import Pin, sha256
from splitfl.core.tensors import Lazy
from splitfl.data.text import tokenizer
from splitfl.job import fingerprint, saved
from splitfl.job.keys import has
from splitfl.job.load import Settings, build, load, load_over, override, settings_of, with_owners
from splitfl.job.names import HEAD, PROVIDER, owner_of
from splitfl.job.schema import CAUSAL_LM, Config, Trait
from splitfl.job.topology import Party, Topology, topology_of
from splitfl.models import gguf
from splitfl.models.export import Destination, Dtype, Format
from splitfl.privacy import masking
from splitfl.runs import fetch
from splitfl.runs.checkpoints import lineage, manifest, migrations
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.runs.checkpoints.manifest import Commit, Manifest
from splitfl.runs.checkpoints.record import Damaged
from splitfl.runs.checkpoints.store import Store
from splitfl.tasks.registry import task_of
from splitfl.tasks.task import BASE


def records_folder(run: Path, owner: str | None = None) -> Path:
    """Where the manifest and the metrics are. At an owner's site in a federation, its head keeps its view of them."""
    own = [path.parent for path in sorted(run.glob(f"*-{HEAD}/{manifest.FILE}"))]
    if (run / manifest.FILE).exists() or not own:
        return run
    return min(own, key=lambda folder: owner_of(folder.name) != (owner or "").lower())


def open_manifest(run: Path, owner: str | None = None) -> Manifest:
    if found := manifest.read(records_folder(run, owner)):
        return found
    if partners_folder(run):
        raise InputError(f"{run} is a partner's part of a run, and only the labels' owner can run this command")
    raise InputError(f"{run} is not a run: it has no {manifest.FILE}")


def partners_folder(run: Path) -> Path | None:
    """If `run` is at the site of a partner by columns, which has no manifest."""
    for path in () if (run / manifest.FILE).exists() else sorted(run.glob(f"*/{saved.FILE}")):
        if path.parent.name in topology_of(build(migrations.saved_settings(path.parent))).partners:
            return path.parent
    return None


def committed_step(run: Path, which: str) -> int:
    """A partner knows only which of its checkpoints was committed last."""
    folder = partners_folder(run)
    if not folder:
        return open_manifest(run).choose(which).step
    last = lineage.read(folder).committed
    steps = [step for step in Store(folder).steps() if step <= last]
    step = last if which == "last" else int(which) if which.isdecimal() else None
    if step not in steps:
        raise InputError(
            f"{folder} has no checkpoint for --step {which:.40}; it has {', '.join(map(str, steps)) or 'none'}"
        )
    return int(step)


def reading(config: Config, folder: Path) -> Config:
    """For a party that reads its checkpoints in `folder`, and needs neither the pretrained model nor a step."""
    own = folder / BASE / tokenizer.FILE
    kept = {"data.tokenizer": str(own)} if own.exists() and config.data.tokenizer != tokenizer.BYTES else {}
    if config.data.chat_template and (template := folder / BASE / tokenizer.TEMPLATE).exists():
        kept["data.chat_template"] = str(template)
    if mask := config.privacy.mask:
        kept["privacy.mask.table"] = mask.table or str(folder / masking.TABLE)
        kept |= {"privacy.mask.terms": str(folder / masking.TERMS)} if mask.terms else {}
    return override(config, {"model.pretrained": None, "train.steps": 0, "train.epochs": None} | kept)


def check_mask(saved_job: Config, changed: Config) -> None:
    if saved_job.privacy.mask and not changed.privacy.mask:
        raise InputError("this run was trained with privacy.mask, which cannot be turned off")


def _check_gguf(job: Config, adapter: bool) -> None:
    """Before any weights are fetched."""
    if adapter:
        raise InputError("a GGUF file holds the merged model; export without --adapter, or without --format gguf")
    if task_of(job).name != CAUSAL_LM:
        raise gguf.refusal(f"splitfl writes GGUF for language models, and this run's task is {task_of(job).name}")
    gguf.require()


class StoredRun:
    """For as long as it exists, a process that trains in the same folders does not delete its checkpoint."""

    def __init__(
        self,
        run: Path,
        which: str = "last",
        elsewhere: Mapping[str, Sequence[Path]] | None = None,
        optional_sites: Sequence[str] = (),
        owner: str | None = None,
    ) -> None:
        """`elsewhere` has, by role, other places of the parties' folders. Those of `optional_sites` may be absent.

        Of a federation it holds the `owner`'s part, or else the parts of all the owners whose folders are here.
        """
        self.run, self._elsewhere = run, elsewhere or {}
        self.manifest = open_manifest(run, owner)
        while True:
            self.commit: Commit = self.manifest.choose(which)
            self.folders: dict[str, Path] = {}
            self._pins: list[Pin] = []
            try:
                self.topology = self._topology(owner)
                for party in sorted(self.topology.parties.values(), key=lambda party: party.site == PROVIDER):
                    is_hosted = party.site == PROVIDER and bool(load([self.head_folder / saved.FILE]).provider)
                    self._find(party, is_hosted or party.site in optional_sites)
                return
            except InputError:  # Training may have moved on, and released the checkpoint, since the manifest was read.
                earlier, self.manifest = self.manifest, open_manifest(run, owner)
                if self.manifest == earlier:
                    raise

    @property
    def head_folder(self) -> Path:
        return self.folders[self.topology.routes[0].last]

    @property
    def remote(self) -> list[str]:
        """The backbones whose folders are not here."""
        return [name for name in self.topology.parties if name not in self.folders]

    def job(self) -> Config:
        """As the head saved it, and never as a peer stated it, with each party's own local settings.

        The provider's device is not here, so its backbones take the head's.
        """
        head = load([self.head_folder / saved.FILE]).party(self.topology.routes[0].last)
        layers: list[Settings] = [migrations.saved_settings(self.head_folder)]
        for name, folder in self.folders.items():
            its = load([folder / saved.FILE])
            own = its.party(name).model_dump(mode="json")
            if self.topology.site_of(name) == PROVIDER and own["device"] != head.device:
                own |= {"device": head.device, "threads": head.threads, "precision": "fp32"}
            layers.append({f"parties.{name}.{key}": value for key, value in own.items()})
            if its.owners and (owner := owner_of(name)):
                layers.append(
                    {f"owners.{owner}.{key}": value for key, value in its.owners[owner].model_dump(mode="json").items()}
                )
        return load(base=[with_owners(layer, self.topology.owners) for layer in layers])

    def as_one_model(self) -> "StoredRun":
        """Narrows it to one owner's part, if it does not matter whose."""
        if (owners := self.topology.row_owners)[1:]:
            if self.job().ends_differ(self.commit.averaged):
                raise InputError(
                    f"each owner has a model of its own at this step; add --owner {' or '.join(owners):.400}"
                )
            self.topology = self._topology(owners[0])
            self.folders = {name: folder for name, folder in self.folders.items() if name in self.topology.parties}
        return self

    def config(self, files: Sequence[Path] = (), pairs: Sequence[str] = (), settings: Settings | None = None) -> Config:
        """The job for reading the checkpoints, under the user's overrides."""
        job = self.job()
        base = reading(job, self.head_folder)
        if job.privacy.mask and self.topology.row_owners[1:]:  # Each owner's table is in its own head's folder.
            base = override(base, {"privacy.mask.table": job.privacy.mask.table})
        tokenizers = [self.folders[route.last] / BASE / tokenizer.FILE for route in self.topology.routes]
        if len({path.exists() and sha256(path) for path in tokenizers}) > 1:
            raise InputError("the owners have different tokenizers; choose one owner with --owner")
        heads = [load([self.folders[route.last] / saved.FILE]) for route in self.topology.routes]
        if len({tuple(head.model.added_tokens or ()) for head in heads}) > 1:
            raise InputError("the owners have trained different added tokens; choose one owner with --owner")
        changed = load_over(settings_of(base) | (settings or {}), files, pairs)
        config = build(
            with_owners(settings_of(changed), self.topology.owners), {"model.pretrained": None, "train.steps": 0}
        )
        before, after = (fingerprint.job_fingerprint(one, resolved=True) for one in (base, config))
        fixed = {key: value for key, value in before.items() if has(key, Trait.MODEL)}
        if key := fingerprint.first_difference(fixed, after):
            raise InputError(f"{key} is {before[key]} in this run, and cannot be changed")
        check_mask(base, config)
        return config

    def weights(self, frozen: bool = True, averaged: bool = True, parties: Sequence[str] = ()) -> Lazy:
        """Of those `parties`, or of all. With `averaged`, moving averages take their place, if the run keeps those."""
        found, averaged = Lazy.of({}), averaged and self.job().keeps_other_weights
        try:
            chosen = {name: self.folders[name] for name in parties}
            for name, folder in (chosen or self.as_one_model().folders | self._fetched(frozen)).items():
                store, step = Store(folder), self.commit.parts[name].step
                found |= store.weights(step) | (store.frozen(step) if frozen else Lazy.of({}))
                found |= store.averages(step) if averaged else Lazy.of({})
        except Damaged as damage:
            raise RunError(f"{damage}; restore it, or choose another checkpoint with --step") from None
        # The files are read later, so whoever holds the result must hold the pins.
        return Lazy(found.layout, lambda name, _pins=self._pins: found[name])  # type: ignore[misc]

    def data_states(self) -> dict[str, DataState]:
        """By party: how it read its data."""
        steps = {name: self.commit.parts[name].step for name in self.folders}
        return {name: Store(self.folders[name]).progress(step).data_terms for name, step in steps.items()}

    def export(
        self, folder: Path, adapter: bool = False, *, format: Format = "safetensors", dtype: Dtype = "fp32"
    ) -> Path:
        """Returns the file that holds the weights."""
        for key, value, known in (("format", format, get_args(Format)), ("dtype", dtype, get_args(Dtype))):
            if value not in known:
                raise InputError(f"an export's {key} cannot be {value!r:.40}; choose one of {', '.join(known)}")
        job, branch = self.as_one_model().job(), self.manifest.branch
        if format == "gguf":
            _check_gguf(job, adapter)
        receipt = {"run_id": self.manifest.run_id, "branch": branch.id, "step": self.commit.step}
        if self.manifest.topology.row_owners[1:] and job.federation.ends != "shared":
            receipt["owner"] = self.topology.row_owners[0]
        if job.model.pretrained and Path(job.model.pretrained).resolve() == folder.resolve():
            raise InputError(f"{folder} is this run's model.pretrained; choose an empty folder")
        destination = Destination(folder, self.head_folder / BASE, receipt, branch.replaces, format, dtype)
        try:
            return task_of(job).export(destination, job, self.weights(frozen=not adapter), adapter, self.data_states())
        except OSError as error:
            raise write_error(f"the model to {folder}", error) from None

    def _fetched(self, frozen: bool) -> dict[str, Path]:
        """The folders of the backbones that are at the provider's service."""
        job, folders = self.job(), {name: self.run / fetch.FOLDER / name for name in self.remote}
        for name, folder in folders.items() if job.provider else ():
            fetch.fetch(job, self.run, name, self.commit.parts[name], Store(folder), frozen)
        return folders if job.provider else {}

    def _topology(self, owner: str | None) -> Topology:
        whole, holders = self.manifest.topology, set(filter(None, map(owner_of, self.commit.parts)))
        if whole.by_columns:
            if owner:
                raise InputError("by columns, the owners have one model together; leave out --owner")
            return whole
        if owner and owner.lower() not in holders:
            raise InputError(
                f"{whole.owner_named(owner)} has no part in the checkpoint of step {self.commit.step}, or not in this"
                " folder; choose another --step, or start the run again with that owner, which brings it up to date"
            )
        if not holders:
            return whole
        places = [self.run, *self._elsewhere.get(HEAD, ())]
        here = [
            one
            for one in holders
            if any(f"{one}-{HEAD}" == place.name or (place / f"{one}-{HEAD}").exists() for place in places)
        ]
        chosen = [owner.lower()] if owner else here or sorted(holders)
        shape = fingerprint.settings_in(fingerprint.topology_fingerprint(self.manifest.job))
        return topology_of(build(shape, {"owners": chosen, "federation.min_owners": None}))

    def _find(self, party: Party, optional: bool) -> None:
        places = [inner for place in self._elsewhere.get(party.role, ()) for inner in (place / party.name, place)]
        part, others = self.commit.parts[party.name], []
        step, digest = part.step, part.digest
        copy = Store(self.run / fetch.FOLDER / party.name)
        fetched = [copy.folder] if (copy.path(step) / fetch.WHOLE).exists() else []
        for store in map(Store, places or [self.run / party.name, *fetched]):
            try:
                pin = store.pin(step)
            except Damaged:
                continue
            if store.digest(step) == digest:
                self._pins.append(pin)
                self.folders[party.name] = store.folder
                return
            others.append(store.path(step))
        if others:
            raise RunError(f"{others[0]} is not the checkpoint of the {party.name} that the scheduler committed")
        if not optional:
            raise InputError(
                f"{Store(places[-1] if places else self.run / party.name).path(step)} is missing or incomplete;"
                f" copy the {party.name}'s folder into {self.run}, or name it with --{party.role}"
            )
