"""The provider's CA, and the key by which it knows each tenant."""

import re
import shutil
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from filelock import FileLock

from splitfl.core import files, outputs
from splitfl.core.errors import InputError
from splitfl.job.names import OWNER_NAME, PROVIDER
from splitfl.job.schema import Tls
from splitfl.provider.policy import Policy
from splitfl.transport import authority
from splitfl.transport.authority import CA_CERTIFICATE, CERTIFICATE, KEY, Authority
from splitfl.transport.provision import CERTIFICATE_KIND, write_private
from splitfl.transport.security import certified_names


class Tenants:
    def __init__(self, folder: Path) -> None:
        """`folder` is the service's --out."""
        self._folder = folder

    def own_kit(self, host_names: Sequence[str] = ()) -> Tls:
        """The service's. It lasts as long as the CA."""
        issuer, kit = self._authority(), self._folder / "kit"
        names = [PROVIDER, *host_names]
        if kit.exists() and certified_names(x509.load_pem_x509_certificate((kit / CERTIFICATE).read_bytes())) != names:
            shutil.rmtree(kit)
        if not kit.exists():
            write_private(kit, issuer.issue(PROVIDER, authority.MAX_DAYS, names))
        return Tls(ca=str(kit / CA_CERTIFICATE), cert=str(kit / CERTIFICATE), key=str(kit / KEY))

    def sign(self, request: Path, days: int) -> tuple[str, Path]:
        """Returns the tenant, and the file to send it. Any key that it had before is no longer accepted."""
        name, key = authority.read_request(request)
        try:
            Policy.model_validate({"tenants": [name]})
        except ValueError:
            raise InputError(f"{request} is for {name!r:.60}, which cannot be a tenant's name") from None
        signed = self._authority().certify(key, name, [name], days)
        path = self._path(name)
        outputs.write(path, CERTIFICATE_KIND, (signed[CERTIFICATE] + signed[CA_CERTIFICATE]).decode())
        return name, path

    def revoke(self, name: str) -> None:
        if name not in self.certified():
            raise InputError(f"{name:.80} has no certificate in {self._folder}")
        self._path(name).unlink()

    def certified(self) -> list[str]:
        return sorted(path.parent.name for path in self._folder.glob("tenants/*/provider.pem"))

    def holder(self, certificate: bytes) -> str | None:
        """The tenant whose key that is, if it has not been revoked. The caller has shown that it holds the key."""
        shown = x509.load_pem_x509_certificate(certificate)
        name = authority.common_name(shown)
        if not re.fullmatch(OWNER_NAME, name, re.ASCII):
            return None
        try:
            known = x509.load_pem_x509_certificate(self._path(name).read_bytes())
        except (OSError, ValueError):
            return None
        is_current = datetime.now(UTC) <= known.not_valid_after_utc
        return name if is_current and known.public_key() == shown.public_key() else None

    def _path(self, name: str) -> Path:
        return self._folder / "tenants" / name / "provider.pem"

    def _authority(self) -> Authority:
        files.make_folder(self._folder)
        with FileLock(self._folder / ".ca.lock"):
            if not (self._folder / "ca").exists():
                write_private(self._folder / "ca", Authority.new().files())
        return Authority.read(self._folder / "ca")
