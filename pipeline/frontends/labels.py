"""Reads a classifier's labels, and settles which output they name."""

from pathlib import Path
from typing import Any

from pipeline.base.errors import InputError, suggest
from pipeline.bundle.manifest import Classes
from pipeline.config.load import Config
from pipeline.frontends.yaml.hub import CONFIG_FILE, SCHEME, Hosted, read_json, read_text
from pipeline.ir import Network, Spec


def labels_in(card: dict[str, Any], source: object) -> list[str] | None:
    """Returns the labels in the config.json of transformers or timm, or None if it has none."""
    nested = card.get("pretrained_cfg")
    card = (nested if isinstance(nested, dict) else {}) | card
    names, descriptions = card.get("id2label") or card.get("label_names"), card.get("label_descriptions")
    if not names:
        return None
    if isinstance(names, dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if not (isinstance(names, list) and all(isinstance(name, str | int) for name in names)):
        raise InputError(f"the labels in {source} must be text, for each class from 0 on")
    described = descriptions if isinstance(descriptions, dict) else {}
    return [str(described.get(str(name), name)) for name in names]


def _read(path: Path) -> list[str]:
    if path.suffix.lower() == ".json":
        if (names := labels_in(read_json(path), path)) is None:
            raise InputError(f"{path} has no `id2label` or `label_names`")
        return names
    names = [line.strip() for line in read_text(path).rstrip().split("\n")]
    if "" in names:
        raise InputError(f"line {names.index('') + 1} of {path} is empty; give one label on each line")
    return names


def _names(config: Config, given: str | tuple[str, ...]) -> list[str]:
    if not isinstance(given, str):
        return list(given)
    if given.startswith(SCHEME):
        hosted = Hosted.parse(given)
        return _read(hosted.fetch([hosted.file or CONFIG_FILE]))
    return _read(config.file(given, "labels"))


def _class_count(spec: Spec) -> int | None:
    """Returns the number of classes, if the output can hold a score for each: `[rows, classes]`, then any 1s."""
    fits = spec.floating and spec.rank >= 2 and set(spec.shape[2:]) <= {1}
    return spec.shape[1] if fits and isinstance(spec.shape[1], int) else None


def _ends_in_probabilities(network: Network, output: str) -> bool:
    for node in reversed(network.nodes):
        if output in node.result_names:
            if not node.op.reshapes:
                return node.is_a("softmax", "sigmoid", "Softmax", "Sigmoid")
            output = node.x.name
    return False


def classes_of(config: Config, network: Network) -> Classes | None:
    """Returns how to read the network's output as classes, if it is a classifier. Raises InputError.

    Without `labels`, only a network whose one output is called `logits` is taken for one. Its classes go by number.
    """
    labels, results = config.settings.labels, network.signature.results
    counts = {name: count for name, spec in results.items() if (count := _class_count(spec))}
    if labels is None:
        if not list(results) == list(counts) == ["logits"]:
            return None
        output, names = "logits", None
    else:
        if labels.output and labels.output not in results:
            raise InputError(f"there is no output '{labels.output}'; {suggest(labels.output, results)}")
        names = _names(config, labels.names)
        considered = [labels.output] if labels.output else list(results)
        fitting = [name for name in considered if counts.get(name) == len(names)]
        if not fitting:
            shapes = ", ".join(f"'{name}' is {results[name]}" for name in considered)
            raise InputError(f"{len(names)} labels need a floating output of [rows, {len(names)}], but {shapes}")
        if len(fitting) > 1:
            raise InputError(f"the labels fit each of {', '.join(fitting)}; choose one with `labels.output`")
        (output,) = fitting
    if labels and labels.activation:
        return Classes(output, labels.activation, names)
    if _ends_in_probabilities(network, output):
        return Classes(output, "none", names)
    return Classes(output, "softmax" if counts[output] > 1 else "sigmoid", names)
