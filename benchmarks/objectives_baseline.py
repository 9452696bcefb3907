"""TRL's trainers with LoRA, and without their default of gradient checkpointing, which would slow them.

python -m benchmarks.objectives_baseline dpo|grpo MODEL DATA STEPS MICRO_BATCHES fp32|bf16

It prints each step's seconds.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback

from examples.orders import price_first
from splitfl.core.imports import import_bitsandbytes

RANK, BATCH, GROUP, NEW_TOKENS = 16, 4, 8, 16


def seconds(objective: str, name: str, data: str, steps: int, micro_batches: int, precision: str) -> list[float]:
    import_bitsandbytes("this baseline")  # Ahead of peft, under which it would ask the hub for a kernel.
    import trl
    from peft import LoraConfig

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    given = {
        "train_dataset": Dataset.from_list(list(map(json.loads, Path(data).read_text().splitlines()))),
        "peft_config": LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
        "callbacks": [Clock()],
    }
    rows = BATCH * GROUP if objective == "grpo" else BATCH
    settings = {"per_device_train_batch_size": rows // micro_batches, "gradient_accumulation_steps": micro_batches}
    plain = {"use_cpu": True, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    options: dict[str, Any] = (
        settings | plain | {"bf16": precision == "bf16", "max_steps": steps, "learning_rate": 1e-7}
    )
    with tempfile.TemporaryDirectory() as folder:
        if objective == "grpo":
            config = trl.GRPOConfig(folder, num_generations=GROUP, max_completion_length=NEW_TOKENS, **options)
            trainer = trl.GRPOTrainer(model, price_first, config, **given)
        else:
            trainer = trl.DPOTrainer(model, args=trl.DPOConfig(folder, **options), **given)
        began = time.perf_counter()
        trainer.train()
    return np.diff([began, *ends]).tolist()


if __name__ == "__main__":
    kind, model_name, file, count, micro, dtype = sys.argv[1:]
    print(json.dumps(seconds(kind, model_name, file, int(count), int(micro), dtype)))
