"""BART, Marian and T5 against transformers."""

import functools
import io
import json
import shutil
from itertools import product

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import torch
import transformers

import jaxinfer
from tests.conftest import downloaded
from tests.support.oracle import random_ids
from tests.support.tiny import byte_tokenizer

pytestmark = pytest.mark.usefixtures("hasty")

START, END = 256, 257
SOURCES = [random_ids(count, seed=count) for count in (150, 7, 64)]
GREEDY = {"max_tokens": 70, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        torch.manual_seed(0)
        sizes = {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 96}
        sizes |= {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 128}
        sizes |= {"d_model": 64, "vocab_size": 261, "max_position_embeddings": 200}
        sizes |= (
            {"scale_embedding": True, "activation_function": "swish"} if family == "marian" else {}
        )
        if is_t5 := family.endswith("t5"):
            sizes = {"d_model": 64, "vocab_size": 261, "d_kv": 32, "d_ff": 96, "num_heads": 3}
            sizes |= {"num_layers": 2, "relative_attention_max_distance": 40}
            sizes |= (
                {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
                if family == "flan-t5"
                else {}
            )
        ids = {"decoder_start_token_id": START, "eos_token_id": END, "pad_token_id": 258}
        config = transformers.AutoConfig.for_model(
            "t5" if is_t5 else family, forced_eos_token_id=None, **sizes, **ids
        )
        model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
        for name, weight in model.state_dict().items():
            if family == "bart" or "embed_positions" not in name:
                is_scale = "norm" in name and name.endswith("weight")
                weight.normal_(
                    is_scale, 0.1 if weight.ndim == 1 or (is_t5 and ".q." in name) else 0.2
                )
        model.save_pretrained(folder := tmp_path_factory.mktemp(family))
        byte_tokenizer().save(str(folder / "tokenizer.json"))
        return folder, model

    return save


def load(folder, distributed=None, speculative=None, **engine):
    others = {"distributed": distributed or {}, "speculative": speculative or {}}
    return jaxinfer.load(
        folder, engine={"precision": "exact", "max_concurrency": 3} | engine, **others
    )


@torch.no_grad()
def reply_of(model, source, count=70, **options):
    options = {"eos_token_id": None, "num_beams": 1} | options
    return model.generate(torch.tensor([source]), max_new_tokens=count, **options)[0, 1:].tolist()


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("bart", {}),
        ("marian", {}),
        ("bart", {"kernels": "reference"}),
        ("bart", {"distributed": {"parallel": {"tp": 2}}}),
        ("marian", {"distributed": {"nodes": [{"id": 0}]}}),
        ("bart", {"speculative": {"backend": "ngram"}}),
        ("marian", {"context_capacity": 6 * 64 * 1024, "max_context": 320}),
        ("flan-t5", {}),
        pytest.param("t5", {"kernels": "reference"}, marks=pytest.mark.exhaustive),
        pytest.param("t5", {"distributed": {"parallel": {"tp": 2}}}, marks=pytest.mark.exhaustive),
        pytest.param("t5", {"speculative": {"backend": "ngram"}}, marks=pytest.mark.exhaustive),
    ],
    ids=[
        "bart",
        "marian",
        "plain XLA",
        "tp",
        "a worker",
        "ngram",
        "a small pool",
        "flan-t5",
        "t5 on XLA",
        "t5 divided",
        "t5 ngram",
    ],
)
def test_a_batch_is_answered_and_scored_as_by_transformers(saved, family, how):
    folder, model = saved(family)
    expected = [reply_of(model, source) for source in SOURCES]
    assert len({tuple(reply) for reply in expected}) == 3
    target = random_ids(130, seed=5)
    with torch.no_grad():
        logits = model(torch.tensor(SOURCES[:1]), labels=torch.tensor([target])).logits[0]
    with load(folder, **how) as llm:
        assert [out.token_ids for out in llm.generate_batch(SOURCES, **GREEDY)] == expected
        (score,) = llm.score([(SOURCES[0], target[:120])])
    wanted = logits.log_softmax(-1)[range(120), target[:120]]
    np.testing.assert_allclose(score.token_logprobs, wanted, rtol=0, atol=1e-3)


def test_beams_and_reuse_of_a_source(saved):
    folder, model = saved("bart")
    with load(folder) as llm:
        out = llm.generate(SOURCES[0], max_tokens=12, num_beams=3, temperature=0)
        assert out.token_ids == reply_of(model, SOURCES[0], 12, num_beams=3, eos_token_id=END)
        assert (out.usage.prompt_tokens, out.usage.cached_tokens) == (150, 0)
        again = llm.generate(SOURCES[0], **GREEDY)
        assert (again.token_ids, again.usage.cached_tokens) == (reply_of(model, SOURCES[0]), 150)
        assert llm.generate(SOURCES[0], cache_salt="tenant", **GREEDY).usage.cached_tokens == 0
        other = llm.generate(changed := [*SOURCES[0][:-1], 3], **GREEDY)
        assert (other.token_ids, other.usage.cached_tokens) == (reply_of(model, changed), 0)
        with pytest.raises(jaxinfer.Error, match="reads at most 200"):
            llm.generate(random_ids(201))
        with pytest.raises(jaxinfer.Error, match="takes one text"):
            llm.generate([{"role": "user", "content": "a"}] * 2)


def test_a_marians_stored_positions_are_used(saved, tmp_path):
    source, plain = saved("marian")
    folder = shutil.copytree(source, tmp_path / "model")
    tensors = safetensors.numpy.load_file(path := folder / "model.safetensors")
    table = np.random.default_rng(0).normal(size=(200, 64)).astype(np.float32)
    tensors["model.decoder.embed_positions.weight"] = table
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    expected = reply_of(transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), SOURCES[1])
    assert expected != reply_of(plain, SOURCES[1])
    with load(folder) as llm:
        assert llm.generate(SOURCES[1], **GREEDY).token_ids == expected


def test_marians_tokenizer(saved, tmp_path, data):
    lines = (data / "text" / "tinyshakespeare-head.txt").read_text().splitlines()[:400]
    saved("marian")[1].save_pretrained(tmp_path)
    pieces = {"</s>", "<unk>", "<pad>", ">>de<<"}
    for side, text in [("source", lines), ("target", [line[::-1] for line in lines])]:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text),
            model_writer=(file := io.BytesIO()),
            vocab_size=120,
            minloglevel=2,
        )
        (tmp_path / f"{side}.spm").write_bytes(file.getvalue())
        trained = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
        pieces |= set(trained.id_to_piece(list(range(3, 120))))
    (tmp_path / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(sorted(pieces))}))
    theirs = transformers.MarianTokenizer.from_pretrained(tmp_path)
    with load(tmp_path) as llm:
        for text in [*filter(None, lines[:60]), ">>de<< We  know’t, é"]:
            assert llm._processor.tokenize(text, {}) == theirs(text).input_ids
        target = theirs(text_target=lines[1][::-1]).input_ids[:-1]
        assert llm.tokenizer.decode(target) == theirs.decode(target)


@pytest.mark.exhaustive
def test_the_real_bart_gives_transformers_summary():
    name = "facebook/bart-large-cnn"
    text = (
        "The town council voted on Tuesday to close the old stone bridge to cars from March, "
        "after engineers found deep cracks in two of its five arches. The bridge, built in 1794, "
        "carries about nine thousand vehicles a day. Repairs will take eighteen months and cost "
        "four million pounds, half of which comes from a national heritage fund. Walkers and "
        "cyclists may still cross. Shopkeepers on the east bank fear that they will lose trade, "
        "and have asked for a free shuttle bus. The mayor said that safety had to come first, but "
        "promised to review the diversion after three months."
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    ids = model.generate(**tokenizer(text, return_tensors="pt"))[0]
    with load(name) as llm:
        assert llm.generate(text).text == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.exhaustive(when=lambda name, form: (name, form) != ("google/flan-t5-small", "folder"))
@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_a_real_t5_writes_what_it_does_in_transformers(request, tmp_path, name, form):
    source = folder = downloaded(name, "spiece.model")
    if form == "gguf":
        source = request.getfixturevalue("llama_convert")(folder, tmp_path / "t5.gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    texts = ["translate English to German: The house is wonderful, and it's 25 years old."]
    texts += [
        "summarize: " + "The council met on Monday to discuss the new bridge over the river. " * 15
    ]
    with load(source, max_context=512) as llm:
        for text, beams in product(
            texts, [1, 4] if form == "folder" else [1]
        ):  # a GGUF scores beams otherwise
            ids = reply_of(model, tokenizer(text).input_ids, 24, num_beams=beams, eos_token_id=1)
            out = llm.generate(text, max_tokens=24, num_beams=beams, temperature=0)
            assert out.token_ids == ids
            assert form == "gguf" or out.text == tokenizer.decode(ids, skip_special_tokens=True)
