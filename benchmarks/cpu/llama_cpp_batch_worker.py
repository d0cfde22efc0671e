"""llama.cpp on a batch's rows, through its batch API: continuous batching with no HTTP.

The rows' common prefix is computed once, and each sequence keeps it. As in llama-server, a grammar
is first asked about the likeliest token alone. Templates, tokenizing and loading are not timed.
"""

import ctypes
import json
import resource
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from llama_cpp.llama_chat_format import Jinja2ChatFormatter
from llama_cpp.llama_grammar import json_schema_to_gbnf

from benchmarks.cpu.worker import Figures, serve

_STEP_TOKENS, _LIKELY = 512, 64
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


@dataclass
class _Sequence:
    unread: list[int]
    position: int
    grammar: Any
    reply: list[int] = field(default_factory=list)


def _allowed(grammar: Any, logits: Any, ids: Any) -> int | None:
    """The likeliest of those that the grammar allows."""
    candidates = np.zeros(len(ids), _CANDIDATE)
    candidates["id"], candidates["logit"] = ids, logits[ids]
    pointer = candidates.ctypes.data_as(llama.llama_token_data_p)
    array = llama.llama_token_data_array(pointer, len(ids), -1, False)
    llama.llama_sampler_apply(grammar, ctypes.byref(array))
    best = candidates[candidates["logit"].argmax()]
    return int(best["id"]) if best["logit"] > -np.inf else None


def _greedy(grammar: Any, logits: Any) -> int:
    """Trying a few before the whole vocabulary is quicker than what llama-server does."""
    token = _allowed(grammar, logits, [logits.argmax()])
    if token is None:
        token = _allowed(grammar, logits, np.argpartition(logits, -_LIKELY)[-_LIKELY:])
    if token is None:
        token = _allowed(grammar, logits, np.arange(len(logits)))
    assert token is not None
    llama.llama_sampler_accept(grammar, token)
    return token


def measure(loaded: Any, threads: int, path: str, slots: int, flash: int, unified: int) -> Figures:
    bodies = [json.loads(line)["body"] for line in Path(path).read_text().splitlines()]
    template = Jinja2ChatFormatter(loaded.metadata["tokenizer.chat_template"], "", "")
    texts = (template(messages=body["messages"]).prompt.encode() for body in bodies)
    prompts = [loaded.tokenize(text, add_bos=False, special=True) for text in texts]
    shared = next(n for n, ids in enumerate(zip(*prompts, strict=False)) if len(set(ids)) > 1)
    most = bodies[0]["max_tokens"]
    schema = bodies[0]["response_format"]["json_schema"]["schema"]
    gbnf = json_schema_to_gbnf(json.dumps(schema), [*schema["properties"]]).encode()

    vocabulary, params = (
        llama.llama_model_get_vocab(loaded.model),
        llama.llama_context_default_params(),
    )
    longest = max(map(len, prompts)) + most
    params.n_ctx = shared + slots * (longest - shared) if unified else slots * longest
    params.n_seq_max, params.n_batch, params.kv_unified = slots, _STEP_TOKENS, bool(unified)
    params.n_threads = params.n_threads_batch = threads
    params.flash_attn_type = flash
    context = llama.llama_init_from_model(loaded.model, params)
    memory, batch = llama.llama_get_memory(context), llama.llama_batch_init(_STEP_TOKENS, 0, 1)
    grammar = llama.llama_sampler_init_grammar(vocabulary, gbnf, b"root")

    def step(running: dict[int, _Sequence]) -> dict[int, int]:
        """For each sequence that has read all it had, the row of its logits."""
        count, rows = 0, {}
        for slot, its in sorted(running.items()):
            if count + len(its.unread) > _STEP_TOKENS:
                continue
            for token in its.unread:
                batch.token[count], batch.pos[count], batch.logits[count] = token, its.position, 0
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, slot
                count, its.position = count + 1, its.position + 1
            batch.logits[count - 1], rows[slot] = 1, count - 1
        batch.n_tokens = count
        if llama.llama_decode(context, batch):
            sys.exit("llama_decode failed")
        return rows

    step({0: _Sequence(prompts[0][:shared], 0, None)})
    for slot in range(1, slots):
        llama.llama_memory_seq_cp(memory, 0, slot, -1, -1)
    waiting, running, replies = deque(prompts), dict[int, _Sequence](), []
    began = time.perf_counter()
    while waiting or running:
        for slot in range(slots):
            if waiting and slot not in running:
                own = llama.llama_sampler_clone(grammar)
                running[slot] = _Sequence(waiting.popleft()[shared:], shared, own)
        for slot, row in step(running).items():
            logits = llama.llama_get_logits_ith(context, row)
            its = running[slot]
            token = _greedy(its.grammar, np.ctypeslib.as_array(logits, [loaded.n_vocab()]))
            its.unread = [token]
            its.reply.append(token)
            if llama.llama_vocab_is_eog(vocabulary, token) or len(its.reply) == most:
                replies.append(running.pop(slot).reply)
                llama.llama_sampler_free(its.grammar)
                llama.llama_memory_seq_rm(memory, slot, shared, -1)
    seconds = time.perf_counter() - began
    llama.llama_sampler_free(grammar)
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    for reply in replies:
        assert json.loads(loaded.detokenize(reply)).keys() == schema["properties"].keys()
    return {
        "rows": len(replies) / seconds,
        "prompt": sum(map(len, prompts)) / len(prompts),
        "completion": sum(map(len, replies)) / len(replies),
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def main(path: str, threads: str) -> None:
    loaded = llama.Llama(path, n_ctx=32, verbose=False)
    serve(f"llama-cpp-python {llama.__version__}", partial(measure, loaded, int(threads)))


if __name__ == "__main__":
    main(*sys.argv[1:])
