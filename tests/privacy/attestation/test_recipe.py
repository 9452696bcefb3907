"""deploy/compose-dstack.yaml, and the commands with which docs/attestation.md computes its measurement."""

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pytest
import yaml

from splitfl.privacy.attestation import sources
from tests.privacy.attestation.conftest import check
from tests.support import intel
from tests.support.jobs import ROOT
from tests.support.processes import until

RECIPE = (ROOT / "deploy/compose-dstack.yaml").read_text()


def computed(folder, app_compose):
    (folder / "app-compose.json").write_text(app_compose)
    (commands,) = re.findall(r"^ *(COMPOSE=.*?)```", (ROOT / "docs/attestation.md").read_text(), re.S | re.M)
    registers = dict(zip(["MRTD", "RTMR0", "RTMR1", "RTMR2"], map(bytes.hex, intel.OS_IMAGE), strict=True))
    variables = os.environ | registers | {"KEY_PROVIDER": intel.KEY_PROVIDER}
    return subprocess.check_output(["sh", "-c", commands], cwd=folder, env=variables, text=True).split()[0]


def test_the_pages_commands_give_the_measurement_that_the_owner_finds(tdx, tmp_path):
    measurement = computed(tmp_path, RECIPE)
    assert check(replace(tdx, image=RECIPE), measurements=[measurement]).measurement == measurement


def test_the_recipe_takes_nothing_from_outside_its_own_text():
    compose = yaml.safe_load(RECIPE)
    (service,) = compose["services"].values()
    assert "$" not in RECIPE
    assert "@sha256:" in service["image"]
    assert [volume.split(":")[0] for volume in service["volumes"]] == [str(sources.DSTACK_SOCKET), "run"]
    assert all(config.keys() == {"content"} for config in compose["configs"].values())


@pytest.mark.slow
def test_the_recipes_service_shows_its_report_and_lets_its_tenant_in(tdx, shell, ports, tmp_path):
    shell.run("request", "acme")
    shell.run("provider", "sign", "kits/acme.csr")
    certificate = (shell.cwd / "provider/tenants/acme/provider.pem").read_text()
    (shell.cwd / "kits/acme/provider.pem").write_text(certificate)

    compose, home, address = yaml.safe_load(RECIPE), tmp_path / "home", ports.take()
    service = compose["services"]["provider"]
    for config in service["configs"]:
        path = Path(home, PurePosixPath(config["target"]).relative_to("/home/splitfl"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(compose["configs"][config["source"]]["content"].replace("CERTIFICATE\n", certificate))
    machine = replace(tdx, image=RECIPE)
    arguments = [word.replace("0.0.0.0:7401", address) for word in service["command"]]
    provider = shell.start(*arguments, cwd=home, command=machine.command())
    until(lambda: "is listening" in provider.output or provider.popen.poll() is not None)
    assert "is listening" in provider.output

    measurement = computed(tmp_path, RECIPE)
    assert measurement in shell.run("attest", address, "--root", tdx.root.file)
    job = {"privacy": {"attestation": {"measurements": [measurement], "root": tdx.root.file}}}
    (shell.cwd / "job.yaml").write_text(yaml.safe_dump(job))
    assert "There is no job." in shell.run("jobs", "list", "--provider", address, "-c", "job.yaml")
