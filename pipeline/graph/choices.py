"""Which precision and implementation the config asks for, op by op."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from pipeline.config.load import Config
from pipeline.config.schema import Choice
from pipeline.errors import Problem, suggest


class Choices:
    """The most specific wins: the op's own key, then `overrides`, then the blocks around it, then the model's."""

    def __init__(self, config: Config, problems: list[Problem], *labels: Mapping[str, Sequence[str]]) -> None:
        """Each of `labels` maps what a pattern can match to the ops that it stands for. An earlier one wins."""
        self.settings = config.settings
        self.matches: dict[str, list[Choice]] = defaultdict(list)
        # A pattern with more literal characters is more specific. Between equals, the later wins.
        ranked = sorted(enumerate(self.settings.overrides), key=lambda item: (_literals(item[1].match), item[0]))
        unused = dict(ranked)
        for names in labels:
            for index, override in reversed(ranked):
                for label in [override.match] if override.match in names else fnmatch.filter(names, override.match):
                    unused.pop(index, None)
                    for name in names[label]:
                        self.matches[name].append(override)
        for index, override in unused.items():
            if not fnmatch.filter(config.broken, override.match):
                hint = suggest(override.match, [label for names in reversed(labels) for label in names])
                problems.append(
                    Problem(config.at("overrides", index, "match"), f"'{override.match}' matches no op; {hint}")
                )

    def of(
        self, name: str, own: Choice | None = None, inherited: Choice | None = None
    ) -> tuple[str, str, frozenset[str]]:
        """The op's precision and implementation, and which of the two were set for it in particular."""
        levels = [level for level in (own, *self.matches.get(name, ()), inherited) if level]
        precision = next((level.precision for level in levels if level.precision), None)
        impl = next((level.impl for level in levels if level.impl), None)
        pinned = frozenset(key for key, value in (("precision", precision), ("impl", impl)) if value)
        return precision or self.settings.precision, impl or self.settings.impl, pinned


def _literals(pattern: str) -> int:
    return len(re.sub(r"\*|\?|\[.*?\]", "", pattern))
