"""Reads the outputs of the user's own framework, which `verify.data` may hold beside the inputs."""

import difflib
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from pipeline.accuracy.samples import checked_values, pick_rows
from pipeline.base.arrays import NpzFile
from pipeline.base.errors import InputError
from pipeline.bundle.signature import Signature
from pipeline.ir import Arrays, Network, concrete, evaluate


class Recorded:
    """Supplies the samples as they were saved, never cut or rolled, because only then do the outputs belong to them."""

    def __init__(self, archive: NpzFile, network: Network) -> None:
        """Checks the arrays' types and shapes, and reads none of them yet. Raises InputError."""
        self.archive, self.network, signature = archive, network, network.signature
        headers = archive.headers()
        self.dtypes = {name: headers[name][0] for name in signature.results if name in headers}
        """The type in which each recorded output is stored."""
        for name in headers.keys() - network.inputs.keys() - network.outputs.keys():
            if near := difflib.get_close_matches(name, network.outputs.keys() - headers.keys(), 1, cutoff=0.85):
                raise InputError(f"{archive.path} has an array '{name}'; rename it to '{near[0]}' if it is that output")
        if not self.dtypes:
            return
        self._specs = {**network.inputs, **{name: network.outputs[name] for name in self.dtypes}}
        shapes = {name: headers[name][1] for name in self._specs}
        self._rows, self._size, self._split = 0, 0, list[str]()
        try:
            self.dims = signature.match([shapes[name] for name in network.inputs])[0]
        except InputError as error:
            self.dims, shapes = self._in_batches(shapes, signature, error)
        for name, dtype in self.dtypes.items():
            spec = network.outputs[name]
            if not self._fits(name, shapes[name]):
                found = f"'{name}' in {archive.path} is {list(headers[name][1])}"
                raise InputError(f"{found}, which is not the output {spec} for the inputs beside it")
            if dtype.kind not in ("fV" if spec.floating else "iub"):
                raise InputError(f"'{name}' in {archive.path} is {dtype}, but the output is {spec.dtype}")

    def _fits(self, name: str, shape: tuple[int, ...]) -> bool:
        """Tells whether an output can have this shape. A length that depends on data may be below its bound."""
        padded = self.network.outputs[name].shape
        axes = zip(shape, concrete(padded, self.dims), padded, self.network.trimmed.get(name, padded), strict=False)
        fitting = (found == bound if size == true else found <= bound for found, bound, size, true in axes)
        return len(shape) == len(padded) and all(fitting)

    def _in_batches(
        self, shapes: Mapping[str, tuple[int, ...]], signature: Signature, cause: InputError
    ) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
        """Finds a batch size that the engine takes, and returns the dims and the shapes of one batch."""
        first = next(iter(self._specs))
        leading = self._specs[first].shape[:1]
        self._split = [name for name, spec in self._specs.items() if spec.shape[:1] == leading]
        if leading and self.dtypes.keys() <= {*self._split} and len({shapes[n][:1] for n in self._split}) == 1:
            self._rows = shapes[first][0]
            for case in self.network.domain.cases(["opt"]):
                self._size = evaluate(leading[0], case.dims)
                batch = {**shapes, **{name: (self._size, *shapes[name][1:]) for name in self._split}}
                try:
                    return signature.match([batch[name] for name in self.network.inputs])[0], batch
                except InputError as error:
                    cause = error
        raise InputError(
            f"{self.archive.path} holds outputs, so its inputs must run as they are, whole or in batches of rows "
            f"that all the arrays share, but {cause}"
        )

    def batches(self, max_samples: int) -> Iterator[tuple[Arrays, Arrays]]:
        """Yields inputs with their outputs. A last batch that is short is filled with repeats."""
        whole = {name: self.archive.read(name) for name in self._specs if name not in self._split}
        picked = pick_rows(self._rows, max_samples, np.random.default_rng(0))
        streams = {name: self.archive.rows(name, picked) for name in self._split}
        for _ in range(0, len(picked), self._size) if streams else [0]:
            arrays = dict(whole)
            for name, stream in streams.items():
                rows = np.stack(list(itertools.islice(stream, self._size)))
                arrays[name] = rows[np.arange(self._size) % len(rows)]
            inputs = {
                name: checked_values(arrays[name], spec, f"'{name}' in {self.archive.path}")
                for name, spec in self.network.inputs.items()
            }
            yield inputs, {n: arrays[n].astype(self.network.tensors[n].dtype, copy=False) for n in self.dtypes}
