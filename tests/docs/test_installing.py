"""Each way to install splitfl, from a copy of the tracked files: the README's, a wheel, and the image."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest
from packaging.specifiers import SpecifierSet

from tests.support.jobs import ROOT, Run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST, *_, NEWEST = SpecifierSet(PROJECT["requires-python"]).filter(f"3.{minor}" for minor in range(30))
SHORT_RUN = ["launch", "--set", "train.steps=3", "--set", "model.hidden_size=32", "--out", "run"]


@pytest.fixture
def clone(tmp_path):
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "clone" / name)
    return tmp_path / "clone"


@pytest.mark.extended
def test_the_readmes_commands(clone, shell, tmp_path):
    install, test = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert test in (ROOT / ".ci/run").read_text().splitlines(keepends=True), "CI runs that one"
    (tmp_path / "constraints.txt").write_text(f"torch=={version('torch').partition('+')[0]}")
    script, env = f"{install}python -c 'import peft'", {"PIP_CONSTRAINT": str(tmp_path / "constraints.txt")}
    shell.start(command=["bash", "-ec", script], cwd=clone, env=env).wait(timeout=1400)
    first, *_, last = Run(clone / "runs/demo").column("ppl", "eval")
    assert last < first / 10


@pytest.mark.parametrize("python", [OLDEST, NEWEST])
@pytest.mark.extended
def test_a_wheel_trains_on_the_oldest_and_the_newest_python(clone, shell, tmp_path, python):
    env, scripts = os.environ | {"PYENV_VERSION": python}, tmp_path / "venv" / "bin"
    if subprocess.run(["sh", "-c", f"python{python} -m venv {tmp_path / 'venv'}"], env=env).returncode:
        pytest.skip(f"needs python{python}")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", clone], cwd=tmp_path, check=True)
    subprocess.run([scripts / "pip", "install", "--quiet", "--no-compile", *tmp_path.glob("*.whl")], check=True)
    for arguments in (SHORT_RUN, ["report", "run"]):
        shell.run(*arguments, command=[scripts / "splitfl"], env={"PYTHONPATH": ""})
    assert len(Run(shell.cwd / "run").losses) == 3 and (shell.cwd / "run/report.html").exists()
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("buildah") or os.geteuid(), reason="needs buildah, as root")
def test_the_image_trains_as_a_user_whom_it_does_not_know(clone, tmp_path):
    """SPLITFL_BASE_IMAGE names another base than the Dockerfile's, for a machine that reaches no registry."""

    def buildah(*arguments):
        env = os.environ | {"BUILDAH_ISOLATION": "chroot"}
        return subprocess.check_output(["buildah", *map(str, arguments)], env=env, text=True).strip()

    base = [f"--build-arg=BASE={name}" for name in [os.environ.get("SPLITFL_BASE_IMAGE")] if name]
    buildah("build", *base, "--iidfile", tmp_path / "id", "--file", clone / "deploy/Dockerfile", clone)
    container = buildah("from", image := (tmp_path / "id").read_text())
    (run := tmp_path / "run").mkdir()
    os.chown(run, 1234, 1234)
    try:
        stranger = ["run", "--user=1234:1234", f"--volume={run}:/home/splitfl/run", container, "--"]
        buildah(*stranger, "splitfl", *SHORT_RUN)
        buildah(
            *stranger, "python3", "-c", "import getpass, pathlib; (pathlib.Path.home() / getpass.getuser()).touch()"
        )
    finally:
        buildah("rm", container)
        buildah("rmi", image)
    assert len(Run(run).losses) == 3 and (run / "manifest.json").stat().st_uid == 1234
