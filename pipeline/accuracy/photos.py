"""Reads photos as network inputs, with the same pixels as the PIL transforms of torchvision and transformers."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pipeline.base.errors import InputError
from pipeline.base.specs import Spec
from pipeline.bundle.manifest import Preprocessing
from pipeline.config.schema import Images

Photo = Path | Image.Image
Options = Images | Preprocessing
MAX_RESIZED_PIXELS = 1 << 27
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


def _as_displayed(image: Image.Image, mode: str) -> Image.Image:
    """Returns the image upright, over white where it is transparent, and in this mode."""
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _open(photo: Photo, mode: str) -> Image.Image:
    try:
        with contextlib.nullcontext(photo) if isinstance(photo, Image.Image) else Image.open(photo) as image:
            return _as_displayed(image, mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {photo}: {getattr(error, 'strerror', None) or error}") from None


def _resized_size(image: Image.Image, height: int, width: int, options: Options) -> tuple[int, int]:
    """Returns the width and height before the crop, rounded down as in torchvision. They cover the input's."""
    side = options.resize or 0
    if options.fit == "squash":
        return max(width, side), max(height, side)
    scale = max(Fraction(height, image.height), Fraction(width, image.width), Fraction(side, min(image.size)))
    return int(image.width * scale), int(image.height * scale)


def read_pixels(
    photo: Photo, shape: tuple[int, ...], options: Options, random: np.random.Generator | None = None
) -> np.ndarray:
    """Returns a uint8 crop of shape [C, H, W]: the centre of the photo or, given `random`, a random part of it."""
    channels, height, width = shape
    image, method = _open(photo, "RGB" if channels == 3 else "L"), Image.Resampling[options.interpolation.upper()]
    wide, high = _resized_size(image, height, width, options)
    if random:
        zoom, across, down = random.uniform(1, 1.5), random.random(), random.random()
        box_width, box_height = image.width * width / wide / zoom, image.height * height / high / zoom
        left, top = across * (image.width - box_width), down * (image.height - box_height)
        image = image.resize((width, height), method, (left, top, left + box_width, top + box_height))
    elif wide * high > MAX_RESIZED_PIXELS:
        raise InputError(f"the image {photo} would be {wide:,} x {high:,} before it is cropped, which is too large")
    else:
        rounded = math.floor if options.crop_offset == "floor" else round
        left, top = rounded((wide - width) / 2), rounded((high - height) / 2)
        image = image.resize((wide, high), method).crop((left, top, left + width, top + height))
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def read_photo(
    photo: Photo, shape: tuple[int, ...], options: Options, random: np.random.Generator | None = None
) -> np.ndarray:
    """Returns the crop of `read_pixels`, normalised in float32."""
    mean, std = (np.array(values, np.float32)[:, None, None] for values in (options.mean, options.std))
    return (read_pixels(photo, shape, options, random).astype(np.float32) / 255 - mean) / std


def photo_row(
    photo: Photo, spec: Spec, shape: tuple[int, ...], image: Preprocessing, random: np.random.Generator | None = None
) -> np.ndarray:
    """Returns a photo as one sample of an input, in `shape`. A uint8 input is normalised by the network itself."""
    read = read_photo if spec.floating else read_pixels
    if image.layout == "NCHW":
        return read(photo, shape, image, random)
    return read(photo, (shape[2], *shape[:2]), image, random).transpose(1, 2, 0)
