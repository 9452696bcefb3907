"""Upstream's data join, on splitfl's intersection: both sides write the shared rows as MindRecord, in one order."""

import argparse
import functools
import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import mindspore.dataset
import numpy as np
from mindspore import Tensor
from mindspore.mindrecord import FileWriter
from pydantic import BaseModel, Field

from splitfl.compat.communicator import ServerConfig, VerticalFederatedCommunicator
from splitfl.core.errors import InputError
from splitfl.data import ids
from splitfl.data.files.tables import Table
from splitfl.federation.vertical import intersection
from splitfl.federation.vertical.aligner import MAX_IDS
from splitfl.job import yaml_text

_CONVERTERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("int32", "int64"), lambda text: int(re.sub(r"\.0*$", "", text))),
    **dict.fromkeys(("float32", "float64"), float),
    "string": str,
    "bytes": str.encode,
}
_OUTPUT = re.compile(r"mindrecord_[\d_]+(\.db)?")


class _Terms(BaseModel):
    """The leader's hold for both sides."""

    primary_key: str = "oaid"
    bucket_num: Annotated[int, Field(ge=1, le=1_000_000)] = 5
    shard_num: Annotated[int, Field(ge=1, le=1000)] = 1


class _Settings(_Terms, arbitrary_types_allowed=True):
    role: Literal["leader", "follower"]
    main_table_files: Path | list[Path]
    output_dir: Path
    data_schema_path: Path
    store_type: Literal["csv"] = "csv"
    join_type: Literal["psi"] = "psi"
    communicator: VerticalFederatedCommunicator | None = None


class FLDataWorker:
    def __init__(self, config: Mapping[str, Any] | None = None, **keywords: Any) -> None:
        """Takes upstream's keys as a dict or as keywords. It launches a communicator, unless it is given one."""
        given = {**(config or {}), **keywords}
        self._settings = settings = _Settings.model_validate(given)
        self._communicator = settings.communicator or _launched(
            *(str(given[key]) for key in ("server_name", "http_server_address")),
            *(str(given[key]) for key in ("remote_server_name", "remote_server_address")),
            json.dumps({key: given[key] for key in ("enable_ssl", "tls", "allow_plaintext") if key in given}),
        )

    def communicator(self) -> VerticalFederatedCommunicator:
        return self._communicator

    def do_worker(self) -> None:
        settings, channel = self._settings, _Channel(self._communicator)
        if leads := settings.role == "leader":
            channel.send(channel.peer, settings.model_dump_json(include=set(_Terms.model_fields)).encode())
        terms = settings if leads else _Terms.model_validate_json(channel.receive(channel.peer))
        try:
            schema = _schema(settings.data_schema_path)
            keys, rows = _read(settings.main_table_files, terms.primary_key, schema)
        except InputError as error:
            raise ValueError(str(error)) from None
        channel.send(channel.peer, len(keys).to_bytes(8, "little"))
        count = min(MAX_IDS, int.from_bytes(channel.receive(channel.peer), "little"))
        if leads:
            shared = intersection.lead(channel, keys, {channel.peer: count})
        else:
            shared = intersection.follow(channel, keys, channel.peer, count)
        if not shared.any():
            raise ValueError(f"the two sides share no {terms.primary_key}; check that both write it alike")
        _write(settings.output_dir, schema, [rows[index] for index in np.flatnonzero(shared)], terms)

    export = do_worker


def load_mindrecord(input_dir: str | os.PathLike[str], seed: int = 0, **kwargs: Any) -> Any:
    """Both sides get their rows in the same order, if they give the same `seed`. `kwargs` go to `MindDataset`."""
    paths = sorted(str(path.with_suffix("")) for path in Path(input_dir).glob("*.db"))
    if not paths:
        raise ValueError(f"{input_dir} holds no MindRecord file; run FLDataWorker first")
    mindspore.dataset.config.set_seed(seed)
    return mindspore.dataset.MindDataset(paths, **kwargs)


def get_config(cfg_file: str | os.PathLike[str]) -> argparse.Namespace:
    """The file's keys. The command line may override each with --KEY."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for key, default in yaml_text.read(Path(cfg_file)).items():
        parse = str if isinstance(default, str) else functools.partial(yaml_text.parse, source=f"--{key}")
        parser.add_argument(f"--{key}", type=parse, default=default)
    return parser.parse_known_args()[0]


@functools.cache
def _launched(name: str, address: str, peer: str, peer_address: str, security: str) -> VerticalFederatedCommunicator:
    """Scripts make one worker for their training data and another for the rest, on the same port."""
    both = ServerConfig(name, address), ServerConfig(peer, peer_address)
    (communicator := VerticalFederatedCommunicator(*both, **json.loads(security))).launch()
    return communicator


class _Channel:
    def __init__(self, communicator: VerticalFederatedCommunicator) -> None:
        remote = communicator.remote_server_config()
        self._communicator, self.peer = communicator, (remote[0] if isinstance(remote, list) else remote).server_name

    def send(self, peer: str, data: bytes) -> None:
        """Behind one byte, since a tensor cannot be empty."""
        self._communicator.send_tensors(peer, {"bytes": Tensor(np.frombuffer(b"\0" + data, np.uint8).copy())})

    def receive(self, peer: str) -> bytes:
        return self._communicator.receive(peer)["bytes"].asnumpy().tobytes()[1:]


def _schema(path: Path) -> dict[str, str]:
    found = yaml_text.read(path)
    entries = found.items() if isinstance(found, dict) else ()
    types = {name: entry.get("type") if isinstance(entry, dict) else None for name, entry in entries}
    if not types or any(kind not in tuple(_CONVERTERS) for kind in types.values()):
        raise InputError(f"{path} should give each column a type, which is one of {', '.join(_CONVERTERS)}")
    return {name: str(kind) for name, kind in types.items()}


def _read(given: Path | list[Path], key: str, schema: Mapping[str, str]) -> tuple[list[str], list[dict[str, Any]]]:
    """The ids and their rows, in the order of the ids."""
    folders = given if isinstance(given, list) else [given]
    paths = [path for one in folders for path in (sorted(one.glob("[!.]*")) if one.is_dir() else [one])]
    keys, rows, places = [], [], []
    for path in paths:
        for record in Table(path, [name.lower() for name in (key, *schema)], print, as_csv=True).records():
            cells = {name.lower(): cell for name, cell in record.value.items()}
            places.append(f"{path}, line {record.number}")
            try:
                keys.append(ids.normalised([cells[key.lower()]]))
                rows.append({name: _CONVERTERS[kind](cells[name.lower()]) for name, kind in schema.items()})
            except KeyError as error:
                raise InputError(f"{places[-1]} has no column {error}") from None
            except ValueError as error:
                raise InputError(f"{places[-1]} does not fit the schema: {error}") from None
    order = ids.in_order(keys, key, places.__getitem__)
    return [keys[index] for index in order], [rows[index] for index in order]


def _write(folder: Path, schema: Mapping[str, str], rows: Sequence[dict[str, Any]], terms: _Terms) -> None:
    """In place of an earlier join's files, whose rows would no longer match the other side's."""
    folder.mkdir(parents=True, exist_ok=True)
    # A part of the files, as a full disk leaves it, would pass for a whole join.
    with tempfile.TemporaryDirectory(prefix=".draft", dir=folder) as draft:
        _write_shards(Path(draft), schema, rows, terms)
        for path in (path for path in list(folder.iterdir()) if _OUTPUT.fullmatch(path.name)):
            path.unlink()
        for path in list(Path(draft).iterdir()):
            path.rename(folder / path.name)


def _write_shards(folder: Path, schema: Mapping[str, str], rows: Sequence[dict[str, Any]], terms: _Terms) -> None:
    count = min(len(rows), terms.bucket_num * terms.shard_num)
    for number in range(count):
        bucket, shard = divmod(number, terms.shard_num)
        name = f"mindrecord_{bucket}_{shard}" if terms.shard_num > 1 else f"mindrecord_{bucket}"
        writer = FileWriter(str(folder / name))
        writer.add_schema({name: {"type": kind} for name, kind in schema.items()})
        writer.write_raw_data(list(rows[number::count]))
        writer.commit()
