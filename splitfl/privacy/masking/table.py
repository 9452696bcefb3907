"""The owner's table of stand-ins: a file that only grows, and that several processes can share.

Its first line has the format's version and the secret. Each other line is [kind, identity, value, stand-in].
"""

import hashlib
import hmac
import itertools
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random

from filelock import FileLock

from splitfl.core import files, seeds
from splitfl.core.errors import InputError, full_disk_as_error, reason
from splitfl.privacy.masking import forms
from splitfl.privacy.masking.passage import Found
from splitfl.privacy.masking.phrases import Phrases, bare

_VERSION = 1


class Table:
    def __init__(self, path: Path, may_create: bool, reserved: Phrases) -> None:
        """No stand-in is one of the `reserved` phrases, or a value that the table has."""
        self.path, self._reserved, self._read_bytes = path, reserved, 0
        self.stand_ins: dict[str, str] = {}
        self.values: dict[str, str] = {}
        # By the letters and digits of a stand-in or of a value: the identity that it belongs to.
        self._holders: dict[str, str] = {}
        self._transaction: ExitStack | None = None
        # The lines of the open transaction. None until it has taken the lock.
        self._unwritten: list[bytes] | None = None
        if not path.exists():
            if not may_create:
                raise InputError(f"{path} is missing; this run's stand-ins follow from it, so restore it from a backup")
            self._create()
        self.refresh()

    @property
    def fingerprint(self) -> str:
        return self._derive("fingerprint").hex()

    def add(self, values: Mapping[str, Found]) -> None:
        """Gives each a stand-in, unless it has one."""
        if all(value in self.stand_ins for value in values):
            return
        with self.transaction():
            lines = self._begin()
            for value, found in values.items():
                self._holders.setdefault(bare(value), forms.identity(value, found))
            for value, found in values.items():
                if value not in self.stand_ins:
                    row = [found.kind, forms.identity(value, found), value, self._choose(value, found)]
                    lines.append(json.dumps(row).encode() + b"\n")
                    self._enter(*row[1:])

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """What is added within it is written at its end. After any error, the table is as it was, here and on disk."""
        if self._transaction is not None:
            yield
            return
        try:
            with ExitStack() as self._transaction:
                yield
        finally:
            self._transaction = self._unwritten = None

    def _begin(self) -> list[bytes]:
        """A transaction takes the lock only once it has something to add."""
        assert self._transaction is not None
        if self._unwritten is None:
            self._unwritten = self._transaction.enter_context(self._adding())
        return self._unwritten

    @contextmanager
    def _adding(self) -> Iterator[list[bytes]]:
        with self._locked():
            self.refresh()
            sizes = [(entries, len(entries)) for entries in (self.stand_ins, self.values, self._holders)]
            lines: list[bytes] = []
            try:
                yield lines
                data = b"".join(lines)
                os.truncate(self.path, self._read_bytes)  # A crash may have left a part of a line.
                files.append(self.path, data)
                self._read_bytes += len(data)
            except BaseException:
                for entries, size in sizes:
                    while len(entries) > size:
                        entries.popitem()
                raise

    def sync(self) -> None:
        with self._using():
            files.sync(self.path)

    def refresh(self) -> None:
        """Reads what other processes have added."""
        with self._using(), self.path.open("rb") as file:
            file.seek(self._read_bytes)
            try:
                if not self._read_bytes:
                    self._open(file.readline())
                for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                    # After a failed write, an earlier release left a part of a line and zeros before the next one.
                    self._enter(*json.loads(line.rpartition(b"\0")[2])[1:])
                    self._read_bytes += len(line)
            except (ValueError, KeyError, TypeError, AttributeError):
                raise InputError(
                    f"{self.path} is damaged, or no table of stand-ins; restore it from a backup"
                ) from None

    def _open(self, line: bytes) -> None:
        if (header := json.loads(line))["format_version"] > _VERSION:
            raise InputError(f"a newer splitfl wrote {self.path}; upgrade this one")
        self._secret, self._read_bytes = bytes.fromhex(header["secret"]), len(line)

    def _choose(self, value: str, found: Found) -> str:
        identity = forms.identity(value, found)
        tries = (forms.make(value, found, Random(self._derive(identity, one)), one) for one in itertools.count())
        return next(
            one
            for one in tries
            if self._holders.get(bare(one), identity) == identity
            and bare(one) != bare(value)
            and one not in self._reserved
        )

    def _enter(self, identity: str, value: str, stand_in: str) -> None:
        self.stand_ins[value] = stand_in
        self.values.setdefault(stand_in, value)
        self._holders.setdefault(bare(value), identity)
        self._holders[bare(stand_in)] = identity

    def _create(self) -> None:
        files.make_folder(self.path.parent)
        with self._locked():
            if not self.path.exists():
                with files.replacing(self.path) as draft:
                    draft.touch(0o600)
                    draft.write_text(json.dumps({"format_version": _VERSION, "secret": secrets.token_hex(32)}) + "\n")

    def _derive(self, *key: object) -> bytes:
        return hmac.digest(self._secret, seeds.digest(*key), hashlib.sha256)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._using(), FileLock(self.path.with_name(f".{self.path.name}.lock")):
            yield

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with full_disk_as_error():
                yield
        except OSError as error:
            raise InputError(f"cannot use {self.path} (privacy.mask.table): {reason(error)}") from None
