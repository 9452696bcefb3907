"""Kits: the key, the certificates and the site file of one process, or of one site that has made its own key."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from splitfl.core import files, outputs
from splitfl.core.errors import InputError, write_error
from splitfl.job.load import Settings, load, read_file
from splitfl.job.names import owner_of
from splitfl.job.schema import Config
from splitfl.job.topology import Topology, topology_of
from splitfl.transport import authority
from splitfl.transport.authority import CA_CERTIFICATE, CERTIFICATE, KEY, Authority
from splitfl.transport.security import direct_route, host_and_port, is_loopback

SITE_FILE = "site.yaml"
_SITE_COMMENT = "'s site file. The paths under tls are relative to it.\n"
_REMEDY = "move it, or choose another folder"
_SITE_FILE_KIND = outputs.Kind(
    "a site file that splitfl wrote", lambda path: _SITE_COMMENT.encode() in outputs.start_of(path), _REMEDY
)
_REQUEST_KIND = outputs.Kind("a request that splitfl wrote", authority.is_own_request, _REMEDY)
CERTIFICATE_KIND = outputs.Kind("a certificate that splitfl issued", authority.is_own_certificate, _REMEDY)


def provision(folder: Path, config: Config, days: int) -> list[str]:
    """Writes the kits that `folder` lacks, under its CA if it has one, and returns their names.

    Beside them goes SITE.yaml for each site, which stands for the site files of all its kits.
    """
    topology = topology_of(config)
    missing = [name for name in topology.nodes if not (folder / name).exists()]
    sites = [site for site in topology.sites if not (folder / f"{site}.yaml").exists()]
    if not (missing or sites):
        raise InputError(f"{folder} already holds all the kits; remove one to issue it anew, or choose another folder")
    if len(missing) == len(topology.nodes) and not (folder / "ca").exists():
        write_private(folder / "ca", Authority.new().files())
    for name in missing:
        site_file = _site_file(name, _site_settings(config, topology, name))
        kit = Authority.read(folder / "ca").issue(name, days, _names_to_certify(config, topology, [name]))
        write_private(folder / name, kit | {SITE_FILE: site_file})
    for site in sites:
        text = _site_file(site, _merged_settings(folder, topology.at_site(site)))
        outputs.write(folder / f"{site}.yaml", _SITE_FILE_KIND, text.decode(), mode=0o600)
    return missing


def request(folder: Path, site: str) -> Path:
    """Writes the site's new key into its kit, and beside that the signing request, whose path it returns."""
    if (folder / site).exists():
        raise InputError(f"{folder / site} exists already; remove it to make a new key, or send the same request again")
    key, text = authority.new_request(site)
    files.make_folder(folder, mode=0o700)
    # The key goes last, since it is never replaced, and is of no use without its request.
    path = folder / f"{site}.csr"
    outputs.write(path, _REQUEST_KIND, text.decode())
    write_private(folder / site, {KEY: key})
    return path


def sign(folder: Path, request_path: Path, config: Config, days: int) -> str:
    """Writes all of a site's kit but its key, under the CA in `folder` or a new one. Returns the site."""
    (site, key), topology = authority.read_request(request_path), topology_of(config)
    names, parties = topology.at_site(site), dict[str, Any]()
    for name in names:
        parties = (own := _site_settings(config, topology, name, names)) | parties | {name: own[name]}
    if not (folder / "ca").exists():
        write_private(folder / "ca", Authority.new().files())
    kit = Authority.read(folder / "ca").certify(key, site, _names_to_certify(config, topology, names), days)
    kit[SITE_FILE] = _site_file(site, parties)
    kinds = {CERTIFICATE: CERTIFICATE_KIND, CA_CERTIFICATE: CERTIFICATE_KIND, SITE_FILE: _SITE_FILE_KIND}
    for file, kind in kinds.items():
        outputs.guard(folder / site / file, kind)
    files.make_folder(folder / site, mode=0o700)
    for file, kind in kinds.items():
        outputs.write(folder / site / file, kind, kit[file].decode())
    return site


def signed_addresses(folder: Path) -> Settings:
    """Those in the kits that were signed before, the latest last."""
    paths = sorted(folder.glob(f"*/{SITE_FILE}"), key=lambda path: path.stat().st_mtime)
    return {key: value for path in paths for key, value in read_file(path).items() if key.endswith(".address")}


def _names_to_certify(config: Config, topology: Topology, processes: Sequence[str]) -> list[str]:
    """Their own, and for an ingress the host names that other sites dial. No host name may pass for a process's."""
    names = list(map(config.certificate_name, processes))
    taken = set(map(config.certificate_name, topology.nodes))
    for process in processes:
        if all(topology.site_of(caller) == topology.site_of(process) for caller in topology.callers_of(process)):
            continue
        host_name = direct_route(config.address(process)).host_name
        if host_name and host_name not in taken and host_name not in names:
            names.append(host_name)
    return names


def _site_settings(config: Config, topology: Topology, name: str, together: Iterable[str] = ()) -> dict[str, Any]:
    """`launch` picks the address of a process that only those `together` with it, or its own owner's, dial."""

    def has_address(node: str) -> bool:
        callers = topology.callers_of(node)
        return bool(callers) and bool(
            config.node(node).address or not (owner_of(node) or set(callers) <= set(together))
        )

    own: dict[str, Any] = {}
    if has_address(name):
        own["address"] = address = config.address(name)
        if not is_loopback(address):
            own["listen"] = f"{'[::]' if address.startswith('[') else '0.0.0.0'}:{host_and_port(address)[1]}"
    own["tls"] = {"ca": CA_CERTIFICATE, "cert": CERTIFICATE, "key": KEY}
    return {peer: {"address": config.address(peer)} for peer in topology.dialled_by(name) if has_address(peer)} | {
        name: own
    }


def _merged_settings(folder: Path, names: Iterable[str]) -> dict[str, Any]:
    """From the kits themselves, which may have been issued with other addresses than this command was given."""
    merged: dict[str, Any] = {}
    for name in names:
        parties = load([folder / name / SITE_FILE]).parties.model_dump(mode="json", exclude_unset=True)
        own = parties[name]
        own["tls"] = {key: os.path.relpath(path, folder) for key, path in own["tls"].items()}
        merged = parties | merged | {name: own}
    return merged


def _site_file(title: str, parties: dict[str, Any]) -> bytes:
    comment = f"# The {title}{_SITE_COMMENT}"
    return (comment + yaml.safe_dump({"parties": parties}, sort_keys=False)).encode()


def write_private(folder: Path, contents: Mapping[str, bytes]) -> None:
    """The folder appears whole, and nobody but its owner can read it at any moment."""
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft", dir=folder.parent) as scratch:
            draft = Path(scratch, folder.name)
            draft.mkdir(mode=0o700)
            for name, data in contents.items():
                (draft / name).touch(mode=0o600)
                (draft / name).write_bytes(data)
                files.sync(draft / name)
            draft.rename(folder)
    except OSError as error:
        raise write_error(folder, error) from None
