"""A job whose sites each have their own settings and folder, and a search of what they were sent."""

import base64
import bz2
import gzip
import hashlib
import json
import lzma
import re
import urllib.parse
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from splitfl.core.control import Control
from splitfl.job.load import build
from splitfl.job.topology import topology_of
from splitfl.launch.threads import Threads
from splitfl.launch.training import main_of
from tests.support.jobs import snapshot
from tests.support.taps import Tap

_UNPACKERS = {
    rb"\x1f\x8b\x08": lambda: zlib.decompressobj(31),
    rb"\x78[\x01\x5e\x9c\xda]": zlib.decompressobj,
    rb"BZh": bz2.BZ2Decompressor,
    rb"\xfd7zXZ": lzma.LZMADecompressor,
}
PACKERS = gzip.compress, zlib.compress, bz2.compress, lzma.compress


class Sites:
    """Trains at once. `jobs` has each site's settings."""

    def __init__(self, jobs, folder):
        self.tap, self.folder = Tap(), folder
        self._topology = topology_of(build(next(iter(jobs.values()))))
        with ThreadPoolExecutor(len(jobs)) as pool:
            ended = {site: pool.submit(self._run, site, build(job)) for site, job in jobs.items()}
        self.errors = {site: str(error) for site, one in ended.items() if (error := one.exception())}

    def _run(self, site, config):
        (run := self.folder / site).mkdir(parents=True, exist_ok=True)
        mains = {name: main_of(name, config, run, Control()) for name in self._topology.at_site(site)}
        Threads(config, Control(), self.tap).run(mains, run)

    def received(self, site):
        """By sender and receiver, the frames that came from other sites."""
        own, found = self._topology.at_site(site), {}
        for sender, receiver, data in self.tap.traffic:
            if receiver in own and sender not in own:
                found.setdefault((sender, receiver), []).append(data)
        return found

    def known_at(self, site):
        """What it was sent, what its folder holds, and how it failed."""
        sent = [b"".join(frames) for frames in self.received(site).values()]
        assert sent
        return b"\n".join([*sent, on_disk(self.folder / site), self.errors.get(site, "").encode()])


def on_disk(folder):
    return b"\n".join(str(path.relative_to(folder)).encode() + data for path, data in snapshot(folder).items())


def found_in(data, planted):
    """Those of the `planted` texts that are in `data`, in any letter case or usual encoding, or as a plain hash."""
    streams = [data]
    for magic, unpacker in _UNPACKERS.items():
        for match in re.finditer(magic, data):
            with suppress(zlib.error, OSError, lzma.LZMAError):
                streams.append(unpacker().decompress(data[match.start() : match.start() + (1 << 20)]))
    whole = b"\n".join(streams).lower()
    return [text for text in planted if any(form.lower() in whole for form in _forms(text))]


def _forms(text):
    raw = text.encode()
    yield from (raw, text.encode("utf-16-le"), text.encode("utf-16-be"), raw.hex().encode())
    yield from (json.dumps(text)[1:-1].encode(), urllib.parse.quote(text).encode())
    for shift in range(3):  # The first and last characters depend on what stands beside it.
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(bytes(shift) + raw)[4:-4]
    for name in ("md5", "sha1", "sha256"):
        digest = hashlib.new(name, raw).digest()[:8]
        yield from (digest, digest.hex().encode())
