"""The tokens that end a reply. Many files name only one, so llama.cpp knows more by spelling."""

from collections.abc import Callable, Mapping

_SPELLINGS = """
    </s> <eos> [EOS] <EOT> _<EOT> [EOT] <|eot|> <|eot_id|> <|eom_id|> <|im_end|> <|ifm|im_end|>
    <|end|> <|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response>
    <|return|> <|call|> <|calls|> <|flush|> [e~[ <\uff5cend\u2581of\u2581sentence\uff5c>
"""
_ONLY_WITH = {"flint": ["<|user|>", "<|observation|>"]}  # by pre-tokenizer

# By the name in its key, the spellings that stand for a token if the file lacks that key.
_ROLES = {
    "eos": "",
    "eot": "",
    "eom": "",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}

# Beside any of these sets of tokens, the first only closes a message, and the second is HTML.
_NOT_BESIDE = {
    "<|end|>": [
        {call, other} for call in ("<|call|>", "<|calls|>") for other in ("<|return|>", "<|flush|>")
    ],
    "</s>": [{"<|tool_response>"}, {"<|plamo:eos|>"}, {'<rfl:parameter name="'}],
}


def end_tokens(
    added: Mapping[str, int], token_id: Callable[[str], int | None], pre_tokenizer: str
) -> list[int]:
    """`token_id` gives the token of a role, if the file names one."""

    def in_role(role: str) -> int | None:
        spelt = (added[spelling] for spelling in _ROLES[role].split() if spelling in added)
        return next(spelt, None) if (named := token_id(role)) is None else named

    known = {*_SPELLINGS.split(), *_ONLY_WITH.get(pre_tokenizer, [])}
    if "</strong>" in added:  # Gemma 3's is HTML too, though llama.cpp stops at it
        known.remove("</s>")
    ends = [*map(in_role, _ROLES), *(token for text, token in added.items() if text in known)]
    excepted = [
        added.get(spelling)
        for spelling, companions in _NOT_BESIDE.items()
        if any(others <= added.keys() for others in companions)
    ]
    return [token for token in dict.fromkeys(ends) if token is not None and token not in excepted]
