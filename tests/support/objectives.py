"""Small jobs with an objective, and the functions that they name."""

import numpy as np

from tests.support.hub import make_model, on
from tests.support.text import TEMPLATES, VOCAB, make_tokenizer, write_records

MODULE = __name__
WORDS = ["turquoise", "crimson", "parcel", "12", "is", "the", "where", "colour"]
JOB = {"data.seq_length": 48, "data.shuffle": False, "data.eval_fraction": None, **on("torch")}
JOB |= {"model.embedding_blocks": 1, "model.head_blocks": 1, "train.batch_size": 4, "train.micro_batches": 2}
JOB |= {"train.steps": 2, "train.eval_every": 0, "train.checkpoint_every": 1, "train.early_stopping": 0}
# The optimizer's state is then the last gradient.
JOB |= {"optimizer.type": "sgd", "optimizer.momentum": 1e-12, "optimizer.clip_norm": None, "optimizer.lr": 0.05}
JOB |= {"optimizer.warmup_steps": 0, "optimizer.schedule": "constant"}
LORA = {"lora.rank": 4, "lora.alpha": 12}
SETTINGS = {
    "dpo": {},
    "kto": {},
    "grpo": {"train.rewards": f"{MODULE}:vowels", "train.group_size": 3, "train.max_new_tokens": 6, "train.beta": 0.3},
}
# The arguments of each call of `vowels`.
CALLS = []


def base(folder, family):
    make_model(folder, family, vocab_size=VOCAB, eos_token_id=1, max_position_embeddings=64, pad_token_id=None)
    return {"model.pretrained": str(make_tokenizer(folder, TEMPLATES["chatml"]))}


def records(objective, count=8, seed=0):
    draws = np.random.default_rng(seed)

    def text():
        return "".join(f" {word}" for word in draws.choice(WORDS, draws.integers(1, 5)))

    rest = {
        "dpo": lambda _: {"chosen": text(), "rejected": text()},
        "kto": lambda number: {"completion": text(), "label": number % 3 != 1},
        "grpo": lambda number: {"Bonus": number},
    }
    return [{"prompt": f"{seed}{number}{text()}"} | rest[objective](number) for number in range(count)]


def job_of(objective, model, folder):
    data = write_records(folder / f"{objective}.jsonl", records(objective))
    return JOB | model | SETTINGS[objective] | {"train.objective": objective, "data.train": str(data)}


def vowels(completions, **arguments):
    CALLS.append({"completions": completions, **arguments})
    return [sum(map(str(text).count, "aeiou")) / 4 for text in completions]


def own_dpo(batch, logprobs):
    """In operations that torch and MindSpore both have."""
    rewards = batch.beta * ((logprobs - batch.reference_logprobs) * batch.mask).sum(1)
    margins = rewards[0::2] - rewards[1::2]
    return (1 + (-margins).exp()).log(), {"gap": margins.mean()}


def own_dpo_of_logits(batch, logits):
    logprobs = logits - logits.exp().sum(-1).log()[..., None]
    gather = getattr(logprobs, "gather_elements", logprobs.gather)
    return own_dpo(batch, gather(2, batch.labels[..., None])[..., 0])[0].mean()
