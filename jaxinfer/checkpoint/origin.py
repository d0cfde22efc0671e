"""What a checkpoint was converted from, and how."""

from msgspec import Struct


class Origin(Struct, frozen=True):
    source: str  # a hub id or an absolute path
    stamp: str  # of its files' sizes and times, which only converter 0 went by
    options: str  # a digest of all else that shapes a conversion
    converter: int = 0  # its version

    def supersedes(self, other: "Origin") -> bool:
        """Whether a later converter has read the same source in the same way."""
        is_same = (self.source, self.options) == (other.source, other.options)
        return is_same and self.converter > other.converter
