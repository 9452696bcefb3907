"""QLoRA with transformers, peft and bitsandbytes, under splitfl's optimizer settings.

python -m benchmarks.precision_baseline MODEL TRAINING_ROWS HELD_OUT_ROWS

It prints the held-out perplexity before and after.
"""

import json
import math
import sys
from typing import Any

import numpy as np
import torch
import transformers

from splitfl.core.imports import import_bitsandbytes

RANK, LR, WARMUP_STEPS = 8, 5e-4, 10


def _loss(model: Any, rows: torch.Tensor) -> torch.Tensor:
    logits = model(rows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


def perplexities(name: str, training: torch.Tensor, held_out: torch.Tensor) -> list[float]:
    import_bitsandbytes("this baseline")
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4, dtype=torch.bfloat16)
    # It stays in training mode. In the other, bitsandbytes packs the weights into a form that has no backward.
    model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")).train()

    @torch.no_grad()
    def perplexity() -> float:
        return math.exp(np.mean([_loss(model, rows).item() for rows in held_out.split(4)]))

    before, weights = perplexity(), [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LR, (0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, WARMUP_STEPS, len(training))
    for rows in training.split(1):
        _loss(model, rows).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return [before, perplexity()]


if __name__ == "__main__":
    training_rows, held_out_rows = (torch.from_numpy(np.load(file)).long() for file in sys.argv[2:])
    print(json.dumps(perplexities(sys.argv[1], training_rows, held_out_rows)))
