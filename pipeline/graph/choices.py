"""Which precision and implementation the config asks for, op by op."""

import fnmatch
import re
from collections import defaultdict

from pipeline.config.blocks import FlatOp
from pipeline.config.load import Config
from pipeline.config.schema import Choice
from pipeline.errors import Problem, suggest


class Choices:
    """The most specific wins: the op's own key, then `overrides`, then the blocks around it, then the model's."""

    def __init__(self, config: Config, problems: list[Problem]) -> None:
        self.settings = config.settings
        self.matches: dict[str, list[Choice]] = defaultdict(list)
        names = {op.name: None for op in config.ops}
        # A pattern with more literal characters is more specific. Between equals, the later wins.
        ranked = sorted(enumerate(self.settings.overrides), key=lambda item: (_literals(item[1].match), item[0]))
        for index, override in reversed(ranked):
            matched = [override.match] if override.match in names else fnmatch.filter(names, override.match)
            for name in matched:
                self.matches[name].append(override)
            if not matched and not fnmatch.filter(config.broken, override.match):
                message = f"'{override.match}' matches no op; {suggest(override.match, names)}"
                problems.append(Problem(config.at("overrides", index, "match"), message))

    def of(self, op: FlatOp) -> tuple[str, str, frozenset[str]]:
        """The op's precision and implementation, and which of the two were set for it in particular."""
        levels = [op.entry, *self.matches.get(op.name, ()), op.inherited]
        precision = next((level.precision for level in levels if level.precision), None)
        impl = next((level.impl for level in levels if level.impl), None)
        pinned = frozenset(key for key, value in (("precision", precision), ("impl", impl)) if value)
        return precision or self.settings.precision, impl or self.settings.impl, pinned


def _literals(pattern: str) -> int:
    return len(re.sub(r"\*|\?|\[.*?\]", "", pattern))
