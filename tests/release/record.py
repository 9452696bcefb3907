"""Records what a release does with stored runs, through its public names alone. It runs under any release:

    python record.py expected FIXTURES
    python record.py surface FIXTURES

Each folder of fixtures holds runs, their inputs, and in `jobs.json` the jobs that started them. The tests call the same
functions, and compare today's figures with the recorded ones.
"""

import importlib
import inspect
import json
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import yaml
from safetensors.numpy import load_file

import splitfl

STORED_STEPS, LAST_STEP = 4, 8
# Stands for the provider's address in what a run saved, as "/release-1" stands for the folder of that name.
ADDRESS = "provider.invalid:1"


def jobs_in(folder):
    return json.loads((folder / "jobs.json").read_text())


def unpack(fixtures, folder, name):
    """A copy of one run and of all the inputs, which can be worked in."""

    def other_runs(parent, names):
        return set(names) - {name} if Path(parent) == fixtures / "runs" else ()

    shutil.copytree(fixtures, folder, ignore=other_runs)
    replace(folder, f"/{fixtures.name}", str(folder))
    return folder


def replace(folder, old, new):
    """In the files that hold paths and addresses. None of them has its hash committed."""
    for name in ("config.yaml", "origin.json", "jobs.json", "policy.yaml"):
        for path in folder.rglob(name):
            path.write_text(path.read_text().replace(old, new))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@contextmanager
def providing(folder, address):
    """The provider's service on its stored folder. An owner waits until it listens."""
    replace(folder, ADDRESS, address)
    arguments = ["provider", "--listen", address, "--out", folder / "provider", "-c", folder / "policy.yaml"]
    with subprocess.Popen([sys.executable, "-m", "splitfl", *arguments], stdout=subprocess.DEVNULL) as service:
        try:
            yield
        finally:
            service.terminate()


def train(name, folder, steps):
    job = jobs_in(folder)[name] | {"train.steps": steps}
    return splitfl.train(job, out=folder / "runs" / name, processes="provider.address" in job)


def use_run(name, folder):
    """Opens, evaluates, exports and continues one stored run. Where ends are private, it takes the last owner's."""
    job = jobs_in(folder)[name]
    owners = [key.split(".")[1] for key in job if key.startswith("owners.")]
    run = splitfl.Run(folder / "runs" / name, owners[-1] if job.get("federation.ends") == "private" else None)
    found = {"stored": [line["loss"] for line in run.steps], "evaluation": run.evaluate()["loss"]}
    run.export(folder / "export")
    exported = load_file(folder / "export" / "model.safetensors")
    found["export"] = {key: float(np.square(array, dtype=float).sum()) for key, array in exported.items()}
    train(name, folder, LAST_STEP)
    found["continued"] = [line["loss"] for line in run.steps[STORED_STEPS:] + run.evaluations[-1:]]
    return found


def use(fixtures):
    found = {}
    sys.dont_write_bytecode = True
    sys.path.append(str(fixtures))  # For the code of the user's own model.
    for name, job in jobs_in(fixtures).items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = unpack(fixtures, Path(scratch) / "copy", name)
            with providing(folder, free_address()) if "provider.address" in job else nullcontext():
                found[name] = use_run(name, folder)
    return found


def surface():
    """Each command's flags, each key's default, and each Python name's arguments."""
    import typer

    from splitfl.cli.commands import app
    from splitfl.job.keys import KEYS
    from splitfl.job.schema import Config

    def flags(command):
        options = (one for one in command.params if not getattr(one, "hidden", False))
        return {" ".join(one.opts): "required" if one.required else str(one.default) for one in options}

    def leaves(tree, prefix=""):
        for key, value in tree.items():
            yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]

    def arguments(thing):
        parameters = inspect.signature(thing).parameters.values()
        return [f"{one.kind.name} {one.name}={'' if one.default is one.empty else one.default}" for one in parameters]

    python = {}
    for module in (splitfl, importlib.import_module("splitfl.compat")):
        for name in module.__all__:
            path, thing = f"{module.__name__}.{name}", getattr(module, name)
            members = {"": thing} | {f".{key}": one for key, one in inspect.getmembers(thing) if key[0] != "_"}
            for suffix, one in members.items():
                if getattr(one, "__module__", "").startswith("splitfl") and callable(one):
                    python[path + suffix] = arguments(one)
                elif isinstance(one, property) or not suffix:
                    python[path + suffix] = []
    return {
        "commands": {name: flags(command) for name, command in typer.main.get_command(app).commands.items()},
        "keys": list(KEYS),
        "defaults": dict(leaves(yaml.safe_load(Config().model_dump_json()))),
        "python": python,
    }


if __name__ == "__main__":
    kind, fixtures = sys.argv[1], Path(sys.argv[2]).absolute()
    result = surface() if kind == "surface" else use(fixtures)
    (fixtures / f"{kind}.json").write_text(json.dumps(result, indent=1) + "\n")
