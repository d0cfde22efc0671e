"""Mistakes that a user can mend. Their messages are shown as they are, with no traceback."""


class Error(Exception):
    """The base of every error that jaxinfer raises on purpose."""

    index: int | None = None  # of the prompt that it is about, in a batch


class ConfigError(Error):
    """A setting is unknown, out of range, or cannot be honoured on this machine."""


class ModelError(Error):
    """A model is missing, damaged or unsupported."""


class OutOfReach(ModelError):
    """A model's files cannot be fetched, read or written here and now, whatever they hold."""


class RequestError(Error):
    """A request cannot be served as it stands."""


class ContextLengthError(RequestError):
    """A prompt is too long. One that was too long to encode has at least `tokens`."""

    def __init__(self, message: str, tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.limit = max(tokens, limit + 1), limit


class MediaError(RequestError):
    """An image, a video or a sound cannot be used."""

    def __init__(self, message: str, code: str = "invalid_media") -> None:
        super().__init__(message)
        self.code = code


class ParseError(Error):
    """A reply cannot be read as the object that was asked for."""


class ResourceError(Error):
    """The process has run out of memory, open files or threads."""


class EngineError(Error):
    """A request failed while it ran."""


class EngineStopped(EngineError):
    """The model has been closed, or has failed for good."""
