import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinfer.converters.gguf.header import read_header
from jaxinfer.converters.gguf.vocabulary import read_vocabulary
from jaxinfer.errors import RequestError
from jaxinfer.text.messages import read_messages
from jaxinfer.text.template import ChatTemplate
from jaxinfer.text.tokenizer import Detokenizer, Tokenizer
from tests.support.tiny import byte_tokenizer

BYTES = Tokenizer(byte_tokenizer().to_str())


def deltas(tokenizer, ids, context=()):
    detokenizer = Detokenizer(tokenizer, context)
    return [detokenizer.add(token) for token in ids] + [detokenizer.flush()]


def test_a_character_is_held_back_until_it_is_whole():
    assert deltas(BYTES, BYTES.encode("a🦙é")) == ["a", "", "", "", "🦙", "", "é", ""]


def test_a_character_cut_short_still_ends_the_text():
    ids = BYTES.encode("a🦙")[:3]
    assert "".join(deltas(BYTES, ids)) == BYTES.decode(ids) == "a\ufffd"


@given(st.lists(st.sampled_from(BYTES.encode("a 🦙é"))))
def test_any_bytes_stream_as_they_decode_whole(ids):
    assert "".join(deltas(BYTES, ids)) == BYTES.decode(ids)


def test_sentencepiece_keeps_its_spaces(data):
    header = read_header(data / "vocab" / "ggml-vocab-llama-spm.gguf")
    tokenizer, text = (
        Tokenizer(read_vocabulary(header).tokenizer_json),
        "Hello  big 🦙🦙 world\n ok",
    )
    ids = tokenizer.encode(text)
    assert "".join(deltas(tokenizer, ids)) == text
    assert "".join(deltas(tokenizer, ids[1:], context=ids[:1])) == text.removeprefix("Hello")
    bytes_then_word = tokenizer.encode("鬱鬱 hello")
    assert "".join(deltas(tokenizer, bytes_then_word[-1:], bytes_then_word[:-1])) == " hello"
    assert "".join(deltas(tokenizer, tokenizer.encode("😀😀")[:-3])) == "😀\ufffd"


def test_messages_as_clients_send_them():
    template = ChatTemplate("{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}", {})
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None}]
    assert template.render(read_messages(messages)[0]) == "system=a\nb;assistant=;"


def test_a_template_is_sandboxed():
    with pytest.raises(RequestError, match="unsafe"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}).render([])


def test_generation_tags_print_only_their_body():
    assert ChatTemplate("a{% generation %}{{ 1 + 1 }}{% endgeneration %}b", {}).render([]) == "a2b"
