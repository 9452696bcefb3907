"""dstack's event log, which extends a TDX measurement from the OS image to the containers."""

import hashlib
import json
from collections.abc import Callable, Sequence
from itertools import takewhile

from splitfl.privacy.attestation.evidence import Event, Refused, untrusted

_EVENT_TYPE = 0x08000001


def application(events: Sequence[Event], rtmr3: bytes, *, with_gpus: bool) -> dict[str, str]:
    """What the log says of the application, without what differs from one instance to the next.

    The key provider counts, because whoever has the disk's key can change the containers that are unpacked on it.
    """
    if not any(_replay(events, encode) == rtmr3 for encode in (_version_1, _version_2)):
        raise untrusted("the provider's event log is not the one that its quote measured")
    # After the boot, a container can add any event that it likes.
    boot = list(takewhile(lambda event: event.name != "system-ready", events))
    if with_gpus and not any(event.name == "gpu-attestation" for event in boot):
        raise Refused(
            "the provider's VM did not check its GPUs' own reports when it booted; "
            "ask for dstack 0.6 or later, with attest_gpu left on"
        )
    key_provider = json.loads(_only(boot, "key-provider"))
    return {"compose hash": _only(boot, "compose-hash").hex(), "key provider": bytes.fromhex(key_provider["id"]).hex()}


def _only(boot: Sequence[Event], name: str) -> bytes:
    payloads = [event.payload for event in boot if event.name == name]
    if len(payloads) != 1:
        raise untrusted(f"the provider's event log does not have exactly one {name} from its boot")
    return payloads[0]


def _replay(events: Sequence[Event], encode: Callable[[Event], bytes]) -> bytes:
    register = bytes(48)
    for event in events:
        register = hashlib.sha384(register + hashlib.sha384(encode(event)).digest()).digest()
    return register


def _version_1(event: Event) -> bytes:
    return b":".join([_EVENT_TYPE.to_bytes(4, "little"), event.name.encode(), event.payload])


def _version_2(event: Event) -> bytes:
    fields = {"name": event.name, "payload": event.payload.hex(), "type": _EVENT_TYPE}
    return json.dumps(fields, separators=(",", ":")).encode()
