"""From `[speculative]` to a drafter that suits the model, and to its weights."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace
from tokenizers import Tokenizer

from jaxinfer.checkpoint.bundle import Bundle, shape_of
from jaxinfer.config import Settings
from jaxinfer.config.schema import MAX_DRAFT_TOKENS, Model, Speculative
from jaxinfer.config.speculative import COMPANIONS, WITHOUT_NETWORK, companion_source
from jaxinfer.converters.conversion import read_model
from jaxinfer.errors import ModelError
from jaxinfer.layers import predictor
from jaxinfer.models import tower
from jaxinfer.models.dflash import DFlash
from jaxinfer.models.family import LanguageModel
from jaxinfer.models.registry import find_family
from jaxinfer.platform.device import Device
from jaxinfer.runtime.chunks import STEP_DRAFTS
from jaxinfer.runtime.memory import most_requests
from jaxinfer.runtime.planner import step_tokens
from jaxinfer.runtime.speculation import NO_SPECULATION, Speculation
from jaxinfer.spec_decode.drafters.dflash import DFlashDrafter
from jaxinfer.spec_decode.drafters.draft_model import DraftModel
from jaxinfer.spec_decode.drafters.drafter import Drafter, ProposalHead
from jaxinfer.spec_decode.drafters.mtp import MTP
from jaxinfer.spec_decode.drafting import DRAFTER, Drafting

_NETWORK = f"{DRAFTER}network."
_DEFAULT_TOKENS = {"ngram": 7, "draft": 4, "mtp": 3}  # DFlash takes the block it was trained for


class Opener(NamedTuple):
    """Each converts into the cache, once."""

    model: Callable[[Model], Bundle]
    proposal_head: Callable[[Model, Bundle, int | None], Bundle]


def with_backend(settings: Settings, bundle: Bundle, device: Device) -> Settings:
    """`auto` becomes `ngram` on a CPU, for text, if a step has room for the drafts.

    A GPU would idle while the host waits for each token to look up.
    """
    asked, chunk = settings.speculative, step_tokens(settings.engine, device)
    if asked.backend != "auto":
        return settings
    has_room = chunk >= most_requests(settings.engine, device, chunk) + STEP_DRAFTS
    pays = device.platform == "cpu" and not find_family(bundle.info.family).task.is_speech
    tokens = MAX_DRAFT_TOKENS if asked.draft_tokens is None else asked.draft_tokens
    chosen = Speculative("ngram", tokens) if pays and has_room and tokens else Speculative("none")
    return replace(settings, speculative=chosen)


def with_drafter(bundle: Bundle, settings: Settings, opener: Opener) -> tuple[Bundle, Speculation]:
    """The bundle gains the drafter's tensors."""
    asked = settings.speculative
    tokens = asked.draft_tokens or _DEFAULT_TOKENS.get(asked.backend, 0)
    if asked.backend in WITHOUT_NETWORK:
        return bundle, Drafting(tokens) if tokens else NO_SPECULATION
    with_head, companion = (settings.model, bundle), None
    if asked.backend == "mtp":
        drafter, joined = _own_drafter(bundle), bundle.renamed(predictor.PREFIX, _NETWORK)
    else:
        source = companion_source(settings)
        whole = opener.model(source) if bundle.is_converted else read_model(source)
        companion = whole.without(predictor.PREFIX, tower.ADAPTERS, *tower.PREFIXES)
        drafter, joined = (
            _companion_drafter(companion, bundle, asked),
            bundle.joined(companion, _NETWORK),
        )
        if isinstance(drafter, DFlashDrafter):
            tokens = tokens or min(drafter.network.config.block_size - 1, MAX_DRAFT_TOKENS)
        else:
            with_head = source, companion
    if asked.proposal_head == "optimized":
        rows = asked.proposal_rows or find_family(with_head[1].info.family).proposal_rows
        head = opener.proposal_head(*with_head, rows)
        rows, columns = head.tensors["weight"].shape
        drafter.head = ProposalHead(("hidden", columns), rows)
        joined = joined.joined(head, f"{DRAFTER}head.")
    described = (companion.info.family, companion.info.config) if companion else None
    return joined, Drafting(tokens, drafter, described)


def _build(bundle: Bundle) -> LanguageModel:
    return find_family(bundle.info.family).build(bundle.info.config)


def _own_drafter(bundle: Bundle) -> Drafter:
    network = _build(bundle).predictor()
    if network is None or not any(name.startswith(predictor.PREFIX) for name in bundle.tensors):
        raise ModelError(
            f'speculative.backend is "mtp", but {bundle.info.name} has no weights for multi-token '
            "prediction. It needs a Qwen3.5 to 3.8 model with its mtp.* tensors, or as a GGUF with "
            'its nextn ones. "ngram" works with any model'
        )
    return MTP(network)


def _companion_drafter(companion: Bundle, target: Bundle, settings: Speculative) -> Drafter:
    network, name = _build(companion), companion.info.name
    kind = "draft"
    if isinstance(network, DFlash):
        kind = "dflash2" if network.config.second else "dflash"
    if kind != settings.backend:
        raise ModelError(
            f'speculative.backend is "{settings.backend}", which needs '
            f'{COMPANIONS[settings.backend]}, but {name} is for "{kind}"'
        )
    if isinstance(network, DFlash):
        if misfit := _misfit(network, target):
            raise ModelError(f"{name} was not trained for {target.info.name}: {misfit}")
        return DFlashDrafter(network)
    if network.ngrams:
        raise ModelError(f"{name} cannot draft for another model, as it has n-gram tables")
    if not _share_tokens(companion, target):
        raise ModelError(f"{name} cannot draft for {target.info.name}: their vocabularies differ")
    return DraftModel(network)


def _misfit(network: DFlash, target: Bundle) -> str | None:
    config, shape = network.config, shape_of(target)
    expected = {"hidden_size": config.hidden_size, "vocab_size": config.vocab_size}
    expected["num_layers"] = config.num_target_layers or shape["num_layers"]
    for key, value in expected.items():
        if shape[key] != value:
            return f"it expects {key} {value}, not {shape[key]}"
    if max(config.target_layer_ids) >= shape["num_layers"]:
        return f"it reads layer {max(config.target_layer_ids)}, and there are {shape['num_layers']}"
    if (last := max(config.target_layer_ids)) >= _build(target).observable_layers:
        return f"it reads layer {last}, which gives no plain hidden state for every token"
    return "its mask_token_id is no token" if config.mask_token_id >= config.vocab_size else None


def _share_tokens(a: Bundle, b: Bundle) -> bool:
    """Related models differ in their special tokens and their padding, which only costs drafts."""
    if not (a.tokenizer_json and b.tokenizer_json):
        return shape_of(a)["vocab_size"] == shape_of(b)["vocab_size"]
    ours, theirs = (
        Tokenizer.from_str(text).get_vocab() for text in (a.tokenizer_json, b.tokenizer_json)
    )
    return len(ours.items() & theirs.items()) >= 0.99 * max(len(ours), len(theirs))
