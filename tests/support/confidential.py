"""A confidential VM for tests: reports in the real formats, under a root that only an explicit key trusts.

machine = Machine(Root.create(tmp_path))      # or Root.create(tmp_path, "tdx")
machine.settings()                            # the value of `privacy.attestation` that accepts it
machine.install(monkeypatch)                  # `guest.evidence` answers in this process
[*machine.command(), "provider", ...]         # splitfl's CLI, in a process where it does
replace(machine, debug=True)                  # and the other knobs
"""

import hashlib
import json
import sys
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from splitfl.privacy.attestation import guest
from splitfl.privacy.attestation.evidence import Gpu
from tests.support import amd, intel
from tests.support.pki import PEM, certificate


@dataclass(frozen=True)
class Root:
    """A vendor's keys. They are in a folder, so that another process can sign with them."""

    folder: str
    technology: str = "sev-snp"
    # Of AMD's.
    product: str = "Genoa"

    @classmethod
    def create(cls, folder, technology="sev-snp", product="Genoa"):
        root = cls(str(Path(folder) / f"root-{uuid.uuid4().hex[:8]}"), technology, product)
        Path(root.folder).mkdir(parents=True)
        for name in ("root", "signer"):
            key = (
                ec.generate_private_key(ec.SECP256R1())
                if technology == "tdx"
                else rsa.generate_private_key(65537, 2048)
            )
            private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
            Path(root.folder, f"{name}.key").write_bytes(private)
        own = certificate(root.name, root.key("root"), root.name, root.key("root"), ca=True)
        Path(root.file).write_bytes(own.public_bytes(PEM))
        return root

    @property
    def name(self):
        return "Intel SGX Root CA" if self.technology == "tdx" else f"ARK-{self.product}"

    @property
    def file(self):
        return f"{self.folder}/root.pem"

    @property
    def certificate(self):
        return x509.load_pem_x509_certificate(Path(self.file).read_bytes())

    def key(self, name):
        private = Path(self.folder, f"{name}.key").read_bytes()
        return serialization.load_pem_private_key(private, None, unsafe_skip_rsa_key_validation=True)


@dataclass(frozen=True)
class Machine:
    root: Root
    # Another image gives another measurement. Under TDX it is the text of dstack's app-compose.json.
    image: str = "splitfl"
    debug: bool = False
    # "current" or "old".
    firmware: str = "current"
    # Every report holds these 64 bytes, in hexadecimal, whatever was asked for.
    replayed: str | None = None
    # The mode of each GPU, such as "confidential", "off" or "devtools".
    gpus: tuple[str, ...] = ()
    migratable: bool = False
    revoked: bool = False
    vlek: bool = False
    # Offsets in the report, each with the bytes, in hexadecimal, that are put there before it is signed.
    edits: tuple[tuple[int, str], ...] = ()

    @property
    def digest(self):
        return hashlib.sha384(self.image.encode()).digest()

    @property
    def measurement(self):
        if self.root.technology == "sev-snp":
            return self.digest.hex()
        compose_hash = hashlib.sha256(self.image.encode()).hexdigest()
        lines = ["dstack", *(register.hex() for register in intel.OS_IMAGE), compose_hash, intel.KEY_PROVIDER, ""]
        return hashlib.sha384("\n".join(lines).encode()).hexdigest()

    def settings(self):
        return {"measurements": [self.measurement], "root": self.root.file}

    def from_platform(self, report_data):
        if self.replayed:
            report_data = bytes.fromhex(self.replayed)
        vendor = intel if self.root.technology == "tdx" else amd
        return vendor.evidence(self, report_data)

    def install(self, monkeypatch=None):
        patch = monkeypatch.setattr if monkeypatch else setattr
        patch(guest, "from_platform", self.from_platform)
        patch(guest, "gpus", lambda: tuple(Gpu(name="NVIDIA H100", mode=mode) for mode in self.gpus))

    def command(self):
        """What stands for `splitfl` on a command line. It works from any folder."""
        start = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); import {__name__} as m; m.main()"
        return [sys.executable, "-c", start, json.dumps(asdict(self))]


def main():
    from splitfl.cli.main import main as cli

    fields = json.loads(sys.argv.pop(1))
    Machine(**fields | {"root": Root(**fields["root"])}).install()
    sys.argv[0] = "splitfl"
    cli()
