"""Reading a folder of images in batches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from blrinfer.data.folders import list_files
from blrinfer.errors import BlrinferError
from blrinfer.models.examples import Example

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_BATCH_SIZE = 8


def list_images(folder: str, flag: str) -> list[Path]:
    return list_files(folder, _SUFFIXES, f"an image model needs a folder of images as {flag}")


def read_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise BlrinferError(f"cannot read the image {path}: {error}") from None


class ImageBatches(Sequence[Example]):
    """Batches of preprocessed images, each read from disk when it is indexed."""

    def __init__(self, paths: Sequence[Path], processor: Any) -> None:
        self._batches, self._processor = (
            [paths[n : n + _BATCH_SIZE] for n in range(0, len(paths), _BATCH_SIZE)],
            processor,
        )

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: Any) -> Any:
        return dict(self._processor([read_image(path) for path in self._batches[index]], return_tensors="pt"))
