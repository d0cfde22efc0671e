"""Tiny random drafters, with their logits from transformers' classes and DFlash's own package."""

import copy

import torch
import transformers
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer, MtpLayerHC

from tests.support.oracle import load_oracle
from tests.support.tiny import SIZES

MASK = 260
_EXPERTS = "mtp.layers.0.mlp.experts."
_MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "hyper_connection_mixer": "hyper_connection_mixer",
}


@torch.no_grad()
def _randomized(module, norm_mean):
    torch.manual_seed(1)
    for name, weight in module.named_parameters():
        spread = 0.3 if weight.ndim == 1 else 1.5 * weight.shape[-1] ** -0.5
        weight.normal_(norm_mean * ("norm" in name), 0.6 if "base_kernel" in name else spread)
    return module.eval()


class Mtp:
    def __init__(self, folder):
        """Adds its weights to the model in that folder."""
        self.target = target = load_oracle(folder)
        self.layer = _randomized(self.make(target.model, copy.deepcopy(target.config)), norm_mean=0)
        tensors = {
            f"mtp.{_MTP_NAMES[name.partition('.')[0]]}.{name.partition('.')[2]}": tensor
            for name, tensor in self.layer.state_dict().items()
        }
        if (both := tensors.pop(f"{_EXPERTS}gate_up_proj", None)) is not None:
            down = tensors.pop(f"{_EXPERTS}down_proj")  # published one expert at a time
            for name, stack in zip(("gate", "up", "down"), (*both.chunk(2, 1), down), strict=True):
                each = enumerate(stack)
                tensors |= {f"{_EXPERTS}{n}.{name}_proj.weight": x.clone() for n, x in each}
        file = folder / "model.safetensors"
        save_file(load_file(file) | tensors, file, {"format": "pt"})

    def make(self, model, config):
        config.layer_types[0] = "full_attention"
        return MtpLayer(config, type(model.layers[0]), type(model.norm), 0)

    @torch.no_grad()
    def __call__(self, tokens, count):
        model, ids, logits = self.target.model, list(tokens[1:]), []
        hidden = model(torch.tensor([tokens[:-1]])).last_hidden_state
        for _ in range(count):
            angles = model.rotary_emb(hidden, torch.arange(len(ids)).expand(3, 1, -1))
            embedded = model.embed_tokens(torch.tensor([ids]))
            out = self.layer(embedded, hidden, angles, None, None, None)[:, -1:]
            logits.append(self.target.lm_head(out)[0, 0])
            hidden, ids = torch.cat([hidden, out], 1), [*ids, int(logits[-1].argmax())]
        return torch.stack(logits).numpy(), ids[-count:]


class StreamMtp(Mtp):
    """It takes the streams before they are mixed, and goes on from its own."""

    def make(self, model, config):
        mixer = model.hyper_connection_mixer
        layer = MtpLayerHC(config, type(model.layers[0]), type(mixer.hc_norm), type(mixer), 0)
        for each in (mixer, layer.hyper_connection_mixer):
            each.register_forward_pre_hook(lambda _, given: setattr(self, "streams", given[0]))
        return layer

    @torch.no_grad()
    def __call__(self, tokens, count):
        model, ids, logits = self.target.model, list(tokens[1:]), []
        model(torch.tensor([tokens[:-1]]))
        streams = self.streams
        for _ in range(count):
            angles = model.rotary_emb(streams, torch.arange(len(ids)).expand(3, 1, -1))
            embedded, counts = model.embed_tokens(torch.tensor([ids])), torch.arange(len(ids) + 1)
            out = self.layer(embedded, streams, angles, counts[None], None, None)
            logits.append(self.target.lm_head(out)[0, -1])
            streams = torch.cat([streams, self.streams[:, -1:]], 1)
            ids.append(int(logits[-1].argmax()))
        return torch.stack(logits).numpy(), ids[-count:]


class Smaller:
    def __init__(self, folder):
        self.model = load_oracle(folder)

    @torch.no_grad()
    def __call__(self, tokens, count):
        ids, logits = list(tokens), []
        for _ in range(count):
            logits.append(self.model(torch.tensor([ids])).logits[0, -1])
            ids.append(int(logits[-1].argmax()))
        return torch.stack(logits).numpy(), ids[-count:]


class DFlash:
    def __init__(self, target_folder, folder, *, second=False, **changes):
        self.target = load_oracle(target_folder)
        layers = self.target.config.num_hidden_layers
        own = {"mask_token_id": MASK, "target_layer_ids": [0, layers - 1], "block_size": 6}
        if second:
            own |= {"conv_kernel_size": 2, "conv_group_size": 16}
            own |= {"selector_rank": 32, "selector_top_k": 16}
        fields = {"head_dim": 32, "num_key_value_heads": 1, "num_target_layers": layers}
        fields |= {"use_sliding_window": True, "sliding_window": 24, "dflash_config": own}
        fields |= {"layer_types": ["sliding_attention", "full_attention"]}
        config = transformers.Qwen3Config(**SIZES | fields | changes)
        self.model = _randomized((DFlash2DraftModel if second else DFlashDraftModel)(config), 1)
        config.save_pretrained(folder)
        stored = self.model.state_dict().items()
        tensors = {name.replace("codebook.weight", "codebook"): 1 * x for name, x in stored}
        for name in (name for name in tensors if "codebook" in name):
            tensors[name] = self.model.state_dict()[f"{name}.weight"].mul_(3)  # so that it matters
        save_file(tensors, folder / "model.safetensors")

    def hidden(self, embedded, features):
        positions = torch.arange(features.shape[1] + embedded.shape[1])[None]
        return self.model(positions, noise_embedding=embedded, target_hidden=features)

    @torch.no_grad()
    def __call__(self, tokens, count):
        states = self.target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        features = extract_context_feature(states, self.model.target_layer_ids)
        block = torch.tensor([[tokens[-1], *[MASK] * count]])
        hidden = self.hidden(self.target.get_input_embeddings().weight[block], features)[:, 1:]
        logits = self.target.lm_head(hidden)
        if selector := getattr(self.model, "candidate_selector", None):
            return logits[0].numpy(), selector.select(hidden, logits, block[:, 0], 0)[0][0].tolist()
        return logits[0].numpy(), logits[0].argmax(1).tolist()


class TransformersDFlash(DFlash):
    """The same weights in transformers' class for DFlash."""

    def __init__(self, target_folder, folder):
        super().__init__(target_folder, folder, layer_types=["full_attention"] * 2)
        fields = self.model.config.to_dict()
        shared = [*SIZES, "head_dim", "layer_types", "rms_norm_eps", "rope_parameters"]
        config = transformers.MuseGlimmerAssistantConfig(
            **{name: fields[name] for name in shared}, target_layer_ids=self.model.target_layer_ids
        )
        self.theirs, weights = transformers.AutoModel.from_config(config), self.model.state_dict()
        weights["encoder.fc.weight"] = weights.pop("fc.weight")
        weights["encoder.output_norm_enc.weight"] = weights.pop("hidden_norm.weight")
        self.theirs.load_state_dict(weights)

    def hidden(self, embedded, features):
        return self.theirs(embedded, features).last_hidden_state
