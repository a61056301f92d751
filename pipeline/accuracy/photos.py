"""Reads a folder of photos as network inputs."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pipeline.base.errors import InputError
from pipeline.config.schema import Images

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif", ".heic"}


def _files(folder: Path) -> Iterator[Path]:
    """Yields the files that are not hidden. It follows links to folders, and enters each folder once."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        fresh = (real := Path(parent).resolve()) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if fresh and not name.startswith("."))
        yield from (Path(parent, name) for name in files if fresh and not name.startswith("."))


def list_photos(folder: Path) -> list[Path]:
    """Returns the images in a folder and its subfolders, sorted, without the hidden ones."""
    photos = sorted(path for path in _files(folder) if path.suffix.lower() in SUFFIXES and path.is_file())
    if not photos:
        raise InputError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))})")
    return photos


def pick_photos(photos: Sequence[Path], limit: int, random: np.random.Generator) -> list[Path]:
    """Chooses up to `limit` photos, in order. Each folder, which is often a class, gives one before any gives two."""
    taken: Counter[Path] = Counter()
    rounds = {}
    for index in random.permutation(len(photos)):
        rounds[photos[index]] = taken[photos[index].parent]
        taken[photos[index].parent] += 1
    return sorted(sorted(rounds, key=rounds.__getitem__)[:limit])


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scales 16-bit, 32-bit or floating grey to 8 bits, which `convert` would clip. White is guessed from the range."""
    pixels = np.asarray(image, np.float64)
    low, high = pixels.min(), pixels.max()
    if image.mode.startswith("I;16"):
        white = 255 if high <= 255 else 65535
    elif image.mode == "F" and low >= -0.5 and high <= 1.5:  # resampling overshoots a little
        white = 1
    else:
        white = next((top for top in (255, 65535, 2**31 - 1) if low >= 0 and (high == 0 or top / 16 <= high <= top)), 0)
    if not white:
        raise ValueError(f"its values run from {low:g} to {high:g}, so white is not known. Scale them to 0..1")
    return Image.fromarray((pixels / white * 255).clip(0, 255).round().astype(np.uint8))


def _open(path: Path, mode: str) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode[0] in "IF":
                image = _eight_bit(image)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None


def read_photo(
    path: Path, shape: tuple[int, ...], options: Images, random: np.random.Generator | None = None
) -> np.ndarray:
    """Returns a normalised [C, H, W] crop: the centre of the photo or, given `random`, a random part of it."""
    channels, height, width = shape
    image = _open(path, "RGB" if channels == 3 else "L")
    scale = max(height / image.height, width / image.width, (options.resize or 0) / min(image.size))
    across, down = 0.5, 0.5
    if random:
        scale, across, down = scale * random.uniform(1, 1.5), random.random(), random.random()
    box_width, box_height = min(width / scale, image.width), min(height / scale, image.height)
    left, top = across * (image.width - box_width), down * (image.height - box_height)
    image = image.resize((width, height), Image.Resampling.BICUBIC, (left, top, left + box_width, top + box_height))
    pixels = np.asarray(image, np.float32).reshape(height, width, channels) / 255
    return ((pixels - np.array(options.mean, np.float32)) / np.array(options.std, np.float32)).transpose(2, 0, 1)
