"""The time of a round of speculation, against that of a plain decode step."""

import statistics
import time
from itertools import count, islice

from jaxinfer.config import Settings
from jaxinfer.loader.planning import plan_for
from jaxinfer.ops.sampling import SamplingRow
from jaxinfer.runtime.chunks import Chunk, sampled_token
from jaxinfer.sampling.metadata import SamplingMetadata
from jaxinfer.spec_decode.runner import SpeculativeRunner

CONTEXT = 100


def time_rounds(settings: Settings, repeat: int) -> dict[str, float]:
    """Medians of interleaved runs. A round is all of drafting, verifying and accepting."""
    runner, numbers = SpeculativeRunner(plan := plan_for(settings)).load(), count()
    drafts, end = plan.speculation.tokens, CONTEXT + 1 + plan.speculation.tokens
    blocks = [list(islice(numbers, len(group.pages(0, end)))) for group in plan.kv.layout.groups]

    def seconds(chunk: Chunk) -> float:
        began = time.perf_counter()
        runner.forward([chunk], [])
        runner.sample([SamplingMetadata(SamplingRow())] * chunk.num_logits).results()
        if chunk.drafts:
            runner.commit([chunk.drafts])
        runner.wait()
        return time.perf_counter() - began

    first = plan.buckets.max_logits
    guesses = [sampled_token(first + n) if plan.speculation.networks else n for n in range(drafts)]
    step = Chunk([sampled_token(0)], CONTEXT, blocks, num_logits=1)
    trial = Chunk([sampled_token(0), *guesses], CONTEXT, blocks, 1 + drafts, drafts=drafts)
    seconds(Chunk(range(CONTEXT), 0, blocks, num_logits=1))
    pairs = [(seconds(step), seconds(trial)) for _ in range(1 + repeat)][1:]  # the first compiles
    return {
        "drafts": drafts,
        "step_ms": 1e3 * statistics.median(plain for plain, _ in pairs),
        "round_ms": 1e3 * statistics.median(whole for _, whole in pairs),
        "ratio": statistics.median(whole / plain for plain, whole in pairs),
    }
