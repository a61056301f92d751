"""The one graph that both front ends make, the contract of its ops, and the rewriter that edits it.

Ops, passes and front ends import the graph's vocabulary from here: sizes, tensors, nodes, shape checks, kernels and
rewrite rules. `pipeline.ir.op` has `Op` itself, and the types and helpers that its methods are written with. Neither
imports ONNX, which only `emitter` and `export` do.
"""

# ruff: noqa: F401 (every import is a re-export)

from pipeline.base.dims import Dim, Shape, Size, SizeError, concrete, evaluate, names, volume
from pipeline.base.specs import Spec
from pipeline.ir.builder import Builder
from pipeline.ir.domain import Domain, ShapeError, Unsupported, dims_in, require, supported
from pipeline.ir.kernel import Arrays, Kernel, Operand, Packed, Typed
from pipeline.ir.network import Namer, Network, Node, WeightFiles
from pipeline.ir.rewriter import Match, Pattern, PatternMismatch, Rewriter, expect, rule
from pipeline.ir.strides import Strides, followed
from pipeline.ir.tensor import Depends, Tensor, literal, weight
from pipeline.ir.traits import SampleIndex, Selects, Traits
