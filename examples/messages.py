"""Writes made-up messages to a clinic for docs/quickstart-dp.md: python -m examples.messages FILE"""

import json
import random
import sys
from pathlib import Path

NAMES = ["Anna Berg", "Omar Haddad", "Li Wei", "Tom Fischer", "Priya Nair", "Grace Okafor", "Jonas Lind", "Mia Costa"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
REQUESTS = {
    "appointment": ["Can I come in on {day}?", "Please move my visit to {day}.", "I need to see a doctor by {day}."],
    "billing": ["I was charged twice on {day}.", "The invoice of {day} is too high.", "Can I pay on {day}?"],
    "prescription": ["My pills run out on {day}.", "Please renew my inhaler by {day}.", "I need a refill on {day}."],
    "results": ["Is the blood test of {day} back?", "What did the scan on {day} show?", "Send me {day}'s lab report."],
}


def write(path: Path, count: int = 600) -> None:
    draws = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            label = draws.choice(list(REQUESTS))
            request = draws.choice(REQUESTS[label]).format(day=draws.choice(DAYS))
            text = f"{request} {draws.choice(NAMES)}, patient {draws.randrange(1000, 10_000)}"
            file.write(json.dumps({"text": text, "label": label}) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
