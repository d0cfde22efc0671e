"""How each BPE vocabulary cuts text before merging, by llama.cpp's name for its pre-tokenizer.

llama.cpp's regex engine makes it approximate a few. These are the rules that the models learnt.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tokenizers import Regex, normalizers

from jaxinfer.errors import ModelError


class Splitting(NamedTuple):
    names: str  # its values of `tokenizer.ggml.pre`
    patterns: Sequence[str]  # each cuts the pieces that the one before has left
    whole_words: bool = False  # a piece that is itself a token skips the merges
    adds_bos: bool = False
    # Tokens spell bytes as GPT-2's do, or text with ▁ for a space, or plain text.
    spelling: Literal["bytes", "metaspace", "text"] = "bytes"
    opens_words: bool = False  # each word begins with a ▁ of its own, the first too
    cleaning: Sequence[normalizers.Normalizer] = ()


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SYMBOL = r"[^\r\n\p{L}\p{N}]?", r"[^\s\p{L}\p{N}]"
_SYMBOLS, _PATH_SYMBOLS = rf" ?{_SYMBOL}+[\r\n]*", rf" ?{_SYMBOL}+[\r\n/]*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u3040-\u30ff]+"


def _either(*patterns: str) -> str:
    return "|".join(patterns)


def _words(letter: str, digits: str, symbols: str = _SYMBOLS, spaces: str = _SPACES) -> str:
    return _either(_CONTRACTION, f"{_LEAD}{letter}+", digits, symbols, spaces)


def _cased(suffix: str = f"{_CONTRACTION}?", only: str = "") -> str:
    """Words that also end where lower case turns to upper."""
    upper, lower = (
        rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    return _either(f"{_LEAD}{upper}*{lower}+{suffix}", f"{_LEAD}{upper}+{lower}*{suffix}")


def _thousands(digit: str) -> str:
    """Groups of three, counted from the right."""
    return f"{digit}{{1,3}}(?=(?:{digit}{{3}})*(?!{digit}))"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2 = _words(r"\p{L}", _DIGITS), _words(r"\p{L}", _DIGIT)
_GPT4O = _either(_cased(), _DIGITS, _PATH_SYMBOLS, _SPACES)
_TEKKEN = _either(_cased(""), _DIGIT, _PATH_SYMBOLS, _SPACES)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_DEEPSEEK3 = _either(_DEEPSEEK_WORDS, r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES)
_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# The letters that have case, less some that DeepSeek's list leaves out.
_DEEPSEEK_LETTER = (
    "[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa"
    "\uab30-\uab68\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff]]"
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c"
    f"\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_CJK}"
)
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff"
    "\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_HALVING_SPACES = _either(*(rf"\s{{{2**power}}}(?!\S)" for power in range(9, -1, -1)), r"\s")

_SPLITTINGS = [
    Splitting(
        "gpt-2 phi-2 mpt olmo jais trillion exaone4 gigachat mellum a.x-4.0 granite-docling "
        "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        [_GPT2],
    ),
    Splitting(
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", [_DIGIT, _GPT2]
    ),
    Splitting("falcon", [r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"]),
    Splitting("default", [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
    Splitting(
        "chameleon",
        [
            "<sentinel:[0-9]+>",
            "IMGIMG[A-I]{1,4}Z",
            r"[\t\n]| {4}| {2}",
            _DIGIT,
            r"[\p{P}!-/:-@\[-`{-~]",
            _GPT2,
        ],
        adds_bos=True,
    ),
    # Llama 3 and its relatives
    Splitting(
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano",
        [_LLAMA3],
        whole_words=True,
        adds_bos=True,
    ),
    Splitting("dbrx smaug-bpe chatglm-bpe", [_LLAMA3]),
    Splitting("glm4 glm5", [_LLAMA3], whole_words=True),
    Splitting("minicpm5", [_DIGITS, _LLAMA3], whole_words=True),
    Splitting("jais-2", [_words(r"\p{L}", _DIGITS, spaces=rf"\s*[\r\n]+|{_HALVING_SPACES}")]),
    Splitting("k2-horizon", [_words("[\\p{L}\\p{M}\u200c\u200d]", _DIGITS)]),
    Splitting(
        "qwen2 deepseek-r1-qwen megrez stablelm2 hunyuan solar-open kormo f2llmv2 domyn-edge "
        "grok-2 bailingmoe bailingmoe2 llada-moe",
        [_QWEN2],
    ),
    Splitting("qwen35", [_words(r"[\p{L}\p{M}]", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")]),
    Splitting("laguna", [r"\n+", _QWEN2]),
    Splitting("seed-coder", [_words(r"\p{L}", _DIGIT, f" ?{_SYMBOL}+")]),
    Splitting("ufakzeka", [_QWEN2.removeprefix(f"{_CONTRACTION}|")]),
    Splitting(
        "exaone-moe", [_words(r"(?:\p{L}\p{M}*(?: (?=\p{L}))?)", _DIGIT, rf" ?{_SYMBOL}+[\r\n/]?")]
    ),
    # Those that tell case
    Splitting("tekken pixtral", [_TEKKEN], whole_words=True, adds_bos=True),
    Splitting(
        "tekken-num3",
        [_either(_cased(""), _thousands(_DIGIT), _PATH_SYMBOLS, _SPACES)],
        whole_words=True,
        adds_bos=True,
    ),
    Splitting(
        "nemotron-3.5-embed",
        [_TEKKEN],
        whole_words=True,
        adds_bos=True,
        cleaning=[normalizers.Replace(Regex("(?<=[\\[<])\u200c"), "")],
    ),
    Splitting("gpt-4o llama4 minimax-m2 kanana2 talkie", [_GPT4O]),
    Splitting("inkling2 granite-embed-multi-97m", [_GPT4O], whole_words=True),
    Splitting("tiny_aya cohere2moe", [r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O]),
    Splitting(
        "kimi-k2", [_either(r"\p{Han}+", _cased(only=r"&&\P{Han}"), _DIGITS, _SYMBOLS, _SPACES)]
    ),
    Splitting(
        "youtu",
        [_YOUTU_SCRIPTS, _either(_cased(), _DIGIT, _PATH_SYMBOLS, _SPACES)],
        whole_words=True,
    ),
    Splitting("flint", [_DIGITS, _CJK, _either(_cased(), r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES)]),
    # DeepSeek and its relatives
    Splitting("deepseek-coder", [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT]),
    Splitting(
        "deepseek-llm",
        [
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTER}+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _DEEPSEEK_SCRIPTS,
            r"\p{N}+",
        ],
    ),
    Splitting("deepseek-v3 hunyuan-dense joyai-llm hy_v4", [_DIGITS, _CJK, _DEEPSEEK3]),
    Splitting(
        "spark2_5",
        [_DIGITS, _CJK, _either(_DEEPSEEK_WORDS, r" ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+"), _DIGIT],
    ),
    Splitting("afmoe", [_thousands(r"\d"), _AFMOE_SCRIPTS, _DEEPSEEK3]),
    # Those whose tokens may span words
    Splitting("bloom poro-chat gpt3-finnish", [_BLOOM]),
    Splitting("viking", [_BLOOM, _DIGIT]),
    Splitting("superbpe", [r"\p{N}+", _thousands("[0-9]")]),
    Splitting("zonos3", [rf"{_DIGITS}| ?{_SYMBOL}{{2,}}[\r\n/]*| +(?!\S)"]),
    # Those that merge characters, not bytes
    Splitting("gemma4 granite-embed-multi-311m", [r"\n+"], adds_bos=True, spelling="metaspace"),
    Splitting("sarvam-moe domyn-small", [r"\n+"], spelling="metaspace"),
    Splitting("mmbert", [], spelling="metaspace", opens_words=True),
    Splitting("whitespace", [r"\S+"], spelling="text"),
    Splitting(
        "soprano",
        [_DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"],
        spelling="text",
        cleaning=[normalizers.Lowercase(), normalizers.Replace(Regex(r"\s+"), " ")],
    ),
]
SPLITTINGS = {name: splitting for splitting in _SPLITTINGS for name in splitting.names.split()}


def find_splitting(name: str) -> Splitting:
    if name not in SPLITTINGS:
        known = ", ".join(sorted(SPLITTINGS))
        raise ModelError(f"the pre-tokenizer {name!r} is not supported; these are: {known}")
    return SPLITTINGS[name]
