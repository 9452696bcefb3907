"""docs/quickstart-many-owners.md, with each site on a host of its own."""

import json
import os
import re
import shutil

import pytest
import yaml

import splitfl
from splitfl.core import hub
from splitfl.data.text.demo import DemoText
from tests.launch.test_deploy import HOME, output_of
from tests.support.hosts import Hosts, needs_namespaces
from tests.support.jobs import ROOT

pytestmark = [needs_namespaces, pytest.mark.extended]

PAGE = (ROOT / "docs" / "quickstart-many-owners.md").read_text()
(JOB,), BLOCKS = re.findall(r"```yaml\n(.*?)```", PAGE, re.S), re.findall(r"```sh\n(.*?)```", PAGE, re.S)
CLINICS = ("north", "south", "west")
WITH_A_PROVIDER = (ROOT / "docs" / "federation.md").read_text().partition("## With a provider")[2]


def from_compose(folder, site):
    """The arguments, and what is mounted where."""
    shutil.copy(ROOT / "deploy" / "compose-federation.yaml", folder / "compose.yaml")
    env = os.environ | {"SPLITFL_USER": "1000:1000", "SPLITFL_OWNER": site}
    rendered = output_of("docker-compose", "--profile=*", "config", "--format=json", cwd=folder, env=env)
    service = json.loads(rendered)["services"]["owner" if site in CLINICS else site]
    assert ("ports" in service) == (site not in CLINICS)
    return service["command"], {volume["target"]: volume["source"] for volume in service["volumes"]}


def from_kubernetes(folder, site):
    side = "one-of-many-owners" if site in CLINICS else site
    objects = yaml.safe_load_all(output_of("kustomize", "build", ROOT / "deploy" / "kubernetes" / side))
    (container,) = next(item for item in objects if item["kind"] == "Job")["spec"]["template"]["spec"]["containers"]
    variables = {f"$({variable['name']})": variable["value"] for variable in container.get("env", ())}
    sources = {"job": folder, "kit": folder / "kits" / site, "run": folder / "run", "data": folder / "data"}
    mounts = {one["mountPath"]: sources[one["name"]] for one in container["volumeMounts"] if one["name"] != "shm"}
    return [variables.get(argument, argument) for argument in container["args"]], mounts


def without_models(folder):
    """An environment with an empty cache of models, in which no framework can be imported."""
    for name in ("torch", "mindspore", "tensorflow", "transformers"):
        (folder / "absent" / name).mkdir(parents=True)
        (folder / "absent" / name / "__init__.py").write_text("raise SystemExit('a framework was imported')")
    return {
        "HF_HOME": str(folder / "absent"),
        "HF_HUB_CACHE": str(folder / "absent"),
        "PYTHONPATH": str(folder / "absent"),
    }


CONTAINERS = {"north": from_kubernetes, "coordinator": from_kubernetes, "south": from_compose, "provider": from_compose}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("has_provider", [False, True], ids=["alone", "with a provider, in containers"])
def test_three_clinics_train_under_mutual_tls_and_no_key_travels(tmp_path, shell, has_provider):
    job, (_on_one_machine, request, sign, launch, results) = JOB, BLOCKS
    sites, containers = (*CLINICS, "coordinator"), {}
    if has_provider:
        first_lines, sign = re.findall(r"```\w+\n(.*?)```", WITH_A_PROVIDER, re.S)[:2]
        job = first_lines + JOB.partition("\n")[2]
        sites, containers = (*CLINICS, "provider", "coordinator"), CONTAINERS
    hub.folder(yaml.safe_load(JOB)["model"]["pretrained"], ["*.json", "model.safetensors"], "")
    folders, texts = {site: tmp_path / site for site in sites}, DemoText(False).documents()

    def start(site, block, **options):
        script = block.replace("SITE", site)
        return shell.start(command=["sh", "-ec", script], cwd=folders[site], **options)

    for site, folder in folders.items():
        for name in ("data", "run"):
            (folder / name).mkdir(parents=True)
        (folder / "job.yaml").write_text(job)
        if site in CLINICS:
            (folder / "data" / f"{site}.txt").write_text(next(text for text in texts if len(text) > 20_000)[:20_000])
    said = {site: process.wait() for site, process in {site: start(site, request) for site in sites}.items()}
    signer = folders["coordinator"] / "kits"
    for site in sites[:-1]:
        shutil.copy(folders[site] / "kits" / f"{site}.csr", signer)
    signed = start("coordinator", sign).wait()
    for site in sites[:-1]:
        assert re.search(r"fingerprint is ([0-9a-f ]+)", said[site])[1] in signed
        assert sorted(path.name for path in (signer / site).iterdir()) == ["ca.crt", "site.yaml", "tls.crt"]
        shutil.copytree(signer / site, folders[site] / "kits" / site, dirs_exist_ok=True)

    with Hosts(tmp_path, {site: [f"{site}.example"] for site in sites}) as hosts:
        hosts.firewall(*(f"ip daddr {hosts.addresses[site]} tcp flags & (syn | ack) == syn drop" for site in CLINICS))
        started = {}
        for site in sites:
            options = {"prefix": hosts.prefix(site), "env": {"HF_HUB_OFFLINE": "1"}}
            if site == "coordinator":
                options["env"] |= without_models(tmp_path)
            if site not in containers:
                started[site] = start(site, launch, **options)
                continue
            arguments, mounts = containers[site](folders[site], site)
            for target, source in mounts.items():
                (link := tmp_path / f"in-{site}" / os.path.relpath(target, HOME)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                link.symlink_to(source)
            started[site] = shell.start(*arguments, cwd=tmp_path / f"in-{site}", **options)
        outputs = {site: process.wait(timeout=1000) for site, process in started.items()}
    assert "straggler" in outputs["coordinator"] and re.search(r"eval at step 4: .* \(west [\d.]+\)", outputs["west"])

    first, last = splitfl.Run(folders["coordinator"] / "run").evaluations
    assert last["loss"] < first["loss"] and tuple(last["owners"]) == CLINICS
    if has_provider:
        shutil.copytree(folders["provider"] / "run" / "backbone", folders["west"] / "run" / "backbone")
    assert "Wrote the weights of step 4" in start("west", results).wait()
