"""A tiny chat model with a tokenizer of its own, and a job for it."""

from tests.support.hub import make_model, on
from tests.support.text import FIELD_INPUTS, TEMPLATES, VOCAB, make_tokenizer

CHAT = FIELD_INPUTS / "chat.jsonl"
JOB = {"data.seq_length": 64, "train.batch_size": 2, "train.steps": 3, "train.eval_every": 0, **on("torch")}
JOB |= {"optimizer.lr": 1e-2, "optimizer.warmup_steps": 0, "train.checkpoint_every": 0}
JOB |= {"data.eval_fraction": None, "optimizer.decay_steps": 200_000, "train.micro_batches": 1}


def base_model(folder, family, template=TEMPLATES["chatml"]):
    """Its own end is </s>, which is not the template's end of a turn."""
    make_model(folder, family, vocab_size=VOCAB, eos_token_id=1, max_position_embeddings=64, pad_token_id=None)
    return {"model.pretrained": str(make_tokenizer(folder, template))}


def with_added_token(base, folder):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(base["model.pretrained"])
    tokenizer.add_tokens(["parcel?"])
    tokenizer.save_pretrained(folder)
    return {"data.tokenizer": str(folder), "data.train": str(CHAT), "data.eval": str(CHAT), "lora.rank": 2}
