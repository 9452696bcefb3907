"""The commands in deploy/, run on hosts of their own with the mounts that their files give them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from splitfl.job.load import load
from tests.support.hosts import Hosts, needs_namespaces
from tests.support.hub import on
from tests.support.jobs import ROOT, Run, assert_same_run, train, write_job
from tests.support.processes import ROLES, until

pytestmark = pytest.mark.slow

HOME = "/home/splitfl"
PROVISION = "provision kits --backbone provider.example:7401 --scheduler scheduler:7400 --embedding embedding:7402"
NAMES = {role: ["provider.example", "backbone-first"] if role == "backbone" else [role] for role in ROLES}
CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], sys.argv[2]), timeout=2)"
PROBE = """
import grpc, sys
from grpc_health.v1 import health_pb2, health_pb2_grpc
channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
print(health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60))
"""


class Container(NamedTuple):
    arguments: list
    # From each path in the container, to what is mounted there.
    mounts: dict
    command: list | None = None
    env: dict | None = None


def output_of(program, *arguments, **options):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    return subprocess.check_output([program, *arguments], text=True, **options)


def compose(site):
    """Each role's container."""
    shutil.copy(ROOT / "deploy" / "compose.yaml", site)
    env = os.environ | {"SPLITFL_USER": "1000:1000"}
    services = json.loads(output_of("docker-compose", "--profile=*", "config", "--format=json", cwd=site, env=env))[
        "services"
    ]
    assert [role for role, service in services.items() if "ports" in service] == ["backbone"]
    assert {int(service["shm_size"]) for service in services.values()} == {2 << 30}
    return {
        role: Container(service["command"], {volume["target"]: Path(volume["source"]) for volume in service["volumes"]})
        for role, service in services.items()
    }


def kubernetes(site, provider="provider"):
    """The same, with the objects that the guide has the user create."""
    (site / "job").mkdir()
    shutil.copy(site / "job.yaml", site / "job")
    sources = {("configMap", "splitfl-job"): site / "job", ("persistentVolumeClaim", "splitfl-data"): site / "data"}
    sources["emptyDir",] = site / "empty"
    sources |= {("secret", f"splitfl-{role}"): site / "kits" / role for role in ROLES}
    sides = [output_of("kustomize", "build", ROOT / "deploy" / "kubernetes" / side) for side in ("owner", provider)]
    objects = [item for side in sides for item in yaml.safe_load_all(side)]

    def specs(kind):
        return {item["metadata"]["name"]: item["spec"] for item in objects if item["kind"] == kind}

    sources |= {("persistentVolumeClaim", name): site / "run" for name in specs("PersistentVolumeClaim")}
    for name, service in specs("Service").items():
        if name == "backbone-first":
            assert service["selector"] == specs("Service")["backbone"]["selector"]
            continue
        assert service["selector"].items() <= specs("Job")[name]["template"]["metadata"]["labels"].items()
        listen = yaml.safe_load((site / "kits" / name / "site.yaml").read_text())["parties"][name]["listen"]
        assert listen == f"0.0.0.0:{service['ports'][0]['port']}"
    found = {}
    for role, job in specs("Job").items():
        pod, volumes = job["template"]["spec"], {}
        for volume in pod["volumes"]:
            (kind,) = volume.keys() - {"name"}
            names = [volume[kind][key] for key in ("name", "secretName", "claimName") if key in volume[kind]]
            volumes[volume["name"]] = sources[(kind, *names)]
        (container,) = pod["containers"]
        assert container.get("livenessProbe", {}).get("grpc") == ({"port": 7410} if role in ROLES else None)
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        assert mounts.pop("/dev/shm") and {"medium": "Memory", "sizeLimit": "2Gi"} in [
            one.get("emptyDir") for one in pod["volumes"]
        ]
        env = {variable["name"]: variable["value"] for variable in container.get("env", ())}
        env |= {"JOB_COMPLETION_INDEX": "0"} if job.get("completionMode") == "Indexed" else {}
        found[role] = Container(container["args"], mounts, container.get("command"), env)
    return found


def prepare(shell, settings):
    """What the guide has the owner do."""
    site = shell.cwd
    for folder in ("data", "run", "empty"):
        (site / folder).mkdir()
    copies = {key: Path(shutil.copy(settings[key], site / "data")) for key in ("data.train", "data.eval")}
    settings = settings | {"privacy.trust": "provider"}
    write_job(site / "job.yaml", settings | {key: str(path.relative_to(site)) for key, path in copies.items()})
    shell.run(*PROVISION.split())
    return site


def start(shell, hosts, name, container):
    home = shell.cwd.parent / name
    for target, source in container.mounts.items():
        link = home / Path(target).relative_to(HOME)
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(source)
    options = {"env": container.env, "command": container.command}
    return shell.start(*container.arguments, cwd=home, prefix=hosts.prefix(name), **options)


@pytest.mark.parametrize("describe", [compose, kubernetes])
def test_each_role_gets_its_own_kit_and_only_the_ends_get_the_data(job, shell, describe):
    containers = describe(site := prepare(shell, job))
    assert {role: one.mounts[f"{HOME}/kit"] for role, one in containers.items()} == {
        role: site / "kits" / role for role in ROLES
    }
    assert {role for role, one in containers.items() if f"{HOME}/data" in one.mounts} == {"embedding", "head"}


def test_the_gpu_overlays_reserve_a_gpu_for_the_backbone():
    files, env = ["--file=compose.yaml", "--file=compose-gpu.yaml"], os.environ | {"SPLITFL_USER": "1000:1000"}
    text = output_of("docker-compose", *files, "--profile=*", "config", "--format=json", cwd=ROOT / "deploy", env=env)
    (device,) = json.loads(text)["services"]["backbone"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]
    objects = yaml.safe_load_all(output_of("kustomize", "build", ROOT / "deploy/kubernetes/provider-gpu"))
    (container,) = next(one for one in objects if one["kind"] == "Job")["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert load([], [word.removeprefix("--set=") for word in container["args"][-2:]]).parties.backbone.device == "gpu"


@needs_namespaces
@pytest.mark.extended
@pytest.mark.parametrize("describe", [compose, kubernetes])
def test_two_organisations_train_with_mutual_tls_through_a_partition(job, tmp_path, shell, describe):
    settings = job | {"train.steps": 300, "train.checkpoint_every": 10, "model.dropout": 0.1, "timeouts.liveness": 3}
    site = prepare(shell, settings)
    containers, run = describe(site), Run(site / "run")
    assert f"{HOME}/data" not in containers["backbone"].mounts

    with Hosts(tmp_path, NAMES) as hosts:
        provider = hosts.addresses["backbone"]
        no_inbound = f"ip saddr {provider} tcp flags & (syn | ack) == syn drop"
        hosts.firewall(no_inbound)
        started = {role: start(shell, hosts, role, container) for role, container in containers.items()}

        until(lambda: len(run.losses) > 15)
        hosts.firewall(f"ip saddr {provider} drop", f"ip daddr {provider} drop")
        until(lambda: "is waiting for the backbone" in started["scheduler"].output)
        for asker, missing in (("head", "backbone"), ("backbone", "scheduler, embedding, head")):
            status = shell.run("status", "-c", f"kits/{asker}/site.yaml", prefix=hosts.prefix(asker))
            assert f"missing     {missing}\n" in status
        if describe is kubernetes:
            for role in ROLES:
                assert "SERVING" in hosts.run(role, sys.executable, "-c", PROBE, f"{hosts.addresses[role]}:7410").stdout
        assert len(run.losses) < 300
        hosts.firewall(no_inbound)
        hosts.run("head", sys.executable, "-c", CONNECT, "scheduler", "7400")
        assert (
            "timed out" in hosts.run("backbone", sys.executable, "-c", CONNECT, "scheduler", "7400", check=False).stderr
        )
        for process in started.values():
            process.wait()
    assert_same_run(run, train(settings, tmp_path / "simulated"))


@needs_namespaces
@pytest.mark.extended
def test_a_backbone_on_two_hosts_trains_and_comes_back_after_one_dies(job, tmp_path, shell):
    settings = job | on("torch") | {"train.steps": 60, "train.checkpoint_every": 5}
    site = prepare(shell, settings)
    containers, run = kubernetes(site, "provider-multi-node"), Run(site / "run")
    with Hosts(tmp_path, NAMES | {"backbone-nodes": ["backbone-nodes"]}) as hosts:
        started = {name: start(shell, hosts, name, container) for name, container in containers.items()}
        until(lambda: len(run.losses) > 7, 240)
        started["backbone-nodes"].end()
        assert started["backbone"].popen.wait(120) == 1 and len(run.losses) < 60
        started |= {name: start(shell, hosts, name, containers[name]) for name in ("backbone", "backbone-nodes")}
        for process in started.values():
            process.wait()
    assert run.losses == pytest.approx(train(settings, tmp_path / "simulated").losses, rel=1e-4)
    assert list((site / "empty").iterdir()) == []
