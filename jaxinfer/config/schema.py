"""Every section and key of the TOML file. docs/reference/configuration.md says what each means."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from jaxinfer.config.values import (
    AUTO,
    BYTES,
    DEFAULT,
    MILLISECONDS,
    MODEL,
    SECRET,
    Count,
    File,
    Folders,
    JsonObject,
    Milliseconds,
    ModelName,
    ModelTables,
    Penalty,
    Port,
    Positive,
    Probability,
    Seed,
    Size,
    Text,
    Words,
)

MAX_ADAPTER_RANK = 512
MAX_DRAFT_TOKENS = 15

KVDtype = Literal["float32", "bf16", "int8", "fp8", "nvfp4", "k8v4"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MAX_BEAMS = 24
Beams = Annotated[int, Meta(ge=1, le=MAX_BEAMS)]
BeamScoring = Literal["transformers", "onnxruntime-genai"]
EarlyStopping = bool | Literal["never"]
Replies = Annotated[int, Meta(ge=1, le=128)]
LengthPenalty = Annotated[float, Meta(ge=-10, le=10)]
Language = Annotated[str, Meta(max_length=32)]
BlankPenalty = Annotated[float, Meta(ge=-1e4, le=1e4)]
Pause = Annotated[int, Meta(ge=0, le=60_000)]  # milliseconds
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
LogLevel = Literal["trace", "debug", "info", "warning", "error", "critical", "off"]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Expect(Section, frozen=True):
    architecture: str | None = None
    num_layers: Positive | None = None
    hidden_size: Positive | None = None
    feed_forward_length: Positive | None = None
    num_attention_heads: Positive | None = None
    num_kv_heads: Positive | None = None
    rope_freq_base: float | None = None
    vocab_size: Positive | None = None
    trained_context_length: Positive | None = None


class Model(Section, frozen=True):
    path: ModelName = ""
    chat_template: File = None
    vision: Annotated[bool | None, AUTO] = None
    audio: bool = False
    mmproj: ModelName = ""
    random_weights: bool = False
    quantize: Annotated[
        Literal["fp8", "nvfp4", "int8", "int6", "int5", "int4", "int3"] | None, Words("none")
    ] = None
    card: File = None
    overlay: JsonObject = None
    add_bos: Annotated[bool | None, MODEL] = None
    reasoning_tags: Annotated[tuple[Text, Text] | Literal["none"] | None, MODEL] = None
    expect: Expect = Expect()


class Engine(Section, frozen=True):
    device: Count = 0
    max_context: Annotated[Positive | None, DEFAULT] = None
    kv_dtype: Annotated[KVDtype | None, DEFAULT] = None
    context_capacity: Annotated[int | None, BYTES, AUTO] = None
    memory_headroom: Size = 512 * 2**20
    memory_share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    host_experts: Annotated[Count | None, AUTO] = None
    prefill_chunk: Annotated[
        Annotated[int, Meta(ge=128, le=2**20, multiple_of=128)] | None, DEFAULT
    ] = None
    cuda_graph: bool = True
    max_concurrency: Annotated[Annotated[int, Meta(ge=1, le=4096)] | None, AUTO] = None
    max_pending_requests: Count = 256
    pending_timeout: Milliseconds = 600_000
    precision: Literal["fast", "exact"] = "fast"
    activations: Literal["auto", "fp8", "16-bit"] = "auto"
    kernels: Literal["auto", "reference", "cpu", "pallas"] = "auto"
    threads: Annotated[Positive | None, AUTO] = None
    batching: Literal["continuous", "static"] = "continuous"
    max_adapters: Annotated[Annotated[int, Meta(ge=0, le=1024)] | None, AUTO] = None
    max_adapter_rank: Annotated[Annotated[int, Meta(ge=1, le=MAX_ADAPTER_RANK)] | None, AUTO] = None


class ContextCache(Section, frozen=True):
    prefix_reuse: bool = True
    checkpoint_interval: Positive = 8192
    host_capacity: Annotated[int | None, BYTES, DEFAULT] = None
    disk_capacity: Size = 0
    disk_path: File = None
    cost_presets: File = None


class Speculative(Section, frozen=True):
    backend: Literal["auto", "none", "ngram", "draft", "mtp", "dflash", "dflash2"] = "auto"
    draft_tokens: Annotated[Annotated[int, Meta(ge=0, le=MAX_DRAFT_TOKENS)] | None, DEFAULT] = None
    model: ModelName = ""
    proposal_head: Literal["full", "optimized"] = "full"
    proposal_rows: Annotated[Positive | None, DEFAULT] = None


class Vision(Section, frozen=True):
    memory_budget: Size = 2**30


class Media(Section, frozen=True):
    cache_capacity: Size = 2**30
    live_capacity: Size = 2 * 2**30
    preprocess_threads: Annotated[Annotated[int, Meta(ge=1, le=64)] | None, AUTO] = None
    allowed_hosts: tuple[Text, ...] = ()


class Vad(Section, frozen=True):
    enabled: bool = False
    model: File = None
    threshold: Probability = 0.5
    silence_duration_ms: Pause = 500
    prefix_padding_ms: Pause = 300


class Speech(Section, frozen=True):
    language: Annotated[Language | None, MODEL] = None
    blank_penalty: BlankPenalty = 0.0
    max_symbols_per_step: Annotated[Annotated[int, Meta(ge=1, le=100)] | None, MODEL] = None
    chunk: Annotated[int | None, MILLISECONDS, DEFAULT] = None
    left_context: Annotated[int | None, MILLISECONDS, DEFAULT] = None
    right_context: Annotated[int | None, MILLISECONDS, DEFAULT] = None
    vad: Vad = Vad()


class Pooling(Section, frozen=True):
    mode: Annotated[PoolingMode | None, MODEL] = None
    normalize: Annotated[bool | None, MODEL] = None
    truncate: bool = False
    allow_token_ids: bool = False


class Sampling(Section, frozen=True):
    temperature: Annotated[Annotated[float, Meta(ge=0, le=1e4)] | None, MODEL] = None
    top_k: Annotated[Annotated[int, Meta(ge=-1, lt=2**31)] | None, MODEL] = None
    top_p: Annotated[Probability | None, MODEL] = None
    min_p: Annotated[Probability | None, MODEL] = None
    presence_penalty: Annotated[Penalty | None, MODEL] = None
    frequency_penalty: Annotated[Penalty | None, MODEL] = None
    repetition_penalty: Annotated[Annotated[float, Meta(ge=0.01, le=100)] | None, MODEL] = None
    no_repeat_ngram_size: Annotated[Annotated[int, Meta(ge=0, le=64)] | None, MODEL] = None
    seed: Seed = None


class Search(Section, frozen=True):
    num_beams: Annotated[Beams | None, MODEL] = None
    num_return_sequences: Replies = 1
    length_penalty: Annotated[LengthPenalty | None, MODEL] = None
    early_stopping: Annotated[EarlyStopping | None, MODEL] = None
    beam_scoring: Annotated[BeamScoring | None, MODEL] = None


class Generation(Section, frozen=True):
    max_tokens: Annotated[Positive | None, DEFAULT] = None
    ignore_eos: bool = False
    stop_tokens: tuple[Count | Text, ...] = ()
    thinking: Annotated[bool | None, MODEL] = None
    preserve_thinking: Annotated[bool | None, MODEL] = None
    thinking_budget: Annotated[Positive | None, Words("none")] = None
    sampling: Sampling = Sampling()
    search: Search = Search()


class Responses(Section, frozen=True):
    max_records: Count = 1024
    max_size: Size = 256 * 2**20


class Server(Section, frozen=True):
    host: Text = "127.0.0.1"
    port: Port = 8080
    api_key: Annotated[str, SECRET] = ""
    model_id: str = ""
    allowed_hosts: tuple[Text, ...] = ()
    cors: bool = False
    max_request_size: Size = 32 * 2**20
    request_memory: Size = 2**30
    max_request_logprobs: Positive = 3_000_000
    read_timeout: Milliseconds = 30_000
    idle_timeout: Milliseconds = 300_000
    model_memory: Annotated[int | None, BYTES, AUTO] = None
    unload_after: Milliseconds = 0
    responses: Responses = Responses()


class Logging(Section, frozen=True):
    level: Annotated[LogLevel | None, DEFAULT] = None
    stats_interval: Milliseconds = 5000
    request_jsonl: File = None


class Constraint(Section, frozen=True):
    kind: Literal["none", "grammar", "json_object", "json_schema", "regex", "choice"] = "none"
    grammar_file: File = None
    json_schema_file: File = None
    regex: str | None = None
    choices: tuple[str, ...] = ()


class Cli(Section, frozen=True):
    prompt: str | None = None
    messages: File = None
    reasoning_effort: Annotated[Effort | None, MODEL] = None
    raw_output: bool = False
    print_token_ids: bool = False
    stop_token_ids: tuple[Count, ...] = ()
    stop: tuple[Text, ...] = ()
    reasoning_stop: tuple[Text, ...] = ()
    constraint: Constraint = Constraint()


class Parallel(Section, frozen=True):
    tp: Positive = 1
    ep: Positive = 1
    dp: Positive = 1
    pp: Positive = 1
    adp: Positive = 1


class Node(Section, frozen=True):
    id: Count
    ssh: str = ""
    worker: str = ""
    artifact: str = ""
    environment: dict[str, str] = {}

    def __repr__(self) -> str:
        """The environment may hold secrets."""
        return repr(asdict(self) | {"environment": list(self.environment)})


class Rank(Section, frozen=True):
    rank: Count
    node: Count = 0
    device: Count = 0


class Distributed(Section, frozen=True):
    coordinator_node: Count = 0
    control_host: str = ""
    control_port: Port = 0
    connect_timeout: Milliseconds = 60_000
    shutdown_timeout: Milliseconds = 30_000
    parallel: Parallel = Parallel()
    nodes: tuple[Node, ...] = ()
    ranks: tuple[Rank, ...] = ()


class Observability(Section, frozen=True):
    gpu_timing: bool = False


class Settings(Section, frozen=True):
    model: Model = Model()
    models: ModelTables = {}
    engine: Engine = Engine()
    context_cache: ContextCache = ContextCache()
    speculative: Speculative = Speculative()
    vision: Vision = Vision()
    media: Media = Media()
    speech: Speech = Speech()
    pooling: Pooling = Pooling()
    generation: Generation = Generation()
    adapters: Folders = {}
    server: Server = Server()
    logging: Logging = Logging()
    cli: Cli = Cli()
    distributed: Distributed = Distributed()
    observability: Observability = Observability()
