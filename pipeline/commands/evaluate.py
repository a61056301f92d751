"""Runs a config's reference, or a bundle, on arrays or on photos."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from pipeline.accuracy.photos import Photo, list_photos, photo_row
from pipeline.base.arrays import read_npy, read_npz
from pipeline.base.dims import concrete
from pipeline.base.dtypes import numpy_dtype
from pipeline.base.errors import InputError
from pipeline.bundle.bundle import Bundle
from pipeline.bundle.manifest import Classes, Manifest, Preprocessing
from pipeline.bundle.signature import Signature
from pipeline.commands.predictions import Prediction, top_classes
from pipeline.runtime.engine import Engine, load

Arrays = Mapping[str, np.ndarray]
Runner = Callable[..., Arrays]
Photos = str | Path | Image.Image | Iterable[str | Path | Image.Image]


@dataclass(frozen=True)
class Model:
    """A network that can be run, with what its config says about photos and labels."""

    signature: Signature
    preprocessing: Preprocessing | None
    classes: Classes | None
    runner: Callable[[], Runner]
    """Returns what runs the network. It is called only once the inputs are known to fit."""
    stand_ins: Mapping[str, Sequence[str]]
    """For the dtype of an input, the other dtypes that are converted to it."""

    @classmethod
    def of_config(cls, config: str | Path, overrides: Mapping[str, Any] | None = None) -> Self:
        """Returns the float32 reference, on the CPU. Floating inputs may be of any floating type."""
        from pipeline.accuracy.reference import reference_of
        from pipeline.commands.onnx_defaults import with_defaults
        from pipeline.passes.precision import float32_reference
        from pipeline.stages.validate import validate

        validated = validate(config, with_defaults(config, overrides))
        network = float32_reference(validated.network)
        for node in network.nodes:
            if not node.op.has_reference:
                raise InputError(f"op {node.name} has no reference; add one to the declaration of {node.op.op}")
        runner = functools.cache(lambda: reference_of(network)[0])
        stand_ins = {"float32": ("float64", "float16", "bfloat16")}
        return cls(network.signature, validated.preprocessing, validated.classes, runner, stand_ins)

    @classmethod
    def of_manifest(cls, manifest: Manifest, runner: Callable[[], Runner]) -> Self:
        """Returns a built engine. A bfloat16 input may be given as float32, as NumPy's files have no bfloat16."""
        return cls(manifest, manifest.preprocessing, manifest.classes, runner, {"bfloat16": ("float32",)})

    @classmethod
    def of_bundle(cls, path: Path) -> Self:
        """Returns a bundle's engine, on the GPU."""
        return cls.of_manifest(Bundle.open(path).manifest, functools.cache(lambda: load(path)))

    def on_arrays(self, inputs: Arrays) -> dict[str, np.ndarray]:
        self.signature.check_names(inputs)
        arrays = {}
        for name, spec in self.signature.inputs.items():
            array = np.asarray(inputs[name])
            stands_in = array.dtype.name in self.stand_ins.get(spec.dtype, ())
            arrays[name] = array.astype(numpy_dtype(spec.dtype)) if stands_in else array
            self.signature.check_dtype(name, arrays[name].dtype.name)
        self.signature.match([array.shape for array in arrays.values()])
        return dict(self.runner()(**arrays))

    def on_photos(self, photos: Sequence[Photo]) -> dict[str, np.ndarray]:
        """Returns the outputs for these photos, which are cropped to the input's opt size.

        If every output has a row for each photo, any number of them is run, in batches. Otherwise they are one batch.
        """
        if (image := self.preprocessing) is None:
            raise InputError(
                "this model takes no photos, or its config does not say how to prepare them. "
                "Set `images` in the config, with the resize, mean and std that the model was trained with"
            )
        if others := [name for name in self.signature.inputs if name != image.input]:
            raise InputError(f"photos fill only '{image.input}'; give it with '{others[0]}' in an .npz file")
        spec, profile = self.signature.inputs[image.input], self.signature.profiles[0]
        size, *shape = concrete(spec.shape, {name: span["opt"] for name, span in profile.items()})

        def run(batch: Sequence[Photo], count: int) -> dict[str, np.ndarray]:
            rows = np.stack([photo_row(photo, spec, tuple(shape), image) for photo in batch])
            filled = rows[np.arange(count) % len(rows)].astype(numpy_dtype(spec.dtype), copy=False)
            return self.on_arrays({image.input: filled})

        if self.signature.trimmed or any(out.shape[:1] != spec.shape[:1] for out in self.signature.outputs.values()):
            return run(photos, len(photos))
        parts = []
        for start in range(0, len(photos), size):
            batch = photos[start : start + size]
            outputs = run(batch, self._smallest_batch(len(batch), size, tuple(shape)))
            parts.append({name: array[: len(batch)] for name, array in outputs.items()})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _smallest_batch(self, least: int, usual: int, shape: tuple[int, ...]) -> int:
        """Returns the smallest batch size from `least` on that the engine takes. It takes `usual`."""
        for size in range(least, usual):
            with contextlib.suppress(InputError):
                self.signature.match([(size, *shape)])
                return size
        return usual

    def on_files(self, paths: Sequence[Path]) -> tuple[dict[str, np.ndarray], list[Photo]]:
        """Runs one .npz or .npy file, or photos and folders of them. Returns the outputs, and the photos in order."""
        suffixes = [path.suffix.lower() for path in paths]
        if suffixes == [".npz"]:
            return self.on_arrays(read_npz(paths[0])), []
        if suffixes == [".npy"]:
            name, *others = self.signature.inputs
            if others:
                raise InputError(f"an .npy file is one array; give {', '.join([name, *others])} in an .npz file")
            return self.on_arrays({name: read_npy(paths[0])}), []
        if {".npz", ".npy"} & {*suffixes}:
            raise InputError("an .npz or .npy file must be the only --input")
        photos = gathered(paths)
        return self.on_photos(photos), photos


def gathered(photos: Photos) -> list[Photo]:
    """Returns the photos as a list, with the contents of each folder in its place."""
    found: list[Photo] = []
    for photo in [photos] if isinstance(photos, str | os.PathLike | Image.Image) else photos:
        if isinstance(photo, Image.Image):
            found.append(photo)
        elif isinstance(photo, str | os.PathLike):
            found += list_photos(Path(photo)) if Path(photo).is_dir() else [Path(photo)]
        else:
            raise InputError(f"a photo is a path or a PIL image, but found {type(photo).__name__}")
    if not found:
        raise InputError("there are no photos")
    return found


def classify(
    source: str | Path | Bundle | Engine, photos: Photos, top: int, run: Runner | None
) -> list[list[Prediction]]:
    if isinstance(source, Engine):
        model = Model.of_manifest(source.manifest, lambda: source)
    else:
        model = Model.of_bundle(Path(source)) if Path(source).is_dir() else Model.of_config(Path(source))
    if model.classes is None:
        raise InputError("this model is not known to be a classifier; set `labels` in its config")
    if top < 1:
        raise InputError(f"top must be at least 1, but is {top}")
    runner = replace(model, runner=lambda: run) if run else model
    return top_classes(model.classes, runner.on_photos(gathered(photos)), top)
