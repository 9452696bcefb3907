"""Made-up data for DPO and GRPO, and a reward that checks an answer: python -m examples.orders FOLDER"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

ITEMS = ("lamp", "kettle", "scarf", "globe", "parasol", "teapot", "radio", "blanket")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")
QUESTIONS = (
    "Where is my {item}? The order is {order}.",
    "Order {order} has not come. It is a {item}.",
    "I ordered a {item} on {day}, as order {order}. Any news?",
)
HELPFUL = (
    "I am sorry for the wait. I will look up order {order} now.",
    "Thank you for asking. Your {item} is order {order}, and I will trace it.",
    "Let me check on your {item}, order {order}, right away.",
)
CURT = ("It will come when it comes.", "Ask again on {day}.", "We are busy. Your {item} can wait.")


def preference(draws: random.Random) -> dict[str, Any]:
    """The worse answer is curt, or it is just as polite and names another order."""
    facts = {"item": draws.choice(ITEMS), "day": draws.choice(DAYS), "order": draws.randrange(1000, 10_000)}
    if draws.random() < 0.5:
        worse = draws.choice(CURT).format(**facts)
    else:
        worse = draws.choice(HELPFUL).format(**facts | {"order": draws.randrange(1000, 10_000)})
    return {
        "prompt": [{"role": "user", "content": draws.choice(QUESTIONS).format(**facts)}],
        "chosen": [{"role": "assistant", "content": draws.choice(HELPFUL).format(**facts)}],
        "rejected": [{"role": "assistant", "content": worse}],
    }


def question(draws: random.Random) -> dict[str, Any]:
    item, price = draws.choice(ITEMS), draws.randrange(10, 100)
    text = f"A {item} costs {price} euros. How many euros does it cost? Answer with a number."
    return {"prompt": [{"role": "user", "content": text}], "price": price}


def price_first(completions: list[list[dict[str, str]]], price: list[int], **_: Any) -> list[float]:
    """1 if the answer's first word is the right price, a half if its second is, and so on. 0 if it lacks the price."""
    rewards = []
    for (message,), right in zip(completions, price, strict=True):
        words = re.findall(r"\w+", message["content"])
        rewards.append(1 / (1 + words.index(str(right))) if str(right) in words else 0.0)
    return rewards


def write(folder: Path, count: int = 200) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, make in (("preferences", preference), ("questions", question)):
        draws, lines = random.Random(0), dict[str, None]()
        while len(lines) < count:
            lines[json.dumps(make(draws)) + "\n"] = None
        (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
