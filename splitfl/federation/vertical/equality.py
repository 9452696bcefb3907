"""Which members of a group hold the same value, by ECDH. Unlike a hash, it lets nobody try guesses at another's."""

from collections.abc import Callable, Sequence

from splitfl.core.errors import ProtocolError
from splitfl.federation.vertical.blinding import POINT_BYTES, TAG_BYTES, Blinder


def first_holders(value: str, members: Sequence[str], gather: Callable[[bytes], list[bytes]]) -> list[str]:
    """For each member, the first one that has its value. All call it together, and `gather` gives all their bytes."""
    blinder = Blinder()
    points, own_tags = gather(blinder.blind([value])), b""
    for member, point in zip(members, points, strict=True):
        try:
            if len(point) != POINT_BYTES:
                raise ValueError
            own_tags += blinder.tags(point)
        except ValueError:
            raise ProtocolError(member, "a blinded value that is no point of the group") from None
    tags = gather(own_tags)

    def tag(by: int, of: int) -> bytes:
        return tags[by][of * TAG_BYTES : (of + 1) * TAG_BYTES]

    numbers = range(len(members))
    return [next(members[other] for other in numbers if tag(one, other) == tag(other, one)) for one in numbers]
