"""LoRA adapters, made and saved by peft."""

import peft
import torch

from tests.support.oracle import load_oracle


def save_adapter(base, folder, seed=0, **config):
    """Gives peft's own model."""
    torch.manual_seed(seed)
    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | config
    model = peft.get_peft_model(load_oracle(base), peft.LoraConfig(**config)).eval()
    model.save_pretrained(folder)
    return model
