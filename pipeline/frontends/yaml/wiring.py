"""Connects a config's ops by tensor name, and puts them in an order that can run."""

import heapq
from collections import defaultdict

from pipeline.base.errors import Problem, Where, suggest
from pipeline.config.blocks import FlatOp
from pipeline.config.load import Config

MAX_SUGGESTIONS = 30


class Wiring:
    def __init__(self, config: Config, problems: list[Problem]) -> None:
        self.config, self.problems = config, problems
        self.makers: dict[str, int] = {}
        defined = {name: config.at("inputs", name) for name in config.inputs}
        op_names: dict[str, Where] = {}
        for name, (_, where) in config.aliases.items():
            self._define(name, where, defined)
        for index, op in enumerate(config.ops):
            if self._define(op.name, op.at("name"), op_names):
                self.makers |= {name: index for name in op.outputs if self._define(name, op.at("outputs"), defined)}
        self.known = defined.keys() | config.broken
        self._resolved: dict[str, str | None] = {}
        self._public: dict[str, str] = {}
        self._name_outputs()

    def _define(self, name: str, where: Where, defined: dict[str, Where]) -> bool:
        if name in defined:
            self.problems.append(Problem(where, f"'{name}' is already defined at {defined[name]}"))
            return False
        defined[name] = where
        return True

    def _resolve(self, name: str, where: Where) -> str | None:
        """Returns the tensor that `name` stands for. If there is none, it records the mistake and returns None."""
        chain: dict[str, None] = {}
        while name in self.config.aliases and name not in self._resolved and name not in chain:
            chain[name] = None
            name, where = self.config.aliases[name]
        found = self._resolved.get(name, name)
        if name in chain:
            self.problems.append(Problem(where, "a cycle: " + " -> ".join([*chain, name])))
            found = None
        elif name not in self.known:
            hint = suggest(name, sorted(self.known)) if len(self.problems) < MAX_SUGGESTIONS else "no op makes it"
            self.problems.append(Problem(where, f"unknown tensor '{name}'; {hint}"))
            found = None
        self._resolved |= dict.fromkeys(chain, found)
        return found

    def _name_outputs(self) -> None:
        for output, where in self.config.outputs:
            tensor = self._resolve(output.name, where)
            if tensor in self.config.inputs:
                self.problems.append(Problem(where, f"'{output.name}' is the input '{tensor}'; no op makes it"))
            elif tensor in self._public:
                self.problems.append(Problem(where, f"the output '{self._public[tensor]}' is already this tensor"))
            elif tensor:
                self._public[tensor] = output.name

    def public(self, tensor: str) -> str:
        """Returns the name that `outputs` uses for a tensor, or its own name if it is not an output."""
        return self._public.get(tensor, tensor)

    def ordered(self) -> list[tuple[FlatOp, list[str | None]]]:
        """Returns each op with its input tensors. As far as the data allows, the order is the config's."""
        ops = self.config.ops
        inputs = [[self._resolve(name, op.at("inputs", i)) for i, name in enumerate(op.inputs)] for op in ops]
        waits = [{self.makers[name] for name in names if name in self.makers} for names in inputs]
        users = defaultdict(list)
        for index, makers in enumerate(waits):
            for maker in makers:
                users[maker].append(index)
        ready = [index for index, makers in enumerate(waits) if not makers]
        order = []
        while ready:
            order.append(index := heapq.heappop(ready))
            for user in users[index]:
                waits[user].remove(index)
                if not waits[user]:
                    heapq.heappush(ready, user)
        stuck = [index for index, makers in enumerate(waits) if makers]
        self._report_cycles(stuck, waits)
        return [(ops[i], [name and self.public(name) for name in inputs[i]]) for i in order + stuck]

    def _report_cycles(self, stuck: list[int], waits: list[set[int]]) -> None:
        seen: set[int] = set()
        for index in stuck:
            path = []
            while index not in seen:
                seen.add(index)
                path.append(index)
                index = min(waits[index])
            if index in path:
                names = [self.config.ops[i].name for i in [*path[path.index(index) :], index]]
                self.problems.append(Problem(self.config.ops[index].at("inputs"), "a cycle: " + " needs ".join(names)))
