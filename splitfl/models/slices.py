"""The names of LoRA adapters."""

LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"
