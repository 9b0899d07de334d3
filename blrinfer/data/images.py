"""Reading a folder of images in batches."""

import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blrinfer.data.folders import list_files
from blrinfer.errors import BlrinferError
from blrinfer.models.examples import Example

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_BATCH_SIZE = 8
_LEAST_AREA = 0.25  # of an image, that a crop covers


def list_images(folder: str, flag: str) -> list[Path]:
    return list_files(folder, _SUFFIXES, f"an image model needs a folder of images as {flag}")


def read_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise BlrinferError(f"cannot read the image {path}: {error}") from None


def _crop(image: Any, size: tuple[int, int], draw: random.Random) -> Any:
    """Return a random part of the image at that size, mirrored half of the time."""
    from PIL import ImageOps

    area, aspect = draw.uniform(_LEAST_AREA, 1), (4 / 3) ** draw.uniform(-1, 1)
    width, height = image.width * min(1, math.sqrt(area * aspect)), image.height * min(1, math.sqrt(area / aspect))
    left, top = draw.uniform(0, image.width - width), draw.uniform(0, image.height - height)
    part = image.resize(size, box=(left, top, min(image.width, left + width), min(image.height, top + height)))
    return ImageOps.mirror(part) if draw.random() < 0.5 else part


def _view(paths: Sequence[Path], number: int, seed: int) -> Any:
    """Return the image of that number, or beyond the last a random crop of one.

    Half of the crops are partly covered by another image, as in CutMix (Yun et al., 2019, arXiv:1905.04899). A model
    is unsure of those, so they show more of its classes.
    """
    image, draw = read_image(paths[number % len(paths)]), random.Random(f"{seed} {number}")
    if number < len(paths):
        return image
    image = _crop(image, image.size, draw)
    if draw.random() < 0.5:
        width, height = (math.ceil(side * draw.uniform(0.4, 0.9)) for side in image.size)
        place = draw.randint(0, image.width - width), draw.randint(0, image.height - height)
        image.paste(_crop(read_image(draw.choice(paths)), (width, height), draw), place)
    return image


class ImageBatches(Sequence[Example]):
    """Batches of preprocessed images, each read from disk when it is indexed. Random crops fill up to `count`."""

    def __init__(self, paths: Sequence[Path], processor: Any, count: int = 0, seed: int = 0) -> None:
        self._paths, self._processor, self._seed, numbers = paths, processor, seed, range(max(count, len(paths)))
        self._batches = [numbers[start : start + _BATCH_SIZE] for start in numbers[::_BATCH_SIZE]]

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        images = [_view(self._paths, number, self._seed) for number in self._batches[index]]
        return dict(self._processor(images, return_tensors="pt"))
