"""Expected values, from transformers."""

import numpy as np
import torch
from scipy.special import log_softmax
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def model_class(config):
    is_causal = type(config) in AutoModelForCausalLM._model_mapping
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


def load_oracle(path):
    source = {"gguf_file": path.name} if path.suffix == ".gguf" else {}
    folder = path.parent if source else path
    kind = AutoModelForCausalLM if source else model_class(AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, **source).eval()


@torch.no_grad()
def oracle_logits(model, ids):
    return model(torch.tensor([ids])).logits[0].numpy()


@torch.no_grad()
def oracle_greedy(model, ids, count, **options):
    out = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **options)
    return out[0, len(ids) :].tolist()


def kl_divergence(expected, actual):
    """At each position."""
    p, q = (log_softmax(logits.astype(np.float64), axis=-1) for logits in (expected, actual))
    return (np.exp(p) * (p - q)).sum(axis=-1)


def random_ids(count, vocabulary=256, seed=0):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()
