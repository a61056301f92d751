"""A folder of photos as network inputs."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pipeline.config.schema import Images
from pipeline.errors import InputError

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif", ".heic"}


def list_photos(folder: Path) -> list[Path]:
    """Subfolders included, hidden files left out."""
    found = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())
    photos = sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    if not photos:
        raise InputError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))})")
    return photos


def _open(path: Path, mode: str) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
                image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from None


def read_photo(
    path: Path, shape: tuple[int, ...], options: Images, random: np.random.Generator | None = None
) -> np.ndarray:
    """[C, H, W], normalised: the centre of the photo or, given `random`, a random part of it."""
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
