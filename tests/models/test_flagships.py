"""What is particular to Flash Next, GLM and Gemma 4. test_families.py has their logits."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxinfer
from jaxinfer.checkpoint.reader import read_checkpoint
from tests.models.test_families import assert_matches
from tests.support.oracle import kl_divergence, load_oracle, oracle_logits, random_ids
from tests.support.tiny import EOS, FLAGSHIPS, edit_json, save_tiny
from tests.support.vision import picture, processed_image, save_seeing, seen_by_oracle

EXACT = {"precision": "exact"}


def save(folder, name, **changes):
    return save_tiny(folder, FLAGSHIPS[name][0], **FLAGSHIPS[name][1] | changes)


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})


@pytest.mark.parametrize(
    ("name", "key"), [("qwen4_exp", "indexer_budget"), ("glm5_next", "index_topk")]
)
def test_the_tiny_models_really_drop_blocks(tmp_path, name, key):
    ids = random_ids(120)
    sparse, dense = (
        oracle_logits(load_oracle(save(tmp_path / str(n), name, **{key: n})), ids)
        for n in (FLAGSHIPS[name][1][key], 128)
    )
    np.testing.assert_allclose(sparse[:35], dense[:35], rtol=0, atol=1e-3)
    assert np.abs(sparse - dense)[40:].max(axis=1).min() > 0.05


def test_tables_go_through_a_checkpoint_and_stay_on_disk(tmp_path, command, warm):
    """No n-gram reaches back over the end of a text, at a chunk's edge or elsewhere."""
    source, out = (
        save(tmp_path / "source", "qwen4_exp", ngram_size=4, heads_per_ngram=2, ple_embed_dim=96),
        tmp_path / "out",
    )
    assert command("convert", source, out)[0] == 0
    ids = random_ids(200)
    ids[0] = ids[9] = ids[10] = ids[20] = ids[22] = ids[62] = ids[127] = EOS
    with jaxinfer.load(out, engine=EXACT) as llm:
        expected = oracle_logits(load_oracle(source), ids)
        np.testing.assert_allclose(llm.logits(ids), expected, rtol=0, atol=1e-3)
        assert not any("tables" in name for name in llm._processor.plan.sharding.declared)
    with warm(), jaxinfer.load(out, engine=EXACT) as llm:
        np.testing.assert_allclose(llm.logits(ids), expected, rtol=0, atol=1e-3)
    assert json.loads((out / "manifest.json").read_text())["jaxinfer_format"] == 2
    _, second, _, _ = sorted((out / "tables").iterdir())
    second.write_bytes(second.read_bytes()[:-8])
    with pytest.raises(jaxinfer.Error, match="damaged"):
        read_checkpoint(out)


def test_a_table_in_fp8_with_one_scale_for_its_shards(tmp_path):
    def packed(tensors):
        shards = {n: (8 * x).to(torch.float8_e4m3fn) for n, x in tensors.items() if "shard_" in n}
        return tensors | shards

    def widened(tensors):
        return {n: x.float() / 8 if "shard_" in n else x for n, x in packed(tensors).items()}

    edit_tensors(save(tmp_path / "float", "qwen4_exp"), widened)
    scale = {"model.layers.1.ple.ple_embedding.ngram_embedding.weight_scale": torch.tensor([1 / 8])}
    edit_tensors(save(tmp_path / "fp8", "qwen4_exp"), lambda tensors: packed(tensors) | scale)
    assert_matches(tmp_path / "fp8", load_oracle(tmp_path / "float"))


@pytest.mark.parametrize(
    ("lost", "message"), [("shard_2", "needs an n-gram table"), ("layer_multipliers", "lacks")]
)
def test_a_table_that_is_not_whole_is_refused(tmp_path, lost, message):
    edit_tensors(save(tmp_path, "qwen4_exp"), lambda all: {n: all[n] for n in all if lost not in n})
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(tmp_path)


def test_flash_next_sees(tmp_path, hasty):
    folder, image = save_seeing(tmp_path, "qwen4_exp"), picture(200, 260)
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is in it?"}]
    asked = [{"role": "user", "content": parts}]
    logits, _ = seen_by_oracle(folder, processed_image(folder, asked, image), 1)
    with jaxinfer.load(folder, model={"vision": True}, engine=EXACT) as llm:
        np.testing.assert_allclose(llm.logits(asked), logits, rtol=0, atol=1e-3)


def test_glms_cache_is_the_latent_and_an_index(tmp_path):
    with jaxinfer.load(save(tmp_path, "glm5_next")) as llm:
        assert llm._processor.plan.kv.layout.block_bytes == 2 * 2 * (64 * 64 + 64 // 4 * 32)


def test_gemmas_published_layout(tmp_path):
    """With the older config keys, and with weights for layers that share KV."""
    oracle = load_oracle(save(tmp_path, "gemma4"))
    edit_json(tmp_path / "config.json", "per_layer_config", global_head_dim=64)
    spare = {f"model.layers.4.self_attn.{n}.weight": torch.ones(4) for n in ("k_norm", "v_proj")}
    edit_tensors(tmp_path, lambda tensors: tensors | spare)
    assert_matches(tmp_path, oracle)
    with pytest.raises(jaxinfer.Error, match="layers share KV"):
        jaxinfer.load(tmp_path, distributed={"parallel": {"pp": 2}})


@pytest.mark.parametrize("name", FLAGSHIPS)
def test_a_quantized_cache_stays_close(tmp_path, name):
    """Rounding can swap two blocks or experts, so the median is what tells."""
    oracle, ids = load_oracle(save(tmp_path, name)), random_ids(150)
    with jaxinfer.load(tmp_path, engine=EXACT | {"kv_dtype": "int8"}) as llm:
        assert 0 < np.median(kl_divergence(oracle_logits(oracle, ids), llm.logits(ids))) < 0.01


@pytest.mark.parametrize("name", FLAGSHIPS)
def test_random_weights_from_a_config(tmp_path, hasty, name):
    config = save(tmp_path, name) / "config.json"
    with jaxinfer.load(config, model={"random_weights": True, "quantize": "int4"}) as llm:
        assert np.isfinite(llm.logits(random_ids(60))).all()
