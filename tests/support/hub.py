"""Tiny random models of each family, and their training by plain transformers, peft and torch."""

import numpy as np
import torch

from tests.support.jobs import PARTIES, TINY, VOCAB
from tests.support.unsplit import batches_of, optimise, rows_of

ROTARY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 24}
SHAPES = {
    "gpt2": {
        "n_embd": 32,
        "n_layer": 3,
        "n_head": 4,
        "n_positions": 32,
        "attn_pdrop": 0,
        "resid_pdrop": 0,
        "embd_pdrop": 0,
    },
    "llama": ROTARY
    | {
        "tie_word_embeddings": True,
        "pad_token_id": 12,
        "rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 50.0},
    },
    "mistral": ROTARY | {"sliding_window": 5, "head_dim": 12},
    "qwen2": ROTARY | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2},
    "qwen3": ROTARY | {"head_dim": 16, "tie_word_embeddings": True},
}
# These have no fused kernels. The Gemma's cap and window are small enough to show in a short text.
OTHER_SHAPES = {
    "gemma2": ROTARY | {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 2.0},
    "gemma": ROTARY | {"head_dim": 8},
    "gemma3_text": ROTARY | {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 5, "num_hidden_layers": 6},
    "cohere": ROTARY | {"logit_scale": 0.5},
    "phi": ROTARY,
    "phi3": ROTARY
    | {
        "pad_token_id": None,
        "original_max_position_embeddings": 12,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
    },
    "mixtral": ROTARY | {"num_local_experts": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 3, "state_size": 4},
}


def on(engine, roles=PARTIES):
    return {f"parties.{role}.engine": engine for role in roles}


def make_model(folder, family, **changes):
    """Saved in shards. Biases and norms are disturbed, or a slip in them would not show."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = (
        (SHAPES | OTHER_SHAPES)[family] | {"vocab_size": VOCAB, "bos_token_id": None, "eos_token_id": None} | changes
    )
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, initializer_range=0.15, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="40KB")
    return folder


def job_for(job, folder):
    """No id ends a document, as none does in transformers. What would be fitted to the model is as in `job`."""
    sizeless = {key: value for key, value in job.items() if not key.startswith("model.")}
    stated = on("mindspore") | {"train.micro_batches": 1}
    return stated | sizeless | {"model.pretrained": str(folder), "data.eod_id": None, "data.shuffle": False}


def load_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def with_adapters(model, first, targets="all-linear"):
    """`first` has the adapters' values, at a rank of 4 and an alpha of 12."""
    from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

    transposed = model.config.model_type == "gpt2"
    settings = LoraConfig(r=4, lora_alpha=12, target_modules=targets, fan_in_fan_out=transposed)
    model = get_peft_model(model, settings)
    set_peft_model_state_dict(model, {f"base_model.model.{name}": torch.tensor(a) for name, a in first.items()})
    return model


def mean_loss(model, rows):
    total, count = 0, 0
    for length in {len(row) for row in rows}:
        ids = torch.tensor(np.array([row for row in rows if len(row) == length])).long()
        logits = model(ids[:, :-1]).logits.flatten(0, 1)
        total = total + torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction="sum")
        count += len(logits)
    return total / count


def train_plainly(model, settings):
    """The losses and the gradient norms."""
    batches = batches_of(
        rows_of(np.load(settings["data.train"])), settings["train.batch_size"], settings["train.steps"]
    )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    rates = TINY["optimizer.lr"], TINY["optimizer.warmup_steps"], TINY["optimizer.decay_steps"]
    return optimise(weights, lambda rows: mean_loss(model, rows), batches, *rates)


def trained_weights(model):
    named = (
        (name.removeprefix("base_model.model.").replace(".default", ""), w) for name, w in model.named_parameters()
    )
    return {name: weight.detach().numpy() for name, weight in named if weight.requires_grad}
