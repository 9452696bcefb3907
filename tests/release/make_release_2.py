"""Wrote tests/fixtures/release-2: python make_release_2.py FOLDER, from a checkout of 0570638 that is on the path.

The runs of release-1 were written by `make` in that commit's tests/release/record.py. Stored runs are never made again.
"""

import json
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import record
import torch
import transformers
import yaml
from splitfl.wire import splitfl_pb2 as pb

from tests.release.record import MINE
from tests.support import columns, hub, jobs, owners, tasks, text

PLACEHOLDER = "/release-2"
TORCH = hub.on("torch")
COMMON = {"train.batch_size": 4, "train.keep_checkpoints": 1, "optimizer.warmup_steps": 2}
SMALL = {"model.hidden_size": 8, "model.num_layers": 2, "model.num_heads": 2}


def save_model(folder, family, **sizes):
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.15)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    return str(folder)


def language_jobs(folder):
    text.make_tokenizer(folder / "gpt2", text.TEMPLATES[min(text.TEMPLATES)])
    ends = {"vocab_size": text.VOCAB, "bos_token_id": 0, "eos_token_id": 1}
    gpt2 = save_model(folder / "gpt2", "gpt2", n_embd=8, n_layer=2, n_head=2, n_positions=128, **ends)
    blocks = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    neox = save_model(folder / "neox", "gpt_neox", **blocks, **ends | {"vocab_size": jobs.VOCAB})
    lines = [f"Van {number} is {('turquoise', 'crimson')[number % 2]}." for number in range(400)]
    (folder / "vans.txt").write_text("\n".join(lines))
    (folder / "vans-eval.txt").write_text("\n".join(lines[::-20]))
    chats = [
        {"messages": [{"role": "user", "content": f"{n} and {n}?"}, {"role": "assistant", "content": str(2 * n)}]}
        for n in range(20)
    ]
    text.write_records(folder / "chats.jsonl", chats)
    notes = [{"text": f"Ines Okoro is at ines{n}@example.com, with the card 4111111111111111."} for n in range(12)]
    text.write_records(folder / "notes.jsonl", notes)

    ids = {key: value for key, value in jobs.tiny_job(folder).items() if key.startswith("data.")} | COMMON | TORCH
    scratch = ids | SMALL | {"model.vocab_size": jobs.VOCAB}
    vans = {"model.pretrained": gpt2, "data.train": str(folder / "vans.txt")}
    vans["data.eval"] = str(folder / "vans-eval.txt")
    held_out = COMMON | TORCH | {"data.eval_fraction": 0.25, "data.seq_length": 96}
    chain = {"model.num_layers": 4, "model.backbones": 2, "model.head_blocks": 1, "train.micro_batches": 2}
    hosted = {"lora.rank": 2, "data.seq_length": 16, "provider.address": record.ADDRESS}
    return {
        "causal-lm": held_out | {"model.pretrained": gpt2, "lora.rank": 2, "data.train": str(folder / "chats.jsonl")},
        "splitter": ids | {"model.pretrained": neox},
        "defaults": vans,
        "chain": scratch | chain | {"parties.backbone-2.engine": "torch"},
        "masked": held_out | SMALL | {"data.train": str(folder / "notes.jsonl"), "privacy.mask": True},
        "provider": vans | COMMON | TORCH | hosted,
    }


def labelled_jobs(folder):
    narrow = {"hidden_size": 8, "d_model": 8, "d_kv": 2, "num_hidden_layers": 2, "num_layers": 2, "encoder_layers": 2}
    narrow |= dict.fromkeys(("intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 16)
    found = {}
    for task, (family, _, sizes) in tasks.MODELS.items():
        sizes.update({key: narrow[key] for key in narrow.keys() & sizes.keys()})
        if family == "bert":
            sizes["max_position_embeddings"] = 32
        (folder / task).mkdir()
        job = tasks.make_job(folder / task, task)
        found[task] = COMMON | {key: job[key] for key in ("model.pretrained", "data.train", "data.eval")}
    return found


def table_and_owner_jobs(folder):
    (folder / "mine.py").write_text(MINE)
    hidden = np.random.default_rng(0).standard_normal((22, 6), np.float32)
    np.savez(folder / "rows.npz", hidden=hidden, labels=hidden[:, :3].argmax(1))
    own = {"model.family": "mine:build", "data.train": str(folder / "rows.npz"), "data.eval_fraction": 0.25}
    by_columns = columns.by_columns(folder) | {"model.hidden_size": 8, "train.keep_checkpoints": 1}
    table = {key: value for key, value in by_columns.items() if not key.startswith(("owners.", "federation."))}
    table |= {"data.train": str(folder / "bank.csv"), "data.id": "customer", "data.labels": "default"}
    by_rows = owners.federation(folder) | SMALL | {"model.num_layers": 3, "train.keep_checkpoints": 1}
    return {
        "own": COMMON | TORCH | own,
        "tabular": table,
        "columns": by_columns,
        "shared-ends": by_rows,
        "private-ends": by_rows | {"federation.ends": "private"},
    }


def make(folder):
    found = language_jobs(folder) | labelled_jobs(folder) | table_and_owner_jobs(folder)
    found = {name: job | {"train.steps": record.STORED_STEPS} for name, job in found.items()}
    (folder / "jobs.json").write_text(json.dumps(found, indent=1) + "\n")
    (folder / "policy.yaml").write_text(yaml.safe_dump({"models": [str(folder / "gpt2")]}))
    sys.path.append(str(folder))
    address = record.free_address()
    for name in found:
        with record.providing(folder, address) if name == "provider" else nullcontext():
            record.train(name, folder, record.STORED_STEPS)

    for name in ("cache", "tensorboard", "__pycache__", "shared-weights"):
        for path in list(folder.rglob(name)):
            shutil.rmtree(path)
    for path in [*folder.rglob("*.lock"), *folder.rglob("*.log")]:
        path.unlink()
    record.replace(folder, str(folder), PLACEHOLDER)
    record.replace(folder, address, record.ADDRESS)
    (path,) = folder.glob("provider/jobs/*/*/job.json")
    job = json.loads(path.read_text())
    submission = pb.Submission.FromString(bytes.fromhex(job["submission"]))
    submission.model = f"{PLACEHOLDER}/gpt2"
    path.write_text(json.dumps(job | {"submission": submission.SerializeToString().hex()}, indent=2))


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
