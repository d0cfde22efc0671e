"""How a model on the Hugging Face Hub is named."""

import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from jaxinfer.errors import ModelError

_HOSTS = "huggingface.co", "www.huggingface.co", "hf.co"
_PAGE = (
    r"(?P<repository>[^/:?#]+/[^/:?#]+)"
    r"(:(?P<tag>[^?#]+)|/(tree|blob|resolve)/(?P<revision>[^/?#]+)(/(?P<path>[^?#]*))?)?"
    r"/?([?#](?P<query>.*))?"
)
_FILES = ".gguf", ".json", ".toml", ".onnx", ".safetensors", ".ninfer", ".bin", ".pt", ".pth"


def is_hub_id(name: str) -> bool:
    """Whether `name` is written like `owner/model`, perhaps with `@revision` and `:file`."""
    repository = re.split("[@:]", name)[0]
    is_written_so = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repository)
    return bool(is_written_so and not repository.lower().endswith(_FILES))


def from_url(name: str) -> str:
    """The id of a model's page, folder or file, with or without `https://`. Others stay."""
    mirror = os.environ.get("HF_ENDPOINT", "").rpartition("://")[2].rstrip("/")
    hosts = "|".join(map(re.escape, filter(None, [*_HOSTS, mirror])))
    if not (page := re.fullmatch(f"(?i:(https?://)?({hosts}))/{_PAGE}", name)):
        return name
    shown = re.search(r"\bshow_file_info=([^&#]+)", page["query"] or "")
    revision = unquote(page["revision"] or "main")
    path = unquote(page["tag"] or (shown[1] if shown else page["path"] or "")).strip("/")
    return page["repository"] + f"@{revision}" * (revision != "main") + f":{path}" * bool(path)


class HubId(NamedTuple):
    """`owner/model@revision:path`, of which the last two parts are optional."""

    repository: str
    revision: str | None
    path: PurePosixPath

    @staticmethod
    def parse(name: str) -> "HubId":
        pinned, _, path = name.partition(":")
        repository, _, revision = pinned.partition("@")
        if path.startswith("/") or ".." in PurePosixPath(path).parts:
            raise ModelError(f"{name} names a path outside its repository")
        return HubId(repository, revision or None, PurePosixPath(path))

    def name_of(self, path: PurePosixPath) -> str:
        """Of another file at the same revision."""
        return self.repository + f"@{self.revision}" * bool(self.revision) + f":{path}"

    @property
    def is_file(self) -> bool:
        return self.path.suffix.lower() in (*_FILES, ".ckpt", ".pkl", ".pickle")

    @property
    def folder(self) -> PurePosixPath:
        return self.path.parent if self.is_file else self.path
