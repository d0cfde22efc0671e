"""Undoing the orders in which llama.cpp's converter puts the rows of heads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxinfer.converters.weights import Weight


def unpair(weights: Mapping[str, Weight], head_dim: int) -> dict[str, Weight]:
    """It turns the pairs (2i, 2i + 1) of q and k, and we turn (i, i + half)."""
    return {
        name: unpaired(weight, head_dim)
        for name, weight in weights.items()
        if name.split(".")[-2] in ("q_proj", "k_proj")
    }


def unpaired(weight: Weight, head_dim: int) -> Weight:
    return weight.rows(np.arange(weight.shape[0]).reshape(-1, head_dim // 2, 2).mT.ravel())


def untile(weights: Mapping[str, Weight], config: Mapping[str, Any]) -> dict[str, Weight]:
    """Its value heads take the key heads in turn, and ours share one with their neighbours."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if keys == values:
        return {}
    heads = np.arange(values).reshape(-1, keys).T.ravel()  # where each of ours is
    rows = np.arange(values * config["linear_value_head_dim"]).reshape(values, -1)[heads].ravel()
    before = 2 * keys * config["linear_key_head_dim"]
    channels = np.concatenate([np.arange(before), before + rows])
    taps = len(channels) * np.arange(config["linear_conv_kernel_dim"])[:, None] + channels
    orders = dict.fromkeys(["in_proj_a", "in_proj_b", "decay"], heads)
    orders |= {"in_proj_qkv": channels, "in_proj_z": rows, "conv1d": taps.ravel()}

    changed = {}
    for name, weight in weights.items():
        if (module := name.split(".")[-2]) in orders:
            changed[name] = weight.rows(orders[module])
        elif module == "out_proj":  # columns within a packed block cannot move
            changed[name] = replace(weight, order=np.argsort(rows))
    return changed
