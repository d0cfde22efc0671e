"""Pixtral's image processor. A picture keeps its size if it may, and a token ends each row."""

import numpy as np
from PIL import Image

from jaxinfer.models.pixtral import PixtralConfig
from jaxinfer.multimodal.images import patches_of
from jaxinfer.multimodal.inputs import Frame
from jaxinfer.multimodal.processor import MediaProcessor, PlaceholderRun, ProcessedMedia


class PixtralProcessor(MediaProcessor):
    config: PixtralConfig
    kinds = ("image",)

    @property
    def tokens(self) -> dict[str, str]:
        return {"image": "[IMG]", "break": "[IMG_BREAK]", "end": "[IMG_END]"}

    def image(self, image: Image.Image) -> ProcessedMedia:
        c, side = self.config, self.config.patch_size * self.config.spatial_merge_size
        for longest in range(c.longest_edge, 0, -side):
            ratio = max(1, max(image.size) / longest)
            columns, rows = (max(1, -(-int(size / ratio) // side)) for size in image.size)
            if rows * columns <= self.most_tokens and rows * (columns + 1) <= self.room:
                break
        resized = image.resize((columns * side, rows * side), Image.Resampling.BICUBIC)
        patches = patches_of(resized, c.patch_size, c.spatial_merge_size)
        frame = Frame(b"", "vision", patches, (rows, columns), rows * columns)
        runs = [PlaceholderRun.plain(0, its) for its in np.arange(frame.tokens).reshape(rows, -1)]
        return ProcessedMedia([frame], "{break}".join(["{image}"] * rows) + "{end}", runs)
