"""The commands that set a deployment up and look into it."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from splitfl.cli.options import AsJson, Days, Files, Pairs
from splitfl.core.errors import InputError
from splitfl.job.load import load, override
from splitfl.job.names import BACKBONE, OWNER_NAME
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.reporting.console import say
from splitfl.runs import status as statuses
from splitfl.transport import authority
from splitfl.transport import provision as provisioning
from splitfl.transport.security import host_and_port

app = typer.Typer()

Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="What the others dial to reach it.")]
Backbones = Annotated[
    list[str] | None, typer.Option(metavar="HOST:PORT", help="What the others dial. For a chain: each, in order.")
]
Kits = Annotated[Path, typer.Option(metavar="DIR", help="The folder of the kits.")]


@app.command()
def provision(
    folder: Annotated[Path, typer.Argument(metavar="DIR")] = Path("kits"),
    backbone: Backbones = None,
    scheduler: Address = None,
    embedding: Address = None,
    days: Days = 365,
    files: Files = None,
    pairs: Pairs = None,
) -> None:
    """Write a CA and, for each process, a kit: its key, certificate and site file. Kits that exist are kept."""
    config = _with_addresses(load(files or (), pairs or ()), backbone, scheduler, embedding)
    topology = topology_of(config)
    issued = provisioning.provision(folder, config, days)
    say(f"Issued in {folder}: {', '.join(issued) or 'no new kit'}.")
    for site in topology.sites:
        names = topology.at_site(site)
        hosts = {host_and_port(config.address(name))[0] for name in names if topology.callers_of(name)}
        if len(hosts) > 1:
            for name in names:
                say(f"splitfl launch --site {name} -c JOB.yaml -c {folder / name / provisioning.SITE_FILE}")
        else:
            say(f"splitfl launch --site {site} -c JOB.yaml -c {folder / site}.yaml  # with the kits {', '.join(names)}")
    say(f"Give each site its own files alone. Keep {folder / 'ca'} to yourself: it can issue any certificate.")


@app.command()
def request(
    site: Annotated[
        str, typer.Argument(metavar="SITE", help="provider, coordinator, owner, or an owner's or a tenant's name.")
    ],
    kits: Kits = Path("kits"),
) -> None:
    """Make this site's private key, and a request for whoever holds the CA to sign."""
    site = site.lower()
    if not re.fullmatch(OWNER_NAME, site, re.ASCII) or site == "ca":
        raise InputError(f"{site:.80} cannot be a site's name, which is up to 40 letters, digits, - and _")
    path = provisioning.request(kits, site)
    say(f"Send {path} to whoever holds the CA. Its fingerprint is {authority.fingerprint(path)}.")
    say(f"The key stays in {kits / site}. Put what comes back beside it.")


@app.command()
def sign(
    requests: Annotated[
        list[Path], typer.Argument(metavar="REQUEST...", help="What splitfl request wrote at each site.")
    ],
    backbone: Backbones = None,
    scheduler: Address = None,
    days: Days = 365,
    kits: Kits = Path("kits"),
    files: Files = None,
    pairs: Pairs = None,
) -> None:
    """Certify sites' keys for a job, under the CA in the kits' folder or a new one, and write their site files."""
    config = load(files or (), pairs or (), [provisioning.signed_addresses(kits)])
    config = _with_addresses(config, backbone, scheduler, None)
    if not any(config.node(name).address for name in topology_of(config).nodes):
        flags = "--backbone HOST:PORT and --scheduler HOST:PORT" if config.model.backbones else "--scheduler HOST:PORT"
        say(f"Without {flags}, these kits work on one machine only.", error=True)
    for path in requests:
        site = provisioning.sign(kits, path, config, days)
        say(f"{site}: check that its fingerprint is {authority.fingerprint(path)}, and send it {kits / site}.")
    say(f"Each site then runs: splitfl launch --site SITE -c JOB.yaml -c {kits / 'SITE' / provisioning.SITE_FILE}")
    say(f"Keep {kits / 'ca'} to yourself: it can issue any certificate.")


def _with_addresses(config: Config, backbone: list[str] | None, scheduler: str | None, embedding: str | None) -> Config:
    if backbone and len(backbone) > 1 and config.model.backbones == 1:
        config = override(config, {"model.backbones": len(backbone)})
        say(f"These kits are for a job with model.backbones: {len(backbone)}.")
    topology = topology_of(config)
    backbones = [name for name in topology.nodes if topology.role_of(name) == BACKBONE]
    if backbone and not backbones:
        raise InputError("this job has no provider, since model.backbones is 0; leave out --backbone")
    if backbone and len(backbone) != len(backbones):
        raise InputError(f"this job has {len(backbones)} backbones; give --backbone once for each, in order")
    if backbone and topology.row_owners and not (scheduler or config.parties.scheduler.address):
        say("Without --scheduler HOST:PORT, only owners on the coordinator's own machine can reach it.", error=True)
    given = dict(zip(backbones, backbone or (), strict=False)) | {"scheduler": scheduler, "embedding": embedding}
    return override(config, {f"parties.{name}.address": address for name, address in given.items() if address})


@app.command()
def status(
    run: Annotated[Path | None, typer.Argument(metavar="[RUN]", help="A run's folder on this machine.")] = None,
    files: Files = None,
    pairs: Pairs = None,
    as_json: AsJson = False,
) -> None:
    """Show who has joined, the step and the last checkpoint: of RUN, or of the deployment that a site file names."""
    if run and (files or pairs):
        raise InputError("give splitfl status a run's folder or a site file, not both")
    found = statuses.of_folder(run) if run else statuses.of_deployment(load(files or (), pairs or ()))
    say(json.dumps(statuses.facts(found)) if as_json else statuses.describe(found))
