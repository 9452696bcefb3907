"""The baselines for LoRA on a pretrained model: transformers with peft, and TRL's trainer with packing.

python -m benchmarks.lora_baselines peft|trl MODEL DATA STEPS MICRO_BATCHES fp32|bf16

It prints each step's seconds and counted tokens.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from splitfl.core.imports import import_bitsandbytes

RANK, BATCH, LR, CHAT_BATCH, CHAT_LENGTH = 16, 8, 1e-4, 2, 512
ON_A_GPU = os.environ.get("SPLITFL_TEST_DEVICE") == "gpu"
Steps = list[tuple[float, int]]


def _adapted(name: str, precision: str) -> Any:
    """The adapters are in the model's precision too, which is faster than peft's default of FP32."""
    import_bitsandbytes("this baseline")  # Ahead of peft, under which it would ask the hub for a kernel.
    from peft import LoraConfig, get_peft_model

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    model.to("cuda" if ON_A_GPU else "cpu")
    settings = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, settings, autocast_adapter_dtype=False)


def with_peft(name: str, data: str, steps: int, micro_batches: int, precision: str) -> Steps:
    model, found = _adapted(name, precision).train(), []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LR, fused=True)
    for batch in torch.from_numpy(np.load(data)).long().to(model.device).split(BATCH)[:steps]:
        began = time.perf_counter()
        for rows in batch.chunk(micro_batches):
            logits = model(rows[:, :-1], use_cache=False).logits
            (
                torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten()) / micro_batches
            ).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if ON_A_GPU:
            torch.cuda.synchronize()
        found.append((time.perf_counter() - began, batch[:, 1:].numel()))
    return found


def with_trl(name: str, data: str, steps: int, micro_batches: int, precision: str) -> Steps:
    """Without its default of gradient checkpointing, which would slow it."""
    model = _adapted(name, precision)
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    counts, ends = list[int](), list[float]()

    class Trainer(SFTTrainer):
        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            counts.append(int((inputs["labels"][:, 1:] != -100).sum()))
            return super().compute_loss(model, inputs, *args, **kwargs)

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    chats = [json.loads(line)["messages"] for line in Path(data).read_text().splitlines()]
    rows = Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
    with tempfile.TemporaryDirectory() as folder:
        sizes = {
            "per_device_train_batch_size": CHAT_BATCH // micro_batches,
            "gradient_accumulation_steps": micro_batches,
        }
        plain = {
            "bf16": precision == "bf16",
            "use_cpu": not ON_A_GPU,
            "gradient_checkpointing": False,
            "save_strategy": "no",
            "report_to": [],
        }
        settings = SFTConfig(
            folder, packing=True, max_length=CHAT_LENGTH, max_steps=steps, learning_rate=LR, **sizes, **plain
        )
        trainer = Trainer(model, settings, train_dataset=rows, callbacks=[Clock()])
        began = time.perf_counter()
        trainer.train()
    return list(zip(np.diff([began, *ends]).tolist(), np.reshape(counts, (steps, -1)).sum(1).tolist(), strict=True))


if __name__ == "__main__":
    kind, name, data, count, micro, dtype = sys.argv[1:]
    print(json.dumps({"peft": with_peft, "trl": with_trl}[kind](name, data, int(count), int(micro), dtype)))
