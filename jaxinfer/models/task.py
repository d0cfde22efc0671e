"""The kinds of model."""

from enum import Enum


class Task(Enum):
    """What a family does, and so how it is loaded and run. The values are for messages."""

    GENERATE = "text"
    SEQ2SEQ = "encoder-decoder"
    SPEECH_SEQ2SEQ = "Whisper"
    SPEECH_TRANSDUCE = "CTC or transducer"
    DRAFT = "draft"  # it runs only beside another model

    @property
    def is_speech(self) -> bool:
        """`read_config` is then also given its `generation` and `processor` files."""
        return self in (Task.SPEECH_SEQ2SEQ, Task.SPEECH_TRANSDUCE)

    @property
    def is_seq2seq(self) -> bool:
        return self in (Task.SEQ2SEQ, Task.SPEECH_SEQ2SEQ)
