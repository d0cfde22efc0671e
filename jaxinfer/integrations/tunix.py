"""A rollout engine for Tunix's reinforcement learning."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

import jaxinfer
from jaxinfer.converters.arrays import flattened
from jaxinfer.errors import ModelError

_ADAPTER = "policy"
_CPU_ROWS = 64  # a rollout is judged by its last reply, so it wants larger batches than a chat
# The trainer's distribution has none of the model's own defaults.
_PLAIN: dict[str, Any] = {"min_p": 0, "repetition_penalty": 1, "no_repeat_ngram_size": 0}
_PLAIN |= {"min_tokens": 0, "num_beams": 1, "ignore_eos": True}

# Tunix's Llama 3, Qwen2 and Qwen3, by our names. A map's first so many axes are its inputs.
_NAMES = {
    r"embedder\.input_embedding": ("model.embed_tokens.weight", 0),
    r"(layers\.\d+)\.attn\.([qkv]_proj)\.w": (r"model.\1.self_attn.\2.weight", 1),
    r"(layers\.\d+)\.attn\.o_proj\.w": (r"model.\1.self_attn.o_proj.weight", 2),
    r"(layers\.\d+)\.attn\.([qkv])_bias": (r"model.\1.self_attn.\2_proj.bias", 0),
    r"(layers\.\d+)\.attn\.([qk]_norm)\.w": (r"model.\1.self_attn.\2.weight", 0),
    r"(layers\.\d+\.mlp\.\w+_proj)\.kernel": (r"model.\1.weight", 1),
    r"(layers\.\d+\.\w+_layernorm)\.w": (r"model.\1.weight", 0),
    r"final_norm\.w": ("model.norm.weight", 0),
    r"lm_head\.w": ("lm_head.weight", 1),
}


class JaxinferRollout(BaseRollout):
    """Give Tunix `functools.partial(JaxinferRollout, model=MODEL)` as its `rollout_engine`.

    MODEL gives the config, and the actor gives the weights. Further keywords go to `load`.
    """

    def __init__(
        self,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Any,
        rollout_config: RolloutConfig,
        *,
        model: str,
        lora_alpha: float | None = None,
        **sections: Mapping[str, Any],
    ) -> None:
        self._tokenizer, self._alpha = tokenizer, lora_alpha
        self._dtype, self._replies = rollout_config.data_type, 0
        base, lora = self._weights(nnx.state(rollout_actor, nnx.Param))
        engine: dict[str, Any] = (
            {"max_concurrency": _CPU_ROWS} if jax.default_backend() == "cpu" else {}
        )
        if lora:
            rank = max(len(x) for name, x in lora.items() if ".lora_A." in name)
            engine |= {"max_adapters": 1, "max_adapter_rank": rank}
        sections["engine"] = engine | dict(sections.get("engine", {}))
        self.llm = jaxinfer.load(model, weights=base, **sections)
        self._adapter = _ADAPTER if lora else None
        self._update({}, lora)

    def generate(
        self, prompts: list[str], rollout_config: RolloutConfig, **_: Any
    ) -> RolloutOutput:
        """As Tunix's own sampler does, it leaves out the token that ends a reply."""
        config, ends = rollout_config, list(rollout_config.eos_tokens or [self.eos_id()])
        ids = list(map(self._encode, prompts))
        completions = self.llm.generate_batch(
            map(self._unpadded, ids),
            [{"seed": seed} for seed in self._seeds(config.seed, len(ids))],
            max_tokens=config.max_tokens_to_generate,
            temperature=0 if config.top_p is None else config.temperature,
            top_p=config.top_p,
            top_k=config.top_k or 0,
            stop_token_ids=ends,
            logprobs=config.return_logprobs,
            logprobs_mode="tempered_logprobs",  # the trainer knows of no filters
            adapter=self._adapter,
            **_PLAIN,
        )
        tokens = [[token for token in its.token_ids if token not in ends] for its in completions]
        longest = max(map(len, ids))
        width = (
            config.max_prompt_length
            if longest <= config.max_prompt_length
            else 2 ** (longest - 1).bit_length()
        )
        logprobs = [
            np.array([its.logprob for its in (completion.logprobs or [])[: len(reply)]], np.float32)
            for completion, reply in zip(completions, tokens, strict=True)
        ]
        return RolloutOutput(
            text=list(map(self._tokenizer.decode, tokens)),
            logits=[],
            tokens=[np.array(reply, np.int32) for reply in tokens],
            left_padded_prompt_tokens=np.array(
                [[self.pad_id()] * (width - len(x)) + x for x in ids], np.int32
            ),
            logprobs=logprobs if config.return_logprobs else None,
        )

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array
    ) -> jax.Array:
        """Padding gets zeros."""
        prompts, replies = np.asarray(prompt_tokens), np.asarray(completion_tokens)
        is_real = replies != self.pad_id()
        rows = np.flatnonzero(is_real.any(axis=1))
        pairs = [(self._unpadded(prompts[row]), self._unpadded(replies[row])) for row in rows]
        logprobs = np.zeros(replies.shape, np.float32)
        scores = self.llm.score(pairs, adapter=self._adapter)
        logprobs[is_real] = [each for score in scores for each in score.token_logprobs]
        return jnp.asarray(logprobs)

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        self._update(*self._weights(params))

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Given the actor, Tunix would take the weights to be shared, and never send new ones."""

    def _update(self, base: Mapping[str, Any], lora: Mapping[str, Any]) -> None:
        if base:
            self.llm.update_weights(base)
        if lora:
            self.llm.update_weights(lora, adapter=_ADAPTER, lora_alpha=self._alpha)

    def _weights(self, params: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The model's, and its adapter's."""
        named = (_in_safetensors(name, array) for name, array in flattened(params).items())
        weights = {name: array.astype(self._dtype or array.dtype) for name, array in named}
        lora = {name: weights.pop(name) for name in list(weights) if ".lora_" in name}
        return weights, lora

    def _encode(self, text: str) -> list[int]:
        bos = self._tokenizer.bos_id()
        return self._tokenizer.dedup_bos_ids([bos] * bool(bos) + list(self._tokenizer.encode(text)))

    def _unpadded(self, ids: Any) -> list[int]:
        """The trainer skips that token wherever it is, also where a template ends turns with it."""
        return np.asarray(ids)[np.not_equal(ids, self.pad_id())].tolist()

    def _seeds(self, key: Any, count: int) -> Iterator[int | None]:
        """One key serves a whole run, and each of its replies must differ."""
        if key is None:
            return iter([None] * count)
        words = np.ravel(key if np.ndim(key) or isinstance(key, int) else jax.random.key_data(key))
        self._replies += count
        return iter(
            np.random.default_rng([self._replies, *words]).integers(2**63, size=count).tolist()
        )


def _in_safetensors(name: str, array: Any) -> tuple[str, Any]:
    """Tunix's matrices are [inputs, outputs], with an axis for heads."""
    weight, _, half = name.partition("_lora_")
    for pattern, (replacement, inputs) in _NAMES.items():
        if match := re.fullmatch(pattern, weight):
            ours, inputs = match.expand(replacement), 1 if half == "b" else inputs
            ours = ours.replace(".weight", f".lora_{half.upper()}.weight") if half else ours
            return ours, array.reshape(math.prod(array.shape[:inputs]), -1).T if inputs else array
    raise ModelError(f"the actor has {name}: rollouts take Tunix's dense Llama 3, Qwen2 and Qwen3")
