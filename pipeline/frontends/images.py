"""Finds a network's image input, and turns it into uint8 pixels with their channels last if the config asks."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pipeline.base.dtypes import DTYPES
from pipeline.base.errors import InputError
from pipeline.bundle.manifest import Preprocessing
from pipeline.config.load import Config
from pipeline.config.schema import Images, Input
from pipeline.ir import Namer, Network, Node, Spec, Tensor, concrete, literal
from pipeline.ops.normalize_image import NormalizeImage
from pipeline.ops.onnx.base import onnx_node


def _channel_axis(spec: Spec, options: Images) -> int | None:
    """Returns the axis that holds the colours, if the input can take photos."""
    if spec.rank != 4 or not (spec.floating or spec.dtype == "uint8"):
        return None
    axes = (3, 1) if options.uint8 and not spec.floating else (1, 3)
    return next((axis for axis in axes if spec.shape[axis] in (1, 3)), None)


def preprocessing_for(inputs: Mapping[str, Spec], options: Images) -> Preprocessing:
    """Returns how photos become the one input that can take them. Raises InputError if there is no such input."""
    images = {name: axis for name, spec in inputs.items() if (axis := _channel_axis(spec, options))}
    if len(images) > 1:  # the others may be masks
        images = {name: axis for name, axis in images.items() if inputs[name].floating}
    if len(images) != 1:
        layouts = "[N, C, H, W] or [N, H, W, C], where C is 1 or 3"
        raise InputError(f"photos need exactly one floating or uint8 input of {layouts}, but there are {len(images)}")
    ((name, axis),) = images.items()
    channels = inputs[name].shape[axis]
    if not {len(options.mean), len(options.std)} <= {1, channels}:
        raise InputError(f"images.mean and images.std need one value, or one for each channel; '{name}' has {channels}")
    return Preprocessing(name, "NCHW" if axis == 1 else "NHWC", **options.model_dump(exclude={"uint8"}))


def with_uint8_input(config: Config, network: Network) -> tuple[Config, Network]:
    """Makes the image input uint8 `[N, H, W, C]`, and starts the network with its normalisation. Raises InputError."""
    image = preprocessing_for(network.inputs, config.settings.images)
    name, old = image.input, network.inputs[image.input]
    if not old.floating:
        raise InputError(f"the input '{name}' is uint8 already, so the network normalises it itself")
    if not {"mean", "std"} & config.settings.images.model_fields_set:
        raise InputError("the engine will normalise the pixels, so set images.mean and images.std. 0 and 1 give 0..1")
    channels_first = image.layout == "NCHW"
    new = Spec("uint8", tuple(old.shape[axis] for axis in (0, 2, 3, 1)) if channels_first else old.shape)
    inputs = {**network.inputs, name: new}
    if len([spec for spec in inputs.values() if _channel_axis(spec, config.settings.images)]) > 1:
        raise InputError(f"another input than '{name}' is shaped like an image, so photos could go to either")

    fresh = Namer([*network.tensors, *(node.name for node in network.nodes)])
    pixels = Tensor(name, new)
    floats = Tensor(fresh(f"{name}.float"), new.typed("float32"))
    normalized = Tensor(fresh(f"{name}.normalized"), old.typed("float32"))
    mean, std = (np.broadcast_to(values, concrete(new.shape[3:], {})) for values in (image.mean, image.std))
    operands = {"x": floats, "scale": literal(1 / (255 * std), "float32"), "shift": literal(-mean / std, "float32")}
    op = NormalizeImage(channels_first=channels_first)
    normalize = Node(normalized.name, op, operands, (normalized,), lambda *_: config.at("images", "uint8"))
    cast = onnx_node(normalize, "Cast", [pixels], to=DTYPES["float32"].onnx)
    nodes = [replace(cast, name=floats.name, outputs=(floats,), remark=op.needs_float32), normalize]
    for node in network.nodes:
        slots = [slot for slot, tensor in node.inputs.items() if tensor.name == name and not tensor.known]
        nodes.append(replace(node, inputs={**node.inputs, **dict.fromkeys(slots, normalized)}) if slots else node)

    declared = Input.model_construct(dtype="uint8", shape=new.shape, range=(0, 255))
    network = replace(network, inputs=inputs, nodes=nodes)
    return replace(config, inputs={**config.inputs, name: declared}), network
