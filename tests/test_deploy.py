"""The commands in deploy/, run on hosts of their own with the mounts that their files give them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.hosts import Hosts, needs_namespaces
from tests.support.jobs import ROOT, Run, assert_same_run, train, write_job
from tests.support.processes import ROLES, until

pytestmark = [needs_namespaces, pytest.mark.slow]

HOME = "/home/splitfl"
PROVISION = "provision kits --backbone provider.example:7401 --scheduler scheduler:7400 --embedding embedding:7402"
CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], sys.argv[2]), timeout=2)"
PROBE = """
import grpc, sys
from grpc_health.v1 import health_pb2, health_pb2_grpc
channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
print(health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60))
"""


def output_of(program, *arguments, **options):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    return subprocess.check_output([program, *arguments], text=True, **options)


def compose(site):
    """Each role's arguments, and what is mounted where."""
    shutil.copy(ROOT / "deploy" / "compose.yaml", site)
    env = os.environ | {"SPLITFL_USER": "1000:1000"}
    services = json.loads(output_of("docker-compose", "--profile=*", "config", "--format=json", cwd=site, env=env))[
        "services"
    ]
    assert [role for role, service in services.items() if "ports" in service] == ["backbone"]
    return {
        role: (service["command"], {volume["target"]: Path(volume["source"]) for volume in service["volumes"]})
        for role, service in services.items()
    }


def kubernetes(site):
    """The same, with the objects that the guide has the user create."""
    (site / "job").mkdir()
    shutil.copy(site / "job.yaml", site / "job")
    sources = {("configMap", "splitfl-job"): site / "job", ("persistentVolumeClaim", "splitfl-data"): site / "data"}
    sources |= {("secret", f"splitfl-{role}"): site / "kits" / role for role in ROLES}
    sides = [output_of("kustomize", "build", ROOT / "deploy" / "kubernetes" / side) for side in ("owner", "provider")]
    objects = [item for side in sides for item in yaml.safe_load_all(side)]

    def specs(kind):
        return {item["metadata"]["name"]: item["spec"] for item in objects if item["kind"] == kind}

    sources |= {("persistentVolumeClaim", name): site / "run" for name in specs("PersistentVolumeClaim")}
    for name, service in specs("Service").items():
        assert service["selector"].items() <= specs("Job")[name]["template"]["metadata"]["labels"].items()
        listen = yaml.safe_load((site / "kits" / name / "site.yaml").read_text())["parties"][name]["listen"]
        assert listen == f"0.0.0.0:{service['ports'][0]['port']}"
    found = {}
    for role, job in specs("Job").items():
        pod, volumes = job["template"]["spec"], {}
        for volume in pod["volumes"]:
            (kind,) = volume.keys() - {"name"}
            (name,) = (volume[kind][key] for key in ("name", "secretName", "claimName") if key in volume[kind])
            volumes[volume["name"]] = sources[kind, name]
        (container,) = pod["containers"]
        assert container["livenessProbe"]["grpc"]["port"] == 7410
        found[role] = (
            container["args"],
            {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]},
        )
    return found


@pytest.mark.parametrize("describe", [compose, kubernetes])
def test_two_organisations_train_with_mutual_tls_through_a_partition(job, tmp_path, shell, describe):
    site = shell.cwd
    for folder in ("data", "run"):
        (site / folder).mkdir()
    settings = job | {"train.steps": 300, "train.checkpoint_every": 10, "model.dropout": 0.1, "timeouts.liveness": 3}
    paths = {
        key: str(Path(shutil.copy(job[key], site / "data")).relative_to(site)) for key in ("data.train", "data.eval")
    }
    write_job(site / "job.yaml", settings | paths)
    shell.run(*PROVISION.split())
    containers, run = describe(site), Run(site / "run")
    assert f"{HOME}/data" not in containers["backbone"][1]

    names = {role: ["provider.example" if role == "backbone" else role] for role in ROLES}
    with Hosts(tmp_path, names) as hosts:
        provider = hosts.addresses["backbone"]
        no_inbound = f"ip saddr {provider} tcp flags & (syn | ack) == syn drop"
        hosts.firewall(no_inbound)
        started = {}
        for role, (arguments, mounts) in containers.items():
            for target, source in mounts.items():
                link = tmp_path / role / Path(target).relative_to(HOME)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(source)
            started[role] = shell.start(*arguments, cwd=tmp_path / role, prefix=hosts.prefix(role))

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
