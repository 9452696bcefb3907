"""The provider's service and its upkeep, and a tenant's commands for its jobs there."""

import json
import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from splitfl.cli.failure import failure
from splitfl.cli.options import AsJson, Days, Files, Kit, Metrics, Run
from splitfl.cli.signals import stoppable
from splitfl.core import hub, prometheus
from splitfl.core.errors import InputError, SplitflError
from splitfl.core.sizes import size_text
from splitfl.job.attestation import Requirements
from splitfl.job.load import build, read_layers
from splitfl.job.schema import NodeConfig, Timeouts
from splitfl.launch.rank_launcher import exit_status
from splitfl.planning.settling import draft
from splitfl.provider import failures
from splitfl.provider import jobs as records
from splitfl.provider import policy as policies
from splitfl.provider.tenants import Tenants
from splitfl.reporting.console import say
from splitfl.transport import attested, authority, job_key, provider_client
from splitfl.transport.grpc_common import options
from splitfl.transport.provider_client import ProviderClient
from splitfl.transport.wire import splitfl_pb2 as pb

app, provider, jobs = typer.Typer(), typer.Typer(), typer.Typer(no_args_is_help=True)
app.add_typer(provider, name="provider")
app.add_typer(jobs, name="jobs", help="List, stop or delete your jobs at a provider's service.")

_OUT = Path("provider")
Out = Annotated[Path, typer.Option(metavar="DIR", help="The service's folder: its CA, its tenants and their jobs.")]
Provider = Annotated[str, typer.Option("--provider", metavar="HOST:PORT", help="The provider's service.")]
JobName = Annotated[str, typer.Argument(metavar="JOB", help="As splitfl jobs list shows it.")]


@provider.callback(invoke_without_command=True)
def run(
    context: typer.Context,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Its one port.")] = "127.0.0.1:7401",
    out: Out = _OUT,
    policy: Annotated[Path | None, typer.Option("-c", "--config", metavar="FILE", help="Its policy.")] = None,
    metrics: Metrics = None,
    is_attested: Annotated[
        bool, typer.Option("--attested", help="In a confidential VM: prove what runs, and seal jobs' files.")
    ] = False,
) -> None:
    """Run tenants' backbones as a service, until stopped."""
    if context.invoked_subcommand:
        if any(context.get_parameter_source(name).name != "DEFAULT" for name in context.params):  # type: ignore[union-attr]
            raise InputError(f"give the options after {context.invoked_subcommand}")
        return
    try:
        NodeConfig(listen=listen)
    except ValueError:
        raise InputError(f"--listen {listen:.80} should be HOST:PORT, such as 0.0.0.0:7401") from None
    if is_attested and metrics:
        raise InputError(
            "an attested service tells its operator only what splitfl provider usage shows; leave out --metrics"
        )
    from splitfl.provider import service  # Every process imports this file, and only this one needs the server.

    with prometheus.serving(metrics, "--metrics"):
        service.serve(listen, out, policies.read(policy), stoppable(quiet=True).stop, is_attested)


@provider.command(hidden=True, context_settings={"allow_extra_args": True, "allow_interspersed_args": False})
def host(context: typer.Context, report: Path) -> None:
    """Run the command that follows as a backbone of the service, and write to REPORT why it has failed."""
    show = failure.outlet

    def show_and_report(error: SplitflError) -> None:
        show(error)
        failures.write_report(report, error)
        if isinstance(error, hub.Outage):  # To the owners it must look like a crash, which they wait out.
            os._exit(exit_status(error.status))

    failure.outlet = show_and_report
    context.find_root().command.main(context.args, prog_name="splitfl")


@app.command()
def attest(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The provider's service.")],
    root: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Trust this root certificate, and not AMD's and Intel's.")
    ] = None,
    files: Files = None,
) -> None:
    """Check a provider's report, and show the lines that a job needs to accept it. It sends only a nonce."""
    try:
        NodeConfig(address=address)
    except ValueError:
        raise InputError(f"{address:.80} should be HOST:PORT, such as provider.example:7401") from None
    asked = _requirements(files, root)
    report, _ = attested.attest(address, asked, options(Timeouts().liveness))
    lines = ["privacy:", "  attestation:", f"    measurements: [{json.dumps(report.measurement)}]"]
    for key, value in asked.model_dump(mode="json", exclude_defaults=True).items():
        lines.append(f"    {key}: {json.dumps(value)}")
    say(report.describe())
    say("\nThe report shows what runs there, not that it is honest. If that is the measurement of software that")
    say("you have checked, put these lines in the job:\n")
    say("\n".join(lines))


@provider.command()
def sign(
    requests: Annotated[list[Path], typer.Argument(metavar="REQUEST...", help="What splitfl request wrote.")],
    out: Out = _OUT,
    days: Days = 365,
) -> None:
    """Certify tenants' keys. The policy must name each too."""
    for request in requests:
        name, path = Tenants(out).sign(request, days)
        say(f"{name}: check that its fingerprint is {authority.fingerprint(request)}, and send it {path}.")
    say("A tenant puts that file beside its key, and runs: splitfl launch --provider HOST:PORT -c JOB.yaml")


@provider.command()
def revoke(tenant: Annotated[str, typer.Argument(metavar="TENANT")], out: Out = _OUT) -> None:
    """End a tenant's jobs at once, and refuse its certificate. Its checkpoints stay."""
    Tenants(out).revoke(tenant.lower())
    say(f"{tenant} is revoked. Signing its request again lets it back in.")


@provider.command()
def usage(out: Out = _OUT, as_json: AsJson = False) -> None:
    """Show what each tenant's jobs have used."""
    if not out.is_dir():
        raise InputError(f"{out} is not a provider's folder; name it with --out")
    totals = {name: pb.Job(name=name) for name in Tenants(out).certified()}
    counts: Counter[str] = Counter()
    for job in records.kept_in(out, with_deleted=True):
        total = totals.setdefault(job.tenant, pb.Job(name=job.tenant))
        total.seconds += job.seconds
        total.bytes += job.bytes
        total.disk += job.disk(out)
        counts[job.tenant] += 1
    found = {
        name: {"jobs": counts[name], "seconds": one.seconds, "bytes": one.bytes, "disk": one.disk}
        for name, one in totals.items()
    }
    for name, total in totals.items():
        total.state = f"{counts[name]} jobs"
    say(json.dumps(found) if as_json else _table(totals.values()))


@jobs.command("list")
def list_jobs(address: Provider, kit: Kit = None, files: Files = None, as_json: AsJson = False) -> None:
    """Show each job's state, and what it has used."""
    found = _client(address, kit, None, files).jobs()
    keys = [field.name for field in pb.Job.DESCRIPTOR.fields]
    say(json.dumps([{key: getattr(job, key) for key in keys} for job in found]) if as_json else _table(found))


@jobs.command()
def stop(job: JobName, address: Provider, kit: Kit = None, files: Files = None) -> None:
    """Save the job and end it. The same splitfl launch continues it."""
    told = _client(address, kit, job, files).stop()
    say(f"{told.name} is {'saving, and then stops' if told.state == 'running' else 'stopped'}.")


@jobs.command()
def delete(job: JobName, address: Provider, kit: Kit = None, files: Files = None) -> None:
    """End the job, and delete its backbone's checkpoints for good."""
    _client(address, kit, job, files).delete()
    say(f"{job} is deleted.")


@jobs.command("log")
def show_log(run: Run, address: Provider, kit: Kit = None, files: Files = None) -> None:
    """Show what a run's backbones have printed at an attested provider, which cannot read that itself."""
    chunks = _client(address, kit, None, files, run).fetch("", 0, provider_client.LOG)
    say(b"".join(chunks).decode(errors="replace"), end="")


def _client(
    address: str, kit: Path | None, job: str | None, files: list[Path] | None, run: Path | None = None
) -> ProviderClient:
    """Of the job in `files`, only `privacy.attestation` counts. The key in a `run` names its job."""
    attestation = draft(read_layers(files, None)).privacy.attestation
    if run:
        if not attestation:
            raise InputError(
                "add -c with the job that has privacy.attestation; an ordinary provider reads a job's log itself"
            )
        job = job_key.job_name(job_key.read(run))
    own = str(kit) if kit else provider_client.only_kit(address)
    found = build({"provider": {"address": address, "job": job, "kit": own}}).provider
    assert found
    return ProviderClient(found, attestation=attestation, run=run)


def _requirements(files: list[Path] | None, root: Path | None) -> Requirements:
    """The keys of `privacy.attestation` in `files`, but for the measurements, which may be still to come."""
    layers = [
        {key: value for key, value in layer.items() if key.startswith("privacy.attestation.")}
        for layer in read_layers(files, None)
    ]
    if root:
        layers.append({"privacy.attestation.root": str(root.absolute())})
    stated = build(*layers, {"privacy.attestation.measurements": "0" * 96}).privacy.attestation
    assert stated
    return Requirements.model_validate(stated.model_dump(exclude={"measurements"}))


def _table(rows: Collection[pb.Job]) -> str:
    width = max([39, *(len(row.name) for row in rows)])
    lines = [f"{'':{width}} {'':10}{'seconds':>10}{'traffic':>12}{'disk':>12}"]
    for row in rows:
        used = f"{row.seconds:10,.0f}{size_text(row.bytes):>12}{size_text(row.disk):>12}"
        lines.append(f"{row.name:{width}} {row.state:10}{used}  {row.reason}".rstrip())
    return "\n".join(lines) if len(lines) > 1 else "There is no job."
