import httpx
import openai
import pytest

from tests.serve.conftest import refused, serving
from tests.support.adapters import save_adapter
from tests.support.drafters import Mtp
from tests.support.oracle import load_oracle, oracle_greedy, random_ids
from tests.support.tiny import HYBRIDS, save_tiny


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A server with an adapter and a drafter, and the oracle for each of its ids."""
    folder, (family, config) = tmp_path_factory.mktemp("hybrid"), HYBRIDS["qwen3_5"]
    base = save_tiny(folder / "base", family, **config)
    oracles = {"base": load_oracle(base), "tuned": save_adapter(base, folder / "lora").base_model}
    settings = [f"adapters.tuned={folder / 'lora'}", "engine.precision=exact"]
    settings += ["engine.max_concurrency=1", "speculative.backend=mtp"]
    Mtp(base)
    with serving(base, folder / "log", *settings) as server:
        ready = len(server.log.read_text())
        yield server, oracles
        assert "Compiled" not in server.log.read_text()[ready:]


def test_the_model_field_chooses_an_adapter(hybrid):
    (server, oracles), ids = hybrid, random_ids(80)
    client = server.client()

    def post(route, **body):
        return httpx.post(f"{server.url}/v1/{route}_lora_adapter", json=body).status_code

    def assert_answers(name):
        out = client.completions.create(model=name, prompt=ids, max_tokens=6, temperature=0)
        expected = httpx.post(
            f"{server.url}/detokenize", json={"tokens": oracle_greedy(oracles[name], ids, 6)}
        )
        assert (out.model, out.choices[0].text) == (
            name,
            expected.json()["prompt"].removesuffix("</s>"),
        )
        assert out.usage.prompt_tokens_details.cached_tokens == 0

    assert [model.id for model in client.models.list()] == list(oracles)
    for name in oracles:
        assert_answers(name)
    assert [post("unload", lora_name="tuned") for _ in range(2)] == [200, 400]
    with refused(openai.NotFoundError, "model_not_found"):
        client.completions.create(model="tuned", prompt=ids)
    assert post("load", lora_name="tuned", lora_path="elsewhere") == 400
    assert [post("load", lora_name=name) for name in ("other", "tuned", "tuned")] == [404, 200, 400]
    assert_answers("tuned")


def test_each_protocol_reports_cached_tokens_and_takes_a_salt(hybrid):
    server, messages = hybrid[0], [{"role": "user", "content": "word " * 30}]
    client, claude = server.client(), server.anthropic()

    def chat(**extra):
        out = client.chat.completions.create(model="base", messages=messages, max_tokens=2, **extra)
        return out.usage.prompt_tokens_details.cached_tokens

    def responses(**extra):
        out = client.responses.create(model="base", input=messages, max_output_tokens=2, **extra)
        return out.usage.input_tokens_details.cached_tokens

    def anthropic(**extra):
        events = claude.messages.create(
            model="any", messages=messages, max_tokens=2, stream=True, **extra
        )
        first, *_, last, _ = events
        assert first.message.usage.input_tokens == last.usage.input_tokens
        return last.usage.cache_read_input_tokens

    for ask in (chat, responses, anthropic):
        salted = {"extra_body": {"cache_salt": ask.__name__}}
        assert [ask(**salted), ask(**salted)] == [0, 158]
    assert server.metric("cached_tokens_total") == 3 * 158


def test_claude_codes_changing_billing_line_leaves_the_cache_alone(hybrid):
    def ask(mark):
        blocks = [f"x-anthropic-billing-header: cc_version=2; cch={mark};", "Be brief. " * 20]
        system = [{"type": "text", "text": text} for text in blocks]
        messages = [{"role": "user", "content": "Hi"}]
        create = hybrid[0].anthropic().messages.create
        return create(model="any", system=system, messages=messages, max_tokens=1).usage

    assert [ask(mark).input_tokens < 20 for mark in ("a1", "b2")] == [False, True]


def test_drafts_show_in_timings_and_metrics(hybrid):
    server, messages = hybrid[0], [{"role": "user", "content": "Hi"}]
    before = server.metric("drafted_tokens_total")
    out = server.client().chat.completions.create(
        model="base", messages=messages, max_tokens=9, extra_body={"ignore_eos": True}
    )
    assert 0 <= out.timings["draft_n_accepted"] < out.timings["draft_n"]
    assert server.metric("drafted_tokens_total") == before + out.timings["draft_n"]
