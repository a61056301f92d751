"""Generates the kernel of a region of ops that have formulas.

The source is a struct, `Formula`, which one of two entry points launches. plugin_src/ops/elementwise gives each thread
some elements of the results. plugin_src/ops/reduction gives each row to a team of threads. A few element-wise
ops can also become the epilogue of a hand-written kernel.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from textwrap import indent
from typing import Any

from pipeline.base.dims import Shape, Size, volume
from pipeline.base.dtypes import DTYPES
from pipeline.ir.domain import Domain
from pipeline.ir.formulas.index import Index, Position, flatten
from pipeline.ir.formulas.indexer import VectorLoop
from pipeline.ir.formulas.program import NAME
from pipeline.ir.formulas.tracer import Rows, Tracer, value_type
from pipeline.ir.kernel import Kernel
from pipeline.ir.network import Node
from pipeline.ir.rewriter import expect
from pipeline.ir.tensor import Tensor

MAX_STATEMENTS = 1500
MAX_REPEATS = 4
"""A fused element-wise op may be computed this many times for each element, which is cheaper than a trip to memory."""


def generate(nodes: Sequence[Node], results: Sequence[Tensor], slots: Mapping[Tensor, str], domain: Domain) -> Kernel:
    """Returns one kernel that computes `results`, which are all as large. `slots` names the operands from outside.

    Raises PatternMismatch if several nodes are better, or can only be, launched apart.
    """
    tensors = [tensor for node in nodes for tensor in node.tensors]
    width = 8 if any(DTYPES[tensor.spec.dtype].size <= 2 for tensor in tensors) else 4
    if rows := next(filter(None, (node.op.rows(node) for node in reversed(nodes))), None):
        layout = _layout(results[-1].shape, rows, domain)
        f = Tracer(nodes, domain, layout.count, width)
        method, constants = _row_method(f, results, layout), {"kReductions": f.reductions}
        source, attrs = "reduction", {"rows": layout.count, "length": rows.length, "neighbours": rows.neighbours}
    else:
        f = Tracer(nodes, domain, 1, width)
        method, constants = _element_method(f, results), {"kTogether": 1 if f.has_serial_loops else 4}
        source, attrs = "elementwise", {"count": volume(results[-1].shape)}
    if len(nodes) > 1:
        _expect_little_repetition(f, volume(results[-1].shape))
    small = all(domain.values(volume(tensor.shape)).max() < 2**31 for tensor in tensors)
    wide = f.has_lanes and not f.has_serial_loops  # a window's loop is long enough without a copy for each lane
    types: dict[str, Any] = {"Index": "uint32_t" if small else "uint64_t", "kWidth": width if wide else 1}
    return _with_struct(Kernel(source, types | constants, attrs), f, method, results, slots)


def generate_epilogue(nodes: Sequence[Node], given: Mapping[Tensor, str], domain: Domain, name: str) -> str:
    """Returns a struct of this name, whose `apply(value, residual)` computes the last of these element-wise nodes.

    `given` has an expression for each operand that is neither a number nor another node's result. With no nodes, the
    struct returns `value`.
    """
    f = Tracer(nodes, domain, 1, 1)
    for tensor, expression in given.items():
        f.bind(tensor, expression)
    body = f.program.body.render(f"return {f.read(nodes[-1].result) if nodes else 'value'};")
    numbers = [
        f"static constexpr {parameter.type} {constant} = {_literal(parameter.value)};"
        for constant, parameter in f.program.parameters.items()
    ]
    inside = "\n".join([*numbers, f"__device__ static float apply(float value, float residual) {body}"])
    return f'#include "elementwise/functions.cuh"\nstruct {name} {{\n{indent(inside, "  ")}\n}};'


def _literal(number: float) -> str:
    return repr(number).replace("inf", "INFINITY").replace("nan", "NAN")


def _layout(shape: Shape, rows: Rows, domain: Domain) -> Rows:
    """Returns how the elements of a result are shared among the teams: one for each, or a whole row."""
    if domain.same(volume(shape), rows.count):
        return Rows(shape, ())
    expect(domain.same(volume(shape), volume(rows.shape)), "its result has neither a row nor a value for each row")
    return rows


def _expect_little_repetition(f: Tracer, count: Size) -> None:
    expect(len(f.program) <= MAX_STATEMENTS, "its source would be too long")
    for node, evaluations in f.evaluations.items():
        own, costly = f.at_most(volume(node.result.shape)), node.op.windowed or node.op.rows(node)
        limit = own if costly else MAX_REPEATS * max(own, f.at_most(count))
        expect(evaluations <= limit, f"{node.name} would be computed too often")


def _results(
    f: Tracer, loop: VectorLoop, results: Sequence[Tensor], at: Position, shape: Shape, offset: Index
) -> tuple[str, str]:
    """Returns the statements that compute the results in each lane, and those that store them from `offset` on."""
    vectors, gathering = f.gathered(loop, [(value_type(result), f.read_as(result, at, shape)) for result in results])
    stores = []
    for result, vector in zip(results, vectors, strict=True):
        type = DTYPES[result.spec.dtype].cpp
        f.conditions[vector] = [pointer := f.program.parameter(f"{type}*", result)]
        stores.append(f"store_global({pointer} + {f.text(offset)}, convert<{type}>({vector}));")
    return gathering, " ".join(stores)


def _element_method(f: Tracer, results: Sequence[Tensor]) -> str:
    """Writes the method that computes N elements. It returns a function that stores them, so loads can go first."""
    shape = results[-1].shape
    with f.vector_loop(volume(shape), contiguous=True) as loop:
        at = f.unflatten(loop.index, shape)
        gathering, stores = _results(f, loop, results, at, shape, Index.variable(loop.first))
        body = loop.block.render(f"{gathering}\nreturn [=] {{ {stores} }};")
    body = f.program.body.render(f"return [&] {body}();")
    return f"template <int N>\n__device__ auto compute(Index {loop.first}) const {body}"


def _row_method(f: Tracer, results: Sequence[Tensor], layout: Rows) -> str:
    """Writes the method that a team runs for its row."""
    row = f.below(name := f.program.declare(f.program.body), layout.count)
    start = f.unflatten(row, [1 if axis in layout.axes else size for axis, size in enumerate(layout.shape)])
    contiguous = list(layout.axes) == list(range(len(layout.shape)))[len(layout.shape) - len(layout.axes) :]
    with f.vector_loop(layout.length, contiguous) as loop:
        at = layout.along(start, f.unflatten(loop.index, layout.row_shape))
        offset = row * layout.length + Index.variable(loop.first) if contiguous else flatten(at, layout.shape)
        body = loop.block.render("\n".join(_results(f, loop, results, at, layout.shape, offset)))
    writing = f"team.write<{loop.width}>({f.size(layout.length)}, [&](Index {loop.first}) {body});"
    return (
        f"template <int N>\n__device__ void compute(Index {name}, RowTeam& team) const {f.program.body.render(writing)}"
    )


def _with_struct(
    kernel: Kernel, f: Tracer, method: str, results: Sequence[Tensor], slots: Mapping[Tensor, str]
) -> Kernel:
    """Completes the kernel with the struct that holds `method`, and with the operands and attributes that it uses."""
    checked = dict.fromkeys(size for name in NAME.findall(method) for size in f.conditions.get(name, ()))
    names = dict.fromkeys([*NAME.findall(method), *checked])
    renamed = {name: f"v{number}" for number, name in enumerate(names)}
    outputs = {result: f"y{number}" for number, result in enumerate(results)}
    attrs, operands, members, values = dict(kernel.attrs), dict[str, str](), [], []
    for name, parameter in [(name, f.program.parameters[name]) for name in names if name in f.program.parameters]:
        members.append(f"{parameter.type} {name};")
        if not isinstance(parameter.value, Tensor):
            attrs[renamed[name]] = parameter.value
            values.append(f"as_parameter<{parameter.type}>(call.attrs.{name})")
            continue
        if not (tensor := outputs.get(parameter.value)):
            operands[tensor := f"x{len(operands)}"] = slots[parameter.value]
        values.append(f"static_cast<{parameter.type}>(call.{tensor}.data)")
    inside = [
        *members,
        f"static Formula of(const Call& call) {{ return {{{', '.join(values)}}}; }}",
        f"bool vectorizes() const {{ return all_aligned({', '.join(checked)}); }}",
        method,
    ]
    struct = NAME.sub(lambda name: renamed[name[0]], indent("\n".join(inside), "  "))
    code = f'#include "elementwise/formulas.cuh"\nstruct Formula {{\n{struct}\n}};'
    return replace(kernel, attrs=attrs, operands=operands, results=tuple(outputs.values()), code=code)
