"""`truncate_prompt_tokens`, against transformers' own truncation."""

import pytest
import transformers
from tokenizers import processors

import jaxinfer
from tests.models.test_encoder_decoders import END, START, load, reply_of, saved  # noqa: F401
from tests.support.tiny import byte_tokenizer

TEXT = "".join(f"Zürich {n}, " for n in range(200))


def oracle(side, frame=None):
    tokenizer = byte_tokenizer()
    if frame:
        tokenizer.post_processor = processors.TemplateProcessing(
            frame, None, [("B", START), ("E", END)]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, truncation_side=side)


def prompt_of(llm, prompt, **options):
    return llm._processor.prepare(prompt, options).prompt


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("text", [TEXT, TEXT * 20, "short"], ids=["long", "huge", "short"])
def test_each_form_of_prompt(llm, side, text):
    def expected(text):
        return oracle(side or "left")(text, truncation=True, max_length=50).input_ids

    cut = {"truncate_prompt_tokens": 50, "truncation_side": side}
    assert prompt_of(llm, text, chat=False, **cut) == expected(text)
    assert prompt_of(llm, llm.tokenizer.encode(text), **cut) == expected(text)
    assert prompt_of(llm, text, **cut) == expected(f"<|turn|>user: {text}</s><|turn|>assistant: ")


@pytest.mark.parametrize(("max_tokens", "kept"), [(12, 500), (None, 256), (9999, 256), (0, 512)])
def test_minus_one_leaves_room_for_the_reply(llm, max_tokens, kept):
    assert len(prompt_of(llm, TEXT, truncate_prompt_tokens=-1, max_tokens=max_tokens)) == kept


@pytest.mark.parametrize(
    ("tokens", "message"), [(0, "at least 1, or -1"), (-2, ">= -1"), (2000, "max_context allows")]
)
def test_mistakes(llm, tokens, message):
    with pytest.raises(jaxinfer.Error, match=message):
        llm.generate(TEXT, truncate_prompt_tokens=tokens)


@pytest.mark.usefixtures("hasty")
def test_a_source_keeps_its_start_and_its_special_tokens(saved):  # noqa: F811
    folder, model = saved("bart")
    oracle("right", "B $A E").backend_tokenizer.save(str(folder / "tokenizer.json"))
    with load(folder) as llm:
        with pytest.raises(jaxinfer.Error, match=r"at most 200: .*truncate_prompt_tokens"):
            llm.generate(TEXT[:220])
        for tokens, side, length in [(-1, None, 200), (30, "left", 30)]:
            ids = oracle(side or "right", "B $A E")(
                TEXT, truncation=True, max_length=length
            ).input_ids
            cut = {"truncate_prompt_tokens": tokens, "truncation_side": side}
            assert prompt_of(llm, TEXT, **cut) == ids
        out = llm.generate(TEXT, max_tokens=5, ignore_eos=True, **cut)
        assert out.token_ids == reply_of(model, ids, 5)
