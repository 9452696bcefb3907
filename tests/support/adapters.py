"""Adapters that peft itself makes and saves."""

import json
import warnings

import torch
from peft import LoraConfig, get_peft_model


def make_adapter(folder, model, saving=None, **options):
    """All that it trains is disturbed. Returns peft's model, which computes what the folder should."""
    torch.manual_seed(1)
    options = {"r": 2, "lora_alpha": 6, "target_modules": "all-linear"} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = get_peft_model(model, LoraConfig(**options))
        with torch.no_grad():
            for weight in adapted.parameters():
                if weight.requires_grad:
                    weight += 0.1 * torch.randn_like(weight)
        adapted.save_pretrained(folder, **saving or {})
    return adapted.eval()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
