"""A disk that fills up at a chosen write. It stands below Python's buffers, as a real one does."""

import builtins
import errno
import io
import os
import threading
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest

import splitfl

SOURCE = str(Path(splitfl.__file__).parent)


class FullDisk:
    """Counts what needs room in `folder`. Whatever `fills` picks is done in part, and all after it fails."""

    def __init__(self, folder, fills=lambda number, place: True):
        self.folder, self._fills, self._lock = str(folder), fills, threading.Lock()
        self.is_full = self.is_cut = False
        # Of each write: its kind, and the lines of splitfl that led to it.
        self.places = []

    @contextmanager
    def mounted(self):
        with pytest.MonkeyPatch.context() as patch:
            for module in (io, builtins):
                patch.setattr(module, "open", self._opening(io.open if module is io else builtins.open))
            patch.setattr(os, "open", self._failing(os.open, _creates))
            patch.setattr(os, "mkdir", self._failing(os.mkdir, _is_new_folder))
            patch.setattr(os, "fsync", self._failing(os.fsync, _named))
            yield self

    def has_room(self, kind, path):
        if not os.path.realpath(path).startswith(self.folder):
            return True
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
        ours = [(Path(name).name, line) for name, line in frames if name.startswith(SOURCE)]
        with self._lock:
            self.places.append(place := (kind, *ours[:3]))
            self.is_full = self.is_full or self._fills(len(self.places), place)
            return not self.is_full

    def _failing(self, call, needs_room):
        def failing(*arguments, **options):
            path = needs_room(*arguments)
            if path and not self.has_room(call.__name__, path):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), os.fspath(path))
            return call(*arguments, **options)

        return failing

    def _opening(self, plain):
        disk = self

        class Raw(io.FileIO):
            def write(self, data):
                if disk.has_room("write", self.name):
                    return super().write(data)
                if not disk.is_cut:
                    disk.is_cut = True
                    return super().write(bytes(data)[: len(data) // 2 + 1])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        def opening(path, mode="r", buffering=-1, encoding=None, errors=None, newline=None, *more, **options):
            is_written = not isinstance(path, int) and mode[0] in "wax" and not options
            if not (is_written and os.path.realpath(path).startswith(self.folder)):
                return plain(path, mode, buffering, encoding, errors, newline, *more, **options)
            file = io.BufferedWriter(Raw(path, mode[0]))
            return file if "b" in mode else io.TextIOWrapper(file, encoding, errors, newline)

        return opening


def _creates(path, flags, *_):
    return flags & os.O_CREAT and not os.path.lexists(path) and path


def _is_new_folder(path, *_):
    return not os.path.lexists(path) and path


def _named(descriptor):
    return os.path.realpath(f"/dev/fd/{descriptor}")
