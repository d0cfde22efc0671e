"""The model `jaxinfer` for EleutherAI's lm-evaluation-harness. Importing this registers it.

`python -m jaxinfer.integrations.lm_eval` is the harness's own command, with the model known.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

import jaxinfer
from jaxinfer.errors import ConfigError
from jaxinfer.loader.models import for_text
from jaxinfer.text.controls import MARK
from jaxinfer.text.messages import read_messages
from jaxinfer.text.tokenizer import token_id

_REPLY_TOKENS = 256  # the harness's default


@register_model("jaxinfer")
class JaxinferLM(TemplateLM):
    """It cuts and tokenizes as the harness's `hf` model does, so that their scores are equal."""

    def __init__(
        self,
        pretrained: str | jaxinfer.LLM,
        max_length: int | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
        **keys: Any,
    ) -> None:
        """The engine chooses its batches, and JAX its device. Other keywords are config keys."""
        super().__init__()
        sections: dict[str, dict[str, Any]] = {}
        for key, value in keys.items():
            section, _, rest = key.partition(".")
            if not rest or isinstance(pretrained, jaxinfer.LLM):
                raise ConfigError(
                    f"{key} is no argument: a model's name takes keys like engine.precision"
                )
            sections.setdefault(section, {})[rest] = value
        self.llm = (
            pretrained
            if isinstance(pretrained, jaxinfer.LLM)
            else jaxinfer.load(pretrained, **sections)
        )
        self._model = for_text(self.llm._loaded)
        self._info, most = self._model.plan.bundle.info, self._model.plan.max_context - 1
        self.max_length = max_length or most  # of what the model reads, so without the last token
        if self.max_length > most:
            raise ConfigError(f"max_length is {max_length}, and engine.max_context allows {most}")

    @property
    def eot_token_id(self) -> int:
        named = self._special("eos_token")
        return self._info.generation.eos_token_ids[0] if named is None else named

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if (bos := self._special("bos_token")) is None else bos

    def _special(self, role: str) -> int | None:
        return token_id(self.llm.tokenizer, self._info.special_tokens.get(role, ""))

    @property
    def tokenizer_name(self) -> str:
        return self._info.name.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._model.prompts.template_source if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = self._model.defaults.updated(continue_final_message=not add_generation_prompt)
        turns, _ = read_messages(chat_history)
        return self._model.prompts.chat.render(turns, (), options).replace(MARK, "")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **unused: Any
    ) -> list[int]:
        ids, bos = self.llm.tokenizer.encode(string), self._model.prompts.bos_token_id
        return (
            ids if bos is None or add_special_tokens is False or ids[:1] == [bos] else [bos, *ids]
        )

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **unused: Any
    ) -> list[tuple[float, bool]]:
        pairs = [
            (context[-max(1, self.max_length + 1 - len(ending)) :], ending)
            for _, context, ending in requests
        ]
        results = [(its.logprob, its.is_greedy) for its in self.llm.score(pairs)]
        for (texts, _, _), result in zip(requests, results, strict=True):
            if texts:
                self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        def windows(text: str) -> list[Any]:
            each = get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.max_length, 1
            )
            return [(None, *make_disjoint_window(window)) for window in each]

        by_text = [windows(*request.args) for request in requests]
        scores = iter(self._loglikelihood_tokens([window for its in by_text for window in its]))
        return [sum(logprob for logprob, _ in islice(scores, len(its))) for its in by_text]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        options = [self._options(request.args[1]) for request in requests]
        prompts = [
            self.tok_encode(request.args[0])[-max(1, self.max_length - its["max_tokens"]) :]
            for request, its in zip(requests, options, strict=True)
        ]
        texts = [its.text for its in self.llm.generate_batch(prompts, options)]
        for request, text in zip(requests, texts, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, text)
        return texts

    def _options(self, asked: dict[str, Any]) -> dict[str, Any]:
        """The rest have transformers' names, which are ours, and an unknown one is refused."""
        rest = dict(normalize_gen_kwargs(asked, _REPLY_TOKENS))
        stops = list(filter(None, handle_stop_sequences(rest.pop("until", None), eos=None)))
        own = {
            "stop": stops,
            "max_tokens": rest.pop("max_gen_toks"),
            "stop_token_ids": [self.eot_token_id],
        }
        greedy = {} if rest.pop("do_sample", False) else {"temperature": 0}
        return rest | own | greedy


if __name__ == "__main__":
    cli_evaluate()
