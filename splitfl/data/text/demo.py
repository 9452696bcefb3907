"""The demo's text: Python's own help topics, which every installation has."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass

_HOLD_OUT_EVERY = 10


@dataclass(frozen=True)
class DemoText:
    held_out: bool
    # What the user is told that it is, where it is not the demo's.
    purpose: str | None = None
    is_text, has_records, size = True, True, 0

    @property
    def name(self) -> str:
        return self.purpose or f"the demo's {'held-out' if self.held_out else 'training'} text"

    def version(self) -> object:
        return self.held_out, platform.python_version()

    def documents(self, *_: object) -> Iterator[str]:
        from pydoc_data.topics import topics

        # Some topics quote others whole. Each paragraph is used once, or held-out text would be trained on.
        seen: set[str] = set()
        for number, name in enumerate(sorted(topics), 1):
            fresh = [paragraph for paragraph in topics[name].strip().split("\n\n") if paragraph not in seen]
            seen.update(fresh)
            if (number % _HOLD_OUT_EVERY == 0) == self.held_out:
                yield "\n\n".join(fresh)
