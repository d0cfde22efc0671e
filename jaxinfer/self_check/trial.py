"""The same steps of a miniature on the reference and on the kernels, and their comparison."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jaxinfer.config.schema import Media
from jaxinfer.config.speech_options import RATE
from jaxinfer.layers.experts import Experts
from jaxinfer.layers.sparse_attention import Indexer
from jaxinfer.layers.weights import modules
from jaxinfer.multimodal.inputs import Frame
from jaxinfer.multimodal.media_loader import MediaLoader
from jaxinfer.ops import Backend
from jaxinfer.ops.reference import Reference
from jaxinfer.ops.sampling import SamplingRow
from jaxinfer.platform.device import Device
from jaxinfer.quant import Float8
from jaxinfer.quant.kv import QuantizedKV
from jaxinfer.runtime.chunks import Bucket, Chunk, PlaceholderRange, Source
from jaxinfer.runtime.compiler import compile_in_parallel
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.runner import Runner
from jaxinfer.sampling.logits import pack_draws
from jaxinfer.sampling.metadata import SamplingMetadata
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.sampling.sampler import Sampler
from jaxinfer.self_check.miniature import LENGTHS, ROWS, STEP_TOKENS, Subject
from jaxinfer.self_check.process import Phase
from jaxinfer.spec_decode.runner import SpeculativeRunner, runner_for

Logits = dict[Bucket, NDArray[np.float32]]  # of all the rows of each

# Of the length of a token's logits. docs/reference/gpu.md says what rounding alone gives.
_LIMIT, _QUANTIZED_KV_LIMIT, _FP8_LIMIT = 0.04, 0.08, 0.25
_WORST = 3  # times the limit
_SHARES = np.array([0.4, 0.3, 0.2, 0.1])  # of the likeliest tokens, where sampling is tried
_DRAWS, _SHARE_TOLERANCE = 512, 0.1  # which is 4.5 standard deviations


def try_kernels(
    subject: Subject, kernels: Backend, device: Device, enter: Callable[[Phase], None]
) -> str | None:
    """What is wrong with their results, if anything."""
    enter(Phase.REFERENCE)
    plan = subject.plan(device, Reference("bfloat16"))
    steps = list(_steps(plan))
    expected = _logits(_loaded(plan, steps), steps)
    if not all(np.isfinite(logits).all() for logits in expected.values()):
        raise FloatingPointError("the reference's own results are not finite")
    formats = (tensor.format for tensor in subject.tensors.values())
    has_fp8_inputs = any(isinstance(format, Float8) and format.fp8_inputs for format in formats)

    # FP8 inputs blur the results, so all else is first tried without them.
    for rounds in (False, True)[: 1 + has_fp8_inputs]:
        enter(Phase.COMPILING)
        runner = _loaded(plan := subject.plan(device, kernels, fp8_inputs=rounds), steps)
        enter(Phase.RUNNING)
        limit = limit_for(plan, fp8_inputs=rounds)
        for bucket, actual in _logits(runner, steps).items():
            if how := excess(actual, expected[bucket], limit, chooses=chooses(plan)):
                return f"its logits in {bucket} are {how}"
        del runner  # and so its weights, before the next are loaded
    return _try_sampling(plan, subject.info.config["vocab_size"])


def limit_for(plan: Plan, *, fp8_inputs: bool) -> float:
    if fp8_inputs:
        return _FP8_LIMIT
    return _QUANTIZED_KV_LIMIT if isinstance(plan.kv.layout.format, QuantizedKV) else _LIMIT


def chooses(plan: Plan) -> bool:
    """Whether rounding may send a token to other experts or keys, and so far from the reference."""
    return any(isinstance(module, Experts | Indexer) for _, module in modules(plan.model))


def excess(
    actual: NDArray[Any], expected: NDArray[Any], limit: float, *, chooses: bool
) -> str | None:
    """A quarter of the tokens must be within the limit, and none far off unless it chooses."""
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    if not np.isfinite(errors).all():
        return "not finite"
    if (typical := np.quantile(errors, 0.25)) > limit:
        return f"off by {typical:.0%}"
    if not chooses and errors.max() > _WORST * limit:
        return f"off by {errors.max():.0%} for one token"
    return None


def _loaded(plan: Plan, steps: Sequence[list[Chunk]]) -> Runner:
    runner = runner_for(plan).load()
    buckets = {plan.buckets.choose(chunks) for chunks in steps}
    compile_in_parallel([partial(runner.programs.forward, bucket) for bucket in buckets])
    return runner


def _logits(runner: Runner, steps: Sequence[list[Chunk]]) -> Logits:
    found = defaultdict[Bucket, list[Any]](list)
    for chunks in steps:
        runner.forward(chunks, [])
        metadata = [SamplingMetadata(SamplingRow(), keeps="logits")] * sum(
            chunk.num_logits for chunk in chunks
        )
        found[runner.plan.buckets.choose(chunks)] += [
            p.kept for p in runner.sample(metadata).results()
        ]
        if isinstance(runner, SpeculativeRunner) and any(chunk.drafts for chunk in chunks):
            runner.commit([1] * len(chunks))
    runner.wait()
    return {bucket: np.stack(rows) for bucket, rows in found.items()}


def _steps(plan: Plan) -> Iterator[list[Chunk]]:
    """One long prompt in two chunks beside short ones, then drafts, and decoding in two buckets.

    All tokens are given, so a drafter only has to run. Its mistakes could cost nothing but speed.
    """
    random, drafts = np.random.default_rng(0), plan.speculation.tokens
    context = (
        plan.encoders.source.network.longest_target if plan.encoders.source else plan.max_context
    )
    total = min(STEP_TOKENS, (context - drafts) // 2) - 3
    lengths, (tables, source) = [0] * ROWS, _tables(plan)

    def chunk(row: int, tokens: int, drafts: int = 0) -> Chunk:
        ids = random.integers(plan.vocabulary, size=tokens + drafts).tolist()
        position, lengths[row] = lengths[row], lengths[row] + tokens + bool(drafts)
        read = source if not source or (row, position) == (0, 0) else Source(source.length)
        return Chunk(ids, position, tables[row], 1 + drafts, drafts=drafts, source=read)

    short = [chunk(row, 1 + row % 3) for row in range(1, ROWS)]
    if frames := _frames(plan):
        short = [_showing(its, frames[n % len(frames)], n) for n, its in enumerate(short)]
    yield [chunk(0, total - sum(len(its.tokens) for its in short)), *short]
    yield [*(chunk(row, 1) for row in range(1, ROWS)), chunk(0, total - ROWS + 1)]
    tried = ROWS if chooses(plan) else 2  # enough that a quarter of them choose alike
    for first in range(0, tried, 4) if drafts else ():
        yield [chunk(row, 1, drafts) for row in range(first, first + 4)]
    yield [chunk(row, 1) for row in range(ROWS)]
    yield from ([chunk(row, 1)] for row in range(tried))


def _tables(plan: Plan) -> tuple[list[list[list[int]]], Source | None]:
    """Each row's scattered blocks. With an encoder, all rows read one source."""
    random, groups = np.random.default_rng(0), plan.kv.layout.groups
    numbers = iter(random.permutation(plan.kv.blocks).tolist())
    lengths = (min(length, plan.max_context) for length in LENGTHS)
    tables = [[list(islice(numbers, len(g.pages(0, n)))) for g in groups] for n in lengths]
    if not (reading := plan.encoders.source):
        return tables, None
    empty, pages = (
        reading.network.empty_source(reading.lengths[0]),
        [*islice(numbers, reading.pages)],
    )
    values = random.uniform(0, 100 if empty.dtype.kind == "i" else 1, empty.shape)
    return [[*its, pages] for its in tables], Source(reading.lengths[0], values.astype(empty.dtype))


def _frames(plan: Plan) -> list[Frame]:
    """Of noise, for each tower."""
    random, frames = np.random.default_rng(0), []
    towers = [(its.network.config, its.longest) for its in plan.encoders.towers.values()]
    processors = MediaLoader(towers, Media(), 2**16).processors
    if media_processor := processors.get("image"):
        pixels = random.integers(256, size=(224, 288, 3), dtype=np.uint8)
        frames.append(media_processor.image(Image.fromarray(pixels)).frames[0])
    if media_processor := processors.get("audio"):
        frames.append(media_processor.audio(random.uniform(-1, 1, 2 * RATE).astype("f")).frames[0])
    return [frame._replace(key=frame.modality.encode()) for frame in frames]


def _showing(chunk: Chunk, frame: Frame, part: int) -> Chunk:
    """With a part of the frame as the token that has logits."""
    placeholder = PlaceholderRange(
        frame, np.array([part % frame.tokens]), np.array([len(chunk.tokens) - 1])
    )
    return replace(chunk, placeholders=(placeholder,))


def _try_sampling(plan: Plan, vocabulary: int) -> str | None:
    """On the whole vocabulary, with logits whose distribution is known."""
    programs, random = Programs(replace(plan, vocabulary=vocabulary)), np.random.default_rng(0)
    likeliest = np.stack([random.choice(vocabulary, len(_SHARES), False) for _ in range(ROWS)])
    values = random.uniform(-24, -20, (ROWS, vocabulary)).astype(np.float32)
    np.put_along_axis(values, likeliest, np.log(_SHARES), axis=1)
    logits, seeds = jax.device_put(2 * values, plan.device.handle), count()
    for params, allowed in [
        (SamplingParams(), 1),
        (SamplingParams(2), 4),
        (SamplingParams(2, top_k=3), 3),
        (SamplingParams(2, top_p=0.6), 2),
    ]:
        draw, drawn = programs.draw(ROWS, not params.temperature), []
        for _ in range(_DRAWS // ROWS if params.temperature else 1):
            metadata = [Sampler(replace(params, seed=next(seeds))).metadata() for _ in range(ROWS)]
            drawn.append(np.asarray(draw(logits, pack_draws(metadata, ROWS)))[:ROWS, None])
        hits = np.stack(drawn) == likeliest[:, :allowed]
        wanted = _SHARES[:allowed] / _SHARES[:allowed].sum()
        if not hits.any(axis=2).all() or abs(hits.mean((0, 1)) - wanted).max() > _SHARE_TOLERANCE:
            asked = f"temperature {params.temperature}, top_k {params.top_k}, top_p {params.top_p}"
            return f"it draws the wrong tokens with {asked}"
    return None
