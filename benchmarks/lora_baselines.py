"""The baselines for LoRA on a pretrained model: transformers with peft, and TRL's trainer with packing.

python -m benchmarks.lora_baselines peft|compiled|trl MODEL DATA STEPS MICRO_BATCHES fp32|bf16 cpu|cuda

It prints each step's seconds and counted tokens.
"""

import functools
import json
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
Steps = list[tuple[float, int]]


def _adapted(name: str, precision: str, device: str) -> Any:
    """The adapters are in the model's precision too, which is faster than peft's default of FP32."""
    import_bitsandbytes("this baseline")  # Ahead of peft, under which it would ask the hub for a kernel.
    from peft import LoraConfig, get_peft_model

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    # The hub's kernels need a network.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device, use_kernels=False)
    settings = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, settings, autocast_adapter_dtype=False)


def with_peft(
    name: str, data: str, steps: int, micro_batches: int, precision: str, device: str, compiles: bool = False
) -> Steps:
    model, found = _adapted(name, precision, device).train(), []
    for layer in model.get_decoder().layers if compiles else ():
        layer.compile()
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
        if device == "cuda":
            torch.cuda.synchronize()
        found.append((time.perf_counter() - began, batch[:, 1:].numel()))
    return found


def with_trl(name: str, data: str, steps: int, micro_batches: int, precision: str, device: str) -> Steps:
    """Without its default of gradient checkpointing, which would slow it."""
    model = _adapted(name, precision, device)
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
            "use_cpu": device == "cpu",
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
    kind, name, data, count, micro, dtype, place = sys.argv[1:]
    kinds: dict[str, Any] = {
        "peft": with_peft,
        "compiled": functools.partial(with_peft, compiles=True),
        "trl": with_trl,
    }
    print(json.dumps(kinds[kind](name, data, int(count), int(micro), dtype, place)))
