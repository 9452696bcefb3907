"""Speculative decoding, with the backbone behind a slow link."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import splitfl
from benchmarks import machine, running, tuning
from benchmarks.lora import CHAT_MODEL
from splitfl.inference import generation
from splitfl.inference.session import Session
from splitfl.job.names import PROVIDER
from splitfl.launch.child import sharing_cores
from splitfl.launch.ports import reserve_port
from splitfl.runs.stored import StoredRun
from splitfl.runtime.party.decoding import Decoder
from splitfl.transport.slow_link import LinkSpec, slow_link

ROUNDS, NEW_TOKENS, LINK = 5, 48, "40ms"
_OPEN = "Tell me a story about a lighthouse keeper."


def _prompts() -> dict[str, str]:
    paragraph = next(line for line in (tuning.wikitext() / "test.txt").open() if len(line) > 500 and "@" not in line)
    return {"quotes its prompt": f"Repeat this text word for word: {paragraph[:400].strip()}", "open-ended": _OPEN}


@contextmanager
def _backbone(run: Path) -> Iterator[str]:
    """Yields the address that reaches it over the link."""
    with ExitStack() as stack:
        address = reserve_port(stack)
        command = ["serve", str(run), "--role=backbone", f"--set=parties.backbone.address={address}"]
        server = stack.enter_context(subprocess.Popen([sys.executable, "-m", "splitfl", *command], env=sharing_cores()))
        stack.callback(server.terminate)
        yield stack.enter_context(slow_link(LinkSpec.parse(LINK), address))[0]


def _answer(session: Session, prompt: str) -> tuple[str, float, float]:
    """Its text, its seconds from the first round on, and its tokens for each round."""
    starts, ends, go_round = list[float](), list[float](), Decoder.go_round

    def timed(*arguments: Any) -> Any:
        starts.append(time.perf_counter())
        return go_round(*arguments)

    request = generation.request(prompt, NEW_TOKENS, chat=True)
    with mock.patch.object(Decoder, "go_round", timed):
        (text,) = session.generate([request], lambda _: ends.append(time.perf_counter()))
    return text, ends[-1] - starts[0], len(ends) / sum(start < ends[-1] for start in starts)


def measure(_: Path | None) -> str:
    rows = []
    with running.scratch() as folder:
        job = {"model.pretrained": CHAT_MODEL, "lora.rank": 8, "train.steps": 0, "data.train": "examples/chats.jsonl"}
        run = splitfl.train(job | {"data.eval_fraction": None}, out=folder / "run").path
        with _backbone(run) as address:
            (folder / "owner").mkdir()
            for path in run.iterdir():
                if path.name != "backbone":
                    (folder / "owner" / path.name).symlink_to(path)
            stored = StoredRun(folder / "owner", "last", {}, [PROVIDER])
            plain, drafting = (
                Session.of(stored, stored.config(pairs=[f"parties.backbone.address={address}", *pairs]))
                for pairs in (["generation.drafts=none"], [])
            )
            for title, prompt in _prompts().items():
                answers = [(_answer(plain, prompt), _answer(drafting, prompt)) for _round in range(ROUNDS)]
                ratios = sorted(one[1] / other[1] for one, other in answers)
                speed = f"**{statistics.median(ratios):.2f}** ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                is_same = all(one[0] == other[0] for one, other in answers)
                rows.append([title, f"{answers[0][1][2]:.1f}", speed, "the same" if is_same else "differs"])
    header = ("answer", "tokens a round trip", "speed, to no drafts (range)", "greedy text")
    return f"{running.table(header, rows)}\n\nOn {machine.name()}."
