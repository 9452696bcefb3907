"""The keys of `privacy.attestation`."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from splitfl.job.section import Section, listed


def _measurement(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[0-9a-fA-F]{96}", value.strip()):
        raise ValueError("should be 96 hexadecimal digits, in quotes")
    return value.strip().lower()


Measurement = Annotated[str, BeforeValidator(_measurement)]


class Attestation(Section):
    measurements: Annotated[list[Measurement], Field(min_length=1), BeforeValidator(listed)]
    # A certificate that is trusted in place of AMD's and Intel's.
    root: str | None = None
