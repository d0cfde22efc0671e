"""Whisper's languages and special tokens, and the rules for which token may come next."""

import re
from collections.abc import Iterable
from copy import copy
from functools import lru_cache

import numpy as np

from jaxinfer.config.speech_options import SpeechOptions
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.models.whisper import TIMESTAMPS, WhisperConfig
from jaxinfer.sampling.metadata import Mask
from jaxinfer.text.tokenizer import Tokenizer, added_tokens

_NAMES = """
    af:afrikaans am:amharic ar:arabic as:assamese az:azerbaijani ba:bashkir be:belarusian
    bg:bulgarian bn:bengali bo:tibetan br:breton bs:bosnian ca:catalan,valencian cs:czech cy:welsh
    da:danish de:german el:greek en:english es:spanish,castilian et:estonian eu:basque fa:persian
    fi:finnish fo:faroese fr:french gl:galician gu:gujarati ha:hausa haw:hawaiian he:hebrew
    hi:hindi hr:croatian ht:haitian,haitiancreole hu:hungarian hy:armenian id:indonesian
    is:icelandic it:italian ja:japanese jw:javanese ka:georgian kk:kazakh km:khmer kn:kannada
    ko:korean la:latin lb:luxembourgish,letzeburgesch ln:lingala lo:lao lt:lithuanian lv:latvian
    mg:malagasy mi:maori mk:macedonian ml:malayalam mn:mongolian mr:marathi ms:malay mt:maltese
    my:burmese,myanmar ne:nepali nl:dutch,flemish nn:nynorsk no:norwegian oc:occitan
    pa:punjabi,panjabi pl:polish ps:pashto,pushto pt:portuguese ro:romanian,moldavian,moldovan
    ru:russian sa:sanskrit sd:sindhi si:sinhala,sinhalese sk:slovak sl:slovenian sn:shona
    so:somali sq:albanian sr:serbian su:sundanese sv:swedish sw:swahili ta:tamil te:telugu
    tg:tajik th:thai tk:turkmen tl:tagalog tr:turkish tt:tatar uk:ukrainian ur:urdu uz:uzbek
    vi:vietnamese yi:yiddish yo:yoruba yue:cantonese zh:chinese,mandarin
"""
_CODES = {
    name: code for code, names in re.findall(r"(\w+):(\S+)", _NAMES) for name in names.split(",")
}


def language_code(given: str) -> str:
    """From a code, a token or an English name. A region, as in en-US, makes no difference."""
    word: str = re.split("[-_]", given.lower().replace(" ", "").strip("<|>"))[0]
    return _CODES.get(word, word)


class WhisperTokens:
    """Text comes first, then the end of a text, then control tokens, and last the timestamps."""

    def __init__(self, tokenizer: Tokenizer, config: WhisperConfig) -> None:
        self.config, self.first_time = config, config.vocab_size - TIMESTAMPS
        named = {t.content[2:-2]: n for n, t in added_tokens(tokenizer).items()}
        try:
            self.end, self.start = named["endoftext"], named["startoftranscript"]
            self.previous, self.untimed = named["startofprev"], named["notimestamps"]
            self.tasks = {task: named[task] for task in ("transcribe", "translate")}
        except KeyError as error:
            raise ModelError(f"Whisper's tokenizer lacks <|{error.args[0]}|>") from None
        if self.untimed + 1 != self.first_time:
            raise ModelError("Whisper's tokenizer does not match its vocab_size")
        self.no_speech = self.untimed - 1
        codes = {code: n for code, n in named.items() if re.fullmatch("[a-z]{2,3}", code)}
        self.languages = codes if config.is_multilingual else {"en": self.start}
        self.mask = lru_cache(64)(self._mask)
        is_named = config.is_multilingual and (config.language or config.task)
        forced = () if is_named else config.forced_decoder_ids
        self._forced = [n for _, n in forced if n is not None and n != self.untimed]
        if any(token < self.end for token in self._forced):
            raise ModelError("Whisper's forced_decoder_ids has text, which is not supported")

    def saved(self) -> SpeechOptions:
        """With the language and the task that a fine-tune has saved."""
        config, forced = self.config, self._forced
        if not config.is_multilingual:
            return SpeechOptions()
        language = next((code for code, n in self.languages.items() if n in forced), "auto")
        translates = config.task == "translate" or self.tasks["translate"] in forced
        return SpeechOptions(
            language=config.language or language, task="translate" if translates else "transcribe"
        )

    def language(self, given: str) -> str | None:
        """None leaves it to be detected."""
        if (code := language_code(given)) in ("", "auto"):
            return None
        if code not in self.languages:
            raise RequestError(f"language: {given!r} is not one of {', '.join(self.languages)}")
        return code

    def opening(self, language: str, task: str, *, is_timed: bool) -> list[int]:
        is_multilingual = self.config.is_multilingual
        chosen = [self.languages[language], self.tasks[task]] if is_multilingual else self._forced
        return [self.start, *chosen, *[self.untimed] * (not is_timed)]

    def _mask(self, text: range, times: range, banned: Iterable[int]) -> Mask:
        is_allowed = np.zeros(self.config.vocab_size + -self.config.vocab_size % 32, bool)
        is_allowed[text.start : text.stop] = True
        is_allowed[self.first_time :][times.start : times.stop] = True
        is_allowed[[n for n in (*self.config.suppress_tokens, *banned) if n <= self.end]] = False
        return np.packbits(is_allowed, bitorder="little").view(np.uint32)


class WhisperLogitsProcessor:
    """With timestamps, a segment is a time, some text and a later time."""

    forces = False

    def __init__(self, tokens: WhisperTokens, *, is_timed: bool) -> None:
        self._tokens, self._is_timed = tokens, is_timed
        self._latest: tuple[bool, ...] = ()  # whether each of the last two was a time
        self._time = 0

    def allowed(self) -> Mask:
        tokens, latest = self._tokens, self._latest
        text, none, last = range(tokens.end + 1), range(0), tokens.config.max_source_positions
        if not self._is_timed:
            return tokens.mask(text, none, () if latest else tokens.config.begin_suppress_tokens)
        if not latest:
            first = min(tokens.config.max_initial_timestamp_index, last)
            return tokens.mask(none, range(first + 1), ())
        if not latest[-1]:
            return tokens.mask(text, range(self._time + 1, last + 1), ())
        if all(latest):
            return tokens.mask(text, none, ())
        return tokens.mask(text[-1:], range(self._time, last + 1), ())

    def forced_tokens(self) -> list[int]:
        return []

    def accept(self, token: int) -> None:
        time = token - self._tokens.first_time
        self._latest, self._time = (*self._latest[-1:], time >= 0), max(self._time, time)

    def fork(self) -> "WhisperLogitsProcessor":
        return copy(self)
