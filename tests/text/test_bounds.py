"""No grammar, template or reply can crash the process, or cost it more than its share."""

import json
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Inner
from tokenizers import decoders, models

from jaxinfer.errors import EngineError, EngineStopped, RequestError
from jaxinfer.frontend.processor import RequestBuilder
from jaxinfer.results import Logprob
from jaxinfer.text import grammars
from jaxinfer.text.constraints import Answer, Constraint
from jaxinfer.text.gbnf import read_rules
from jaxinfer.text.gbnf_to_lark import to_lark
from jaxinfer.text.output import OutputParser
from jaxinfer.text.reasoning import KNOWN_TAGS, ReasoningSplitter
from jaxinfer.text.sandbox import cancelled_by
from jaxinfer.text.template import ChatTemplate
from jaxinfer.text.template_capabilities import TemplateCapabilities
from jaxinfer.text.tokenizer import _BYTE_OF, Detokenizer, Tokenizer
from jaxinfer.text.tools.parser import ToolParser
from jaxinfer.text.tools.styles import by_key
from tests.text.test_constraints import allows, matcher_for, vocabulary
from tests.text.test_text import BYTES, deltas
from tests.text.test_tools import TOOLS, parse

ENDLESS = 'root ::= "a" root'  # all of which is forced


def chained_schema(size):
    links = {f"{i}": {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(size)}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{size}": {"type": "null"}}}


def chained_lark(size):
    return "start: T0\n" + "".join(f'T{i}: "a" T{i + 1}\n' for i in range(size)) + f'T{size}: "b"'


def ring(size):
    rules = "".join(f'r{i} ::= "a" r{i + 1} | [b-d]+ [c-e]\n' for i in range(size))
    return f'root ::= r0\n{rules}r{size} ::= "c" root'


def sandboxes_of(made):
    return psutil.Process(made._sandboxes._server._process.pid).children()


def test_a_long_chain_is_served_and_one_that_overflows_the_stack_is_refused():
    assert allows("[[]]", json_schema=chained_schema(1500))
    assert matcher_for(grammar=chained_lark(4000)).mask().any()
    other = matcher_for(regex="ab")
    other.accept(vocabulary()[0].encode("a")[0])
    with pytest.raises(RequestError, match="grammar nests or chains its parts too deeply"):
        matcher_for(grammar=chained_lark(45_000))
    assert other.allows(vocabulary()[0].encode("b")[0])


def test_compiling_and_masks_run_out_of_time(monkeypatch):
    monkeypatch.setattr(grammars, "COMPILING_SECONDS", 0.1)
    monkeypatch.setattr(grammars, "SLOWEST_MASK", 0.1)
    with pytest.raises(RequestError, match=r"grammar needs more than 0\.1 s"):
        matcher_for(grammar=ENDLESS)
    later = matcher_for(grammar='root ::= "b" more | "c"\nmore ::= "a" more')
    later.accept(vocabulary()[0].encode("b")[0])
    with pytest.raises(RequestError, match=r"mask for grammar needs more than 0\.1 s"):
        later.mask()


def test_slow_grammars_hold_up_no_quick_one_and_stop_when_they_are_not_wanted():
    made, has_left = vocabulary()[1], threading.Event()

    def slow():
        with cancelled_by(has_left):
            matcher_for(grammar=ENDLESS)

    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(slow) for _ in range(2)]
        while made._slow._value:
            time.sleep(0.01)
        assert allows("a", regex="a")
        assert not any(future.done() for future in waiting)
        has_left.set()
    assert all("cancelled" in str(future.exception()) for future in waiting)
    time.sleep(0.2)
    assert psutil.STATUS_RUNNING not in [child.status() for child in sandboxes_of(made)]


def test_a_sandbox_that_is_killed_fails_only_its_request():
    tokenizer, _ = vocabulary()
    made, constraint = grammars.Grammars(tokenizer, 261, [257]), Constraint(Answer("regex", "a+"))
    (matcher := made.compile(constraint)).accept(tokenizer.encode("a")[0])
    (child,) = sandboxes_of(made)
    assert not any("jaxlib" in part.path for part in child.memory_maps())
    (server := child.parent()).kill()
    child.kill()
    with pytest.raises(EngineError, match="its process"):
        matcher.mask()
    made._sandboxes._server._process.wait()
    (matcher := made.compile(constraint)).accept(tokenizer.encode("a")[0])
    made.close()
    with pytest.raises(EngineStopped):
        matcher.mask()
    assert not server.is_running()
    assert made._sandboxes._server._process.poll() is not None


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "time"),
        ("{{ messages[0].role.center(10**10) }}", "MiB of memory"),
        ("{% for a in range(99999) %}{{ messages[0].role * 100 }}{% endfor %}", "characters"),
    ],
)
def test_a_template_is_stopped(source, reason):
    with pytest.raises(RequestError, match=f"the chat template .*{reason}"):
        ChatTemplate(source, {}).render([{"role": "user"}])
    assert ChatTemplate("{{ messages | length }}", {}).render([]) == "0"


def test_a_probe_does_not_hide_that_a_template_was_stopped():
    with pytest.raises(RequestError, match="memory"):
        _ = TemplateCapabilities(ChatTemplate("{{ messages[0].role * 10**10 }}", {})).shows_system


def test_prompts_and_replies_share_what_the_options_give(llm):
    choices = [f"{i:05}" for i in range(20_000)]
    options = {"json_schema": {"enum": choices}, "logit_bias": dict.fromkeys(range(250), 1)}
    options |= {"no_repeat_ngram_size": 64, "max_tokens": 9, "seed": 0}
    builder = RequestBuilder(llm._processor, llm._processor.defaults.updated(**options, n=128))
    prompt = list(range(250))
    tracemalloc.start()
    request_states = [builder.build(prompt) for _ in range(4)]
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 6000 * sum(len(request_state.replies) for request_state in request_states)
    replies = llm.generate_batch([[1], [2], [3]], **options)
    assert all(json.loads(reply.text) in choices for reply in replies)
    assert len(sandboxes_of(llm._processor.grammars)) <= 8 + 2


def work(function):
    """Its lines of Python, and a twentieth of one for each character that a call goes through."""
    total = 0

    def note(_, event, called):
        nonlocal total
        total += 1
        if event == "c_call" and isinstance(text := getattr(called, "__self__", 0), str):
            total += len(text) / 20

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return total


def test_translating_gbnf_is_linear():
    small, large = (work(lambda n=n: to_lark(read_rules(ring(n), None))) for n in (200, 2000))
    assert large < 12 * small
    with pytest.raises(RequestError, match="more than 10000 rules"):
        to_lark(read_rules(ring(10_000), None))


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        *(("", unit) for unit in ("\ufffd", "\n", "<tool_call>", "a")),
        *((start, " ") for start in ("<think>a", "a", "<tool_call>f<arg_key>k</arg_key>")),
        ("<tool_call>", "a"),
    ],
)
def test_parsing_a_reply_is_linear(start, unit, monkeypatch):
    decode = BYTES.decode
    monkeypatch.setattr(BYTES, "decode", lambda ids, **more: decode([abs(i) for i in ids], **more))

    def cost(count):
        splitter = ReasoningSplitter(KNOWN_TAGS[0], "undecided")
        tools = ToolParser(by_key.Glm(""), TOOLS, only_one=False)
        parser = OutputParser(Detokenizer(BYTES), splitter, tools, ["a" * 50 + "b"])
        ids = BYTES.encode(start + unit * (count // len(unit)))
        return work(lambda: [*(parser.add(i, Logprob(i, b"a", 0)) for i in ids), parser.finish()])

    assert cost(4000) < 12 * cost(400)


def test_a_call_is_found_after_any_number_of_broken_ones():
    text = "<tool_call>a " * 40 + "<tool_call>g</tool_call>"
    assert parse(by_key.Glm(""), text) == (("<tool_call>a " * 40).strip(), [("g", "{}")])


PIECES = [b"\xef", b"\xbf", b"\xbd", b"\xbd\xef\xbf", b"\xf0\x9f", b"\xa6\x99", b"\x99\xf0\x9f\xa6"]


def straddling():
    letter = {byte: letter for letter, byte in _BYTE_OF.items()}
    inner = Inner(models.BPE({"".join(map(letter.get, p)): i for i, p in enumerate(PIECES)}, []))
    inner.decoder = decoders.ByteLevel()
    return Tokenizer(inner.to_str())


@given(st.lists(st.tuples(st.integers(0, len(PIECES) - 1), st.sampled_from([1, 1, 15, 31, 70]))))
def test_long_runs_of_broken_characters_stream_as_they_decode_whole(runs):
    ids = [token for token, count in runs for _ in range(count)]
    text = b"".join(PIECES[token] for token in ids).decode(errors="replace")
    assert "".join(deltas(straddling(), ids)) == text


@pytest.mark.parametrize("data", ["\ufffd".encode() * 40 + b"a", b"\xe2" * 99, b"\x80" * 99])
def test_so_do_sentencepieces_bytes(data):
    inner = Inner(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, []))
    inner.decoder = decoders.ByteFallback()
    assert "".join(deltas(Tokenizer(inner.to_str()), data)) == inner.decode(list(data))
