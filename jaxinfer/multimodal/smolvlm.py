"""SmolVLM's image processor: a picture becomes a grid of squares, and then one square of it all."""

from itertools import product

import numpy as np
from PIL import Image

from jaxinfer.models.siglip import SiglipConfig
from jaxinfer.multimodal.images import patches_of
from jaxinfer.multimodal.inputs import Frame
from jaxinfer.multimodal.processor import MediaProcessor, PlaceholderRun, ProcessedMedia

_LONGEST = 4096  # pixels
_LABEL_TOKENS = 3  # for each square, at most


class SmolProcessor(MediaProcessor):
    config: SiglipConfig
    kinds = ("image",)

    @property
    def tokens(self) -> dict[str, str]:
        return {"around": "<fake_token_around_image>", "image": "<image>"}

    def image(self, image: Image.Image) -> ProcessedMedia:
        """If the context has no room for its grid, it gets a coarser one."""
        c, size, tokens = self.config, self.config.image_size, self.config.side**2
        for longest in [
            *range(min(c.longest_edge, _LONGEST), size, -size),
            min(c.longest_edge, size),
        ]:
            scaled = _scaled(image.size, longest)
            columns, rows = _grid(scaled, size) if c.do_image_splitting else (1, 1)
            if (rows * columns + 1) * (tokens + _LABEL_TOKENS) <= self.room:
                break
        whole = image.resize(scaled, c.resample).resize((columns * size, rows * size), c.resample)
        squares, text = [], ""
        for row, column in product(range(rows), range(columns)) if rows * columns > 1 else ():
            squares.append(
                whole.crop((column * size, row * size, (column + 1) * size, (row + 1) * size))
            )
            text += f"{{around}}<row_{row + 1}_col_{column + 1}>{{image}}" + "\n" * (
                column == columns - 1
            )
        text += "\n" * bool(squares) + "{around}<global-img>{image}{around}"
        squares.append(whole.resize((size, size), c.resample))
        frames = [
            Frame(b"", "vision", patches_of(its, c.patch_size), (), tokens) for its in squares
        ]
        runs = [PlaceholderRun.plain(n, np.arange(tokens)) for n in range(len(frames))]
        return ProcessedMedia(frames, text, runs)


def _scaled(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """The other side is made even. Here and below, the roundings are those of transformers."""
    ratio = size[0] / size[1]
    other = int(longest / ratio if ratio >= 1 else longest * ratio)
    other = max(1, other + other % 2)
    return (longest, other) if ratio >= 1 else (other, longest)


def _grid(size: tuple[int, int], side: int) -> tuple[int, int]:
    """Its columns and rows."""
    ratio, more = size[0] / size[1], -(-max(size) // side)
    fewer = max(1, -(-int(more * side / ratio if ratio >= 1 else more * side * ratio) // side))
    return (more, fewer) if ratio >= 1 else (fewer, more)
