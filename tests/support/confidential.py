"""A confidential VM for tests: reports in the real formats, under a root that only an explicit key trusts.

    machine = Machine(Root.create(tmp_path))      # or Root.create(tmp_path, "tdx")
    machine.settings()                            # the value of `privacy.attestation` that accepts it
    machine.install(monkeypatch)                  # `guest.evidence` answers in this process
    [*machine.command(), "provider", ...]         # splitfl's CLI, in a process where it does
    replace(machine, debug=True)                  # and the other knobs
"""

import json
import sys
import uuid
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature

from splitfl.privacy.attestation import guest
from splitfl.privacy.attestation.evidence import Evidence, Gpu

DER, PEM = serialization.Encoding.DER, serialization.Encoding.PEM
PSS = padding.PSS(padding.MGF1(hashes.SHA384()), 48)


def _certificate(name, key, issuer, issuer_key):
    now = datetime.now(UTC)
    names = [x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)]) for text in (issuer, name)]
    builder = x509.CertificateBuilder(*names, key.public_key(), 1, now - timedelta(1), now + timedelta(30))
    return builder.sign(issuer_key, hashes.SHA384(), rsa_padding=PSS)


@dataclass(frozen=True)
class Root:
    folder: str
    technology: str = "sev-snp"

    @classmethod
    def create(cls, folder, technology="sev-snp"):
        root = cls(str(Path(folder) / f"root-{uuid.uuid4().hex[:8]}"), technology)
        Path(root.folder).mkdir(parents=True)
        key = rsa.generate_private_key(65537, 2048)
        private = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        Path(root.folder, "root.key").write_bytes(private)
        Path(root.file).write_bytes(_certificate("ARK-Milan", key, "ARK-Milan", key).public_bytes(PEM))
        return root

    @property
    def file(self):
        return f"{self.folder}/root.pem"


@dataclass(frozen=True)
class Machine:
    root: Root
    # Another image gives another measurement.
    image: str = "splitfl"
    debug: bool = False
    # "current" or "old".
    firmware: str = "current"
    # Every report holds these 64 bytes, in hexadecimal, whatever was asked for.
    replayed: str | None = None
    # The mode of each GPU, such as "confidential", "off" or "devtools".
    gpus: tuple[str, ...] = ()

    @property
    def measurement(self):
        digest = hashes.Hash(hashes.SHA384())
        digest.update(self.image.encode())
        return digest.finalize().hex()

    def settings(self):
        return {"measurements": [self.measurement], "root": self.root.file}

    def from_platform(self, report_data):
        if self.replayed:
            report_data = bytes.fromhex(self.replayed)
        top = serialization.load_pem_private_key(Path(self.root.folder, "root.key").read_bytes(), None)
        key = ec.generate_private_key(ec.SECP384R1())
        raw = bytearray(1184)
        raw[0], raw[0x34] = 2, 1
        raw[8:16] = (0x30000 | self.debug << 19).to_bytes(8, "little")
        raw[0x50:0xC0] = report_data + bytes.fromhex(self.measurement)
        r, s = decode_dss_signature(key.sign(bytes(raw[:0x2A0]), ec.ECDSA(hashes.SHA384())))
        raw[0x2A0:0x330] = r.to_bytes(72, "little") + s.to_bytes(72, "little")
        chain = [_certificate("SEV-VCEK", key, "SEV-Milan", top), _certificate("SEV-Milan", top, "ARK-Milan", top)]
        chain.append(x509.load_pem_x509_certificate(Path(self.root.file).read_bytes()))
        return Evidence(technology="sev-snp", report=bytes(raw), certificates=tuple(c.public_bytes(DER) for c in chain))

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
