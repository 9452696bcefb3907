"""From what a tenant submits to the job that the provider would run, and what that takes. A submission is only data."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError
from splitfl.job import defaults
from splitfl.job.fingerprint import job_fingerprint, settings_in
from splitfl.job.load import Settings, build, override
from splitfl.job.names import BACKBONE, PROVIDER
from splitfl.job.schema import TRANSFORMERS, Config
from splitfl.job.topology import topology_of
from splitfl.models.adapter import Adapter
from splitfl.planning import settling
from splitfl.planning.estimate import can_be_planned, resolved
from splitfl.provider import devices, sizing
from splitfl.provider.policy import Policy, Tenant
from splitfl.provider.sizing import Needs
from splitfl.transport.provider_client import ANY_MODEL, HUB_ID, REQUESTABLE, UNLISTED_FOLDER
from splitfl.transport.wire import splitfl_pb2 as pb

log = logging.getLogger(__name__)


def admit(submission: pb.Submission, policy: Policy, tenant: Tenant) -> tuple[Config, Needs]:
    """Raises `InputError`, with words for the tenant, if the job could never run here."""
    config = job_of(submission, policy, tenant)
    check_base(config, submission.model, tenant)
    return config, needs_of(config, submission.model, policy, tenant)


def needs_of(config: Config, asked: str, policy: Policy, tenant: Tenant) -> Needs:
    """`asked` is the tenant's name for the model."""
    if can_be_planned(config):
        config = _resolved(config, asked)
    return sizing.checked_needs(config, policy, tenant)


def check_base(config: Config, asked: str, tenant: Tenant) -> None:
    """An adapter's base is a model too, and is not opened unless the policy lists it."""
    models, name = tenant.models or {}, config.model.pretrained
    if not name or ANY_MODEL in models or config.model.is_custom:
        return
    with hiding_folder(config, asked):
        adapter = Adapter.find(name, config.model.revision)
        base = adapter.base if adapter else None
    if base and not any(_is_entry(*base, entry, place) for entry, place in models.items()):
        log.warning("The policy does not list %s at the revision %s, which is the base of %s.", *base, name)
        raise InputError(f"the policy does not list the base of the adapter {asked:.200}; ask the provider to list it")


def _is_entry(base: str, revision: str | None, entry: str, place: str | None) -> bool:
    """Whether it is the very model that the policy's entry stands for."""
    name, _, pinned = entry.partition("@")
    return Path(base).expanduser() == Path(place or name).expanduser() and (revision or "") == pinned


def _resolved(config: Config, asked: str) -> Config:
    with hiding_folder(config, asked):
        return resolved(config, reads_tokenizer=False)


@contextmanager
def hiding_folder(config: Config, asked: str) -> Iterator[None]:
    """Where the policy maps the name `asked` to a folder, a tenant is not told that folder."""
    try:
        yield
    except InputError as error:
        if config.model.pretrained in (None, asked):
            raise
        log.warning("A job cannot use %s: %s.", config.model.pretrained, error)
        vague = f"it cannot run this job with {asked:.200}; check the job with splitfl plan, or ask for its log"
        raise InputError(error.for_peers(vague)) from None


def job_of(submission: pb.Submission, policy: Policy, tenant: Tenant) -> Config:
    """It reads nothing, and asks no hub."""
    fingerprint = dict(submission.fingerprint)
    settings = settings_in(fingerprint) | {"model.pretrained": "set" if submission.model else None}
    # A job's fingerprint holds no path, address or secret. So whatever else was sent makes the two differ.
    pending = [key for key in defaults.SCHEDULE if key not in fingerprint and submission.model]
    config = build(settings, {"origins.pending": pending})
    own = job_fingerprint(config)
    if odd := sorted(key for key in own.keys() | fingerprint.keys() if own.get(key) != fingerprint.get(key)):
        raise InputError(f"{odd[0]:.80} is not for a job to set")
    if config.by_columns:
        raise InputError("by columns, a job has no provider")
    if config.model.is_custom and config.model.family not in policy.code:
        raise InputError(f"the policy does not list the code {config.model.family:.200}")
    # Such a model's config is read from its files. A job that brought its own could name things to fetch.
    may_be_new = policy.from_scratch and config.model.family != TRANSFORMERS
    if not (submission.model or config.model.is_custom or may_be_new):
        raise InputError("the policy allows only its pretrained models")
    local = _pretrained(submission, tenant) | {f"timeouts.{key}": value for key, value in policy.timeouts}
    forced = policy.backbone | {"device": "gpu" if policy.gpus else "cpu"}
    unless_requested = {}
    if policy.runner.kind == "torchrun":
        forced.pop("engine", None)
        unless_requested["engine"] = "torch"
    backbones = topology_of(config).at_site(PROVIDER)
    for name in backbones:
        own_settings = unless_requested | _requested_settings(submission, name) | forced
        local |= {f"parties.{name}.{key}": value for key, value in own_settings.items()}
    config = override(config, local)
    likely = _with_defaults(config, local)
    changes: Settings = {}
    for name in backbones:
        changes |= devices.engine_change(likely, name, policy)
    return _with_defaults(override(config, changes), local | changes) if changes else likely


def _with_defaults(config: Config, stated: Settings) -> Config:
    """An engine or a precision that nobody asks for is the backbone's to choose, since its folder may have kept one."""
    backbones, pending = topology_of(config).at_site(PROVIDER), set(config.origins.pending)
    for setting in ("engine", "precision"):
        if unset := [name for name in backbones if f"parties.{name}.{setting}" not in stated]:
            pending |= {f"parties.{name}.{setting}" for name in (*unset, BACKBONE)}
    likely = override(config, settling.engines(config, stated))
    likely = override(likely, settling.precisions(likely, stated, has_bf16=True))
    return override(likely, {"origins.pending": sorted(pending)})


def _requested_settings(submission: pb.Submission, name: str) -> dict[str, Any]:
    try:
        requested = {**json.loads(submission.requested_settings.get(name, "{}"))}
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"the settings of the {name} are no JSON object") from None
    if odd := requested.keys() - REQUESTABLE:
        raise InputError(f"parties.{name}.{min(odd):.80} is not for a job to set")
    return requested


def _pretrained(submission: pb.Submission, tenant: Tenant) -> Settings:
    """A folder stands for the listed model of its name."""
    asked, revision, models = submission.model, submission.revision or None, tenant.models or {}
    if not asked:
        return {}
    for entry, place in models.items():
        name, _, pinned = entry.partition("@")
        is_same = name == asked or (asked.startswith("/") and Path(name).name == Path(asked).name)
        if is_same and name != ANY_MODEL and revision in (None, pinned):
            return {"model.pretrained": place or name, "model.revision": pinned or None}
    if ANY_MODEL in models and (asked.startswith("/") or re.fullmatch(HUB_ID, asked)):
        return {"model.pretrained": asked, "model.revision": revision}
    if asked == UNLISTED_FOLDER:
        raise InputError(
            f"the policy does not list the model in your folder; it lists {', '.join(models) or 'none':.600};"
            " name a hub id, or give the folder the name of a listed model"
        )
    wanted = f"{asked:.200}@{revision:.80}" if revision else f"{asked:.200}"
    raise InputError(f"the policy does not list the model {wanted}; it lists {', '.join(models) or 'none':.600}")
