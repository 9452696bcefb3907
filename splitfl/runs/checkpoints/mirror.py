"""Copies of committed checkpoints in an object store. They are made beside training, which never waits for them."""

import functools
import json
import logging
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from splitfl.core import files, object_store, sftp, urls
from splitfl.core.errors import InputError, RunError
from splitfl.runs.checkpoints import lineage, manifest
from splitfl.runs.checkpoints.record import Damaged
from splitfl.runs.checkpoints.store import INDEX, Store
from splitfl.transport import job_key

_RETRY_SECONDS = 1.0
# In a row. Credentials that are being renewed can be refused once.
_MAX_REFUSALS = 3
# How long a process that ends lets a copy or a deletion go on.
_CLOSING_SECONDS = 10.0

log = logging.getLogger(__name__)


class _Mirror:
    def __init__(self, url: str, folder: Path) -> None:
        self._url, self._folder = urls.shown(url), folder
        self._open = functools.cache(functools.partial(object_store.open_store, url, "mirror"))
        # A URL that no client can open is refused now. A server that is down is waited for when it is needed.
        with suppress(object_store.Unreachable, object_store.Refused), self._reaching():
            self._open()
        self._task: Callable[[], None] | None = None
        self._lock, self._working = threading.Lock(), False
        self._worker: threading.Thread | None = None
        self._closing, self._cancelled = threading.Event(), False
        # The steps that are whole in the store.
        self.copied: set[int] = set()
        self.refusal: InputError | None = None

    def close(self) -> None:
        """Returns once nothing more will be written. A later write could undo the copies of the next start."""
        self._closing.set()
        if self._worker:
            self._worker.join(_CLOSING_SECONDS)
            self._cancelled = True
            self._worker.join()

    @property
    def _remote(self) -> Any:
        return self._open()[0]

    @property
    def _root(self) -> str:
        return self._open()[1]

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """A client such as SFTP's never connects again by itself, so the next try after an outage gets a new one."""
        try:
            with object_store.reaching():
                yield
        except object_store.Unreachable:
            self._open.cache_clear()
            raise

    def _has(self, name: str) -> bool:
        return object_store.exists(self._remote, f"{self._root}/{name}")

    def _listed(self) -> dict[str, int]:
        """Each file's size."""
        found = object_store.sizes_under(self._remote, self._root)
        sizes = {path.removeprefix(self._root).lstrip("/"): size for path, size in found.items()}
        return {name: size for name, size in sizes.items() if not any(part.startswith(".") for part in name.split("/"))}

    def _has_checkpoint(self) -> bool:
        return any(name.endswith(f"/{INDEX}") for name in self._listed())

    def _writer(self) -> Any:
        """The store, for one write."""
        if self._cancelled:
            raise object_store.Unreachable("the process is ending")
        return self._remote

    @contextmanager
    def _replacing(self, path: str, mode: int | None) -> Iterator[str]:
        """Yields where to write. An object store replaces a file in one step, and a disk needs a draft for that.

        On a disk, the `mode` keeps a secret private.
        """
        if "file" in self._remote.protocol:
            with files.replacing(Path(path)) as draft:
                if mode is not None:
                    draft.touch(mode)
                yield str(draft)
        elif "sftp" in self._remote.protocol:
            with sftp.replacing(self._writer(), path, mode) as remote_draft:
                yield remote_draft
        else:
            yield path

    def _patiently(self, task: Callable[[], None], patience: float) -> None:
        """A process with an empty folder must know whether the store has its run before it starts a new one."""
        deadline, told = time.monotonic() + patience, False
        while True:
            try:
                with self._reaching():
                    return task()
            except object_store.Refused as error:
                raise InputError(
                    f"cannot read the mirror {self._url}: {error}; check its URL and the credentials"
                ) from None
            except object_store.Unreachable as error:
                if time.monotonic() > deadline:
                    raise RunError(f"cannot read the mirror {self._url}: {error}") from None
                if not told:
                    told = True
                    log.warning("Waiting for the mirror %s: %s", self._url, error)
                time.sleep(_RETRY_SECONDS)

    def _submit(self, task: Callable[[], None]) -> None:
        """It takes the place of any that has not succeeded yet."""
        if self.refusal:
            raise self.refusal
        with self._lock:
            self._task = task
            if not self._working:
                self._working = True
                self._worker = threading.Thread(target=self._work, name="mirror", daemon=True)
                self._worker.start()

    def _work(self) -> None:
        """A failed task is tried again until the mirror is closed, unless the store keeps refusing it."""
        failing, refusals = False, 0
        while True:
            with self._lock:
                task, self._task = self._task, None
                if task is None:
                    self._working = False
                    return
            try:
                with self._reaching():
                    task()
                failing, refusals = False, 0
            except InputError as refusal:
                self.refusal = refusal
            except (object_store.Unreachable, object_store.Refused) as error:
                refusals = refusals + 1 if isinstance(error, object_store.Refused) else 0
                if refusals >= _MAX_REFUSALS:
                    self.refusal = InputError(
                        f"cannot write to the mirror {self._url}: {error}; check its URL and the credentials."
                        " The same command continues from the checkpoints on this disk"
                    )
                    continue
                if not (failing or refusals or self._task or self._closing.is_set()):
                    failing = True
                    log.warning(
                        "Cannot write to the mirror %s: %s. Training goes on, and it catches up.", self._url, error
                    )
                closing = self._closing.wait(_RETRY_SECONDS)
                with self._lock:
                    self._task = None if closing else self._task or task

    def _make_folder(self, path: str) -> None:
        """An object store has no folders. Its client would make a bucket, which credentials for a prefix may not."""
        if self._url.partition("://")[0] not in object_store.BUCKET_STORES:
            self._remote.makedirs(path, exist_ok=True)

    def _check_run(self, theirs: str, ours: str) -> None:
        if theirs != ours:
            raise InputError(f"the mirror {self._url} holds another run; give this one a folder of its own")


class _Peek(_Mirror):
    def fetch(self, name: str, is_party: bool, patience: float) -> bool:
        """That one file, if the mirror has it, and also a party's checkpoint or the scheduler's manifest."""

        def copy() -> None:
            if self._has(name) and (self._has_checkpoint() if is_party else self._has(manifest.FILE)):
                self._remote.get_file(f"{self._root}/{name}", str(self._folder / name))

        self._patiently(copy, patience)
        return (self._folder / name).exists()


@contextmanager
def peeking(url: str, party: str | None, name: str, patience: float) -> Iterator[Path | None]:
    """A temporary folder with that file of the party's, or of the scheduler's. None if it has no checkpoint there."""
    place = f"{url.rstrip('/')}/{party}" if party else url
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) if _Peek(place, Path(folder)).fetch(name, bool(party), patience) else None


class ManifestMirror(_Mirror):
    """The scheduler's files. The manifest is written last and read last, so where it is, the others are."""

    def __init__(self, url: str, run: Path, companions: list[str], patience: float) -> None:
        super().__init__(url, run)
        self._companions, self._patience = companions, patience
        self._current: tuple[manifest.Commit, ...] = ()
        if not (run / manifest.FILE).exists():
            self._patiently(self._fetch, patience)

    def claim(self, current: manifest.Manifest, newest: int, must_know: bool) -> set[str]:
        """Refuses a mirror of another copy, or one that is past the step `newest`. Returns the branch that it holds.

        Unless the folder `must_know` now, a store that cannot be read is asked again before it is first written to.
        """
        found: set[str] = set()

        def check() -> None:
            found.update(self._check(current, newest))

        if must_know:
            self._patiently(check, self._patience)
        else:
            with suppress(object_store.Unreachable, object_store.Refused), self._reaching():
                check()
        return found

    def update(self, current: manifest.Manifest, newest: int) -> None:
        def copy() -> None:
            if not self.copied:
                self._check(current, newest)
            self._make_folder(self._root)
            for name in self._companions:
                if (self._folder / name).exists():
                    self._write(name, (self._folder / name).read_bytes())
            if job_key.is_in(self._folder):
                self._write(job_key.FILE, (self._folder / job_key.FILE).read_bytes())
            self._write(manifest.FILE, current.model_dump_json(indent=2).encode())
            self.copied, self._current = {commit.step for commit in current.checkpoints}, current.checkpoints

        if current.checkpoints and self._current != current.checkpoints:
            self._submit(copy)

    def _write(self, name: str, data: bytes) -> None:
        with self._replacing(f"{self._root}/{name}", 0o600 if name == job_key.FILE else None) as draft:
            self._writer().pipe_file(draft, data)

    def _read(self) -> manifest.Manifest | None:
        if not self._has(manifest.FILE):
            return None
        return manifest.parse(self._remote.cat_file(f"{self._root}/{manifest.FILE}"), f"{self._url}/{manifest.FILE}")

    def _check(self, current: manifest.Manifest, newest: int) -> set[str]:
        if not (theirs := self._read()):
            return set()
        self._check_run(theirs.run_id, current.run_id)
        if current.branch.takeover or theirs.branch.id in current.branch.replaces:
            return {theirs.branch.id}
        if theirs.branch.id != current.branch.id:
            raise InputError(
                f"the mirror {self._url} belongs to another copy of this run's folder; give this one a mirror of its"
                " own, or give that copy up with: splitfl restore RUN"
            )
        if (step := max((commit.step for commit in theirs.checkpoints), default=0)) > newest:
            raise InputError(
                f"this folder is an old copy: it ends at step {newest}, and the mirror {self._url} has step {step};"
                " start with an empty folder to fetch that, or give up the later steps with: splitfl restore RUN"
            )
        return {theirs.branch.id}

    def _fetch(self) -> None:
        if not (found := self._read()):
            return
        log.info("Fetching the run from %s", self._url)
        files.make_folder(self._folder)
        for name in (*self._companions, job_key.FILE):
            if self._has(name):
                with files.replacing(self._folder / name) as draft:
                    self._remote.get_file(f"{self._root}/{name}", str(draft))
                    if name == job_key.FILE:
                        draft.chmod(0o600)
        branch = found.branch.model_copy(update={"takeover": "fetched"})
        manifest.write(self._folder, found.model_copy(update={"branch": branch}))


class StoreMirror(_Mirror):
    """A party's folder. A checkpoint's index is written last and deleted first."""

    def __init__(
        self,
        url: str,
        store: Store,
        local_only: Collection[str],
        patience: float,
        outside: Mapping[str, Path] | None = None,
    ) -> None:
        """`outside` has the party's files that are not in its folder, by the names that they have in the mirror."""
        super().__init__(f"{url.rstrip('/')}/{store.folder.name}", store.folder)
        self._store, self._local_only, self._outside = store, {*local_only, lineage.FILE}, outside or {}
        self._shared_copied = False
        if not all(path.exists() for path in self._outside.values()):
            self._patiently(self._fetch_outside, patience)
        if not store.held():
            self._patiently(self._fetch, patience)
        elif lineage.is_copy(store.folder):
            self._patiently(self._check_unused, patience)

    def update(self, keep: set[int], run_id: str) -> None:
        self.copied &= keep
        if keep:
            self._submit(lambda: self._copy(keep, run_id))

    def _check_unused(self) -> None:
        """A scheduler at another site, or with another mirror, cannot tell that this one is the original's."""
        if self._has_checkpoint():
            raise InputError(
                f"the mirror {self._url} belongs to another copy of this run's folder; give this one a mirror of its"
                " own, or give that copy up with: splitfl restore RUN"
            )

    def _copy(self, keep: set[int], run_id: str) -> None:
        listed = self._listed()
        indexes = {
            name.split("/")[0]: self._remote.cat_file(f"{self._root}/{name}")
            for name in listed
            if name.endswith(f"/{INDEX}")
        }
        for index in indexes.values():
            self._check_run(json.loads(index)["progress"]["run_id"], run_id)

        def is_there(path: Path) -> bool:
            return listed.get(self._name_of(path)) == path.stat().st_size

        shared = [path for path in self._folder.glob("[!.]*") if not path.name.startswith("step-")]
        inside = [inner for entry in shared for inner in [entry, *entry.rglob("[!.]*")]]
        paths = {self._name_of(path): path for path in inside} | dict(self._outside)
        for name, path in paths.items():
            is_current = name in listed if self._shared_copied else indexes and path.is_file() and is_there(path)
            if path.is_file() and name not in self._local_only and not is_current:
                self._put(path)
        self._shared_copied = True
        for step in sorted(keep, reverse=True):
            try:
                is_whole = self._copy_step(step, indexes, is_there)
            except FileNotFoundError:
                if (self._store.path(step) / INDEX).exists():  # Otherwise it was released while it was being copied.
                    raise
                is_whole = False
            self.copied = self.copied | {step} if is_whole else self.copied - {step}
        kept = tuple(f"{self._store.path(step).name}/" for step in keep)
        # As on the disk, a checkpoint stays until the run has passed it.
        older = [name for name in listed if name.startswith("step-") and name < max(kept)]
        self._remove([name for name in older if not name.startswith(kept)])

    def _copy_step(self, step: int, indexes: dict[str, bytes], is_there: Callable[[Path], bool]) -> bool:
        """Returns whether the store now has all of it."""
        folder = self._store.path(step)
        if indexes.get(folder.name) == (folder / INDEX).read_bytes() and all(map(is_there, folder.glob("[!.]*"))):
            return True
        self.copied = self.copied - {step}
        try:
            self._store.verify(step)
        except Damaged:  # A copy would pass for whole, and the step's replay would never replace it.
            return False
        if folder.name in indexes:
            self._remove([f"{folder.name}/{INDEX}"])
        for path in sorted(folder.iterdir(), key=lambda path: path.name == INDEX):
            self._put(path)
        return True

    def _name_of(self, path: Path) -> str:
        outside = {place: name for name, place in self._outside.items()}
        return outside.get(path) or str(path.relative_to(self._folder))

    def _put(self, path: Path) -> None:
        target = f"{self._root}/{self._name_of(path)}"
        self._make_folder(target.rpartition("/")[0])
        with self._replacing(target, stat.S_IMODE(path.stat().st_mode)) as draft:
            self._writer().put_file(str(path), draft)

    def _remove(self, names: list[str]) -> None:
        for name in sorted(names, key=lambda name: not name.endswith(INDEX)):
            self._writer().rm_file(f"{self._root}/{name}")

    def _fetch_outside(self) -> None:
        for name, path in self._outside.items():
            if not path.exists() and self._has(name):
                files.make_folder(path.parent)
                with files.replacing(path) as draft:
                    draft.touch(0o600)
                    draft.write_bytes(self._remote.cat_file(f"{self._root}/{name}"))

    def _fetch(self) -> None:
        listed, draft = self._listed().keys() - self._outside.keys(), self._folder / ".fetched"
        whole = {name.split("/")[0] for name in listed if name.endswith(f"/{INDEX}")}
        shutil.rmtree(draft, ignore_errors=True)
        for name in listed:
            if whole and (not name.startswith("step-") or name.split("/")[0] in whole):
                (draft / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._remote.get_file(f"{self._root}/{name}", str(draft / name))
                (draft / name).chmod(0o600)
        if whole:
            committed = max(Store(draft).steps(), default=0)
            fetched = lineage.Lineage(place=lineage.Place.of(self._folder), committed=committed, fetched=True)
            lineage.write(self._folder, fetched)
        for path in sorted(draft.glob("*"), key=lambda path: path.name.startswith("step-")):
            shutil.rmtree(self._folder / path.name, ignore_errors=True)
            path.replace(self._folder / path.name)
