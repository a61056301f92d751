import math
from typing import Annotated, Literal, NamedTuple

import ml_dtypes
import numpy as np
from pydantic import Field

from pipeline.base.dtypes import DTYPES, numpy_dtype
from pipeline.config.fields import Positive
from pipeline.ir import Domain, Kernel, Match, Node, Packed, Pattern, Rewriter, Size, Spec, require, rule, volume
from pipeline.ir.op import Emitter, Op, OpContext, Results, Specs, Value, Values, ranked
from pipeline.ops.cosine import unit_length
from pipeline.ops.window_attention import WindowAttention

MAX_HEAD_DIM = 128
LOWEST = float(np.finfo(np.float32).min)
PROJECTIONS = {"qkv": ("qkv",), "qk": ("qk", "v"), "kv": ("q", "kv"), "none": ("q", "k", "v")}
"""The slots that hold q, k and v, for each value of `joined`."""

Scale = Annotated[float, Field(ge=1e-30, le=1e30)]


@rule(Pattern(softmax="Softmax"), name="attention")
def _spelled_out(graph: Rewriter, match: Match) -> None:
    from pipeline.ops.attention_onnx import recognize  # it needs this module's class

    recognize(graph, match["softmax"])


class Part(NamedTuple):
    """Says where q, k or v lies among the channels of an operand."""

    slot: str
    offset: int
    heads: int
    depth: int


class Attention(Op):
    """Multi-head attention, `softmax(scale * q . k + mask + bias) . v`. The kernel never writes the scores to memory.

    q is `[B, queries, heads * D]`, k is `[B, keys, kv_heads * D]` and v is `[B, keys, kv_heads * E]`, as linear layers
    leave them. The result is `[B, queries, heads * E]`. D and E are at most 128.

    The mask and the bias broadcast to `[B, heads, queries, keys]`, so a padding mask is `[B, 1, 1, keys]`. A first axis
    that divides B repeats along the batch, as the mask of shifted windows does. A boolean mask is true where a query
    sees a key. A floating mask is added, like the bias.
    """

    op = "attention"
    inputs = ("q", "k", "v", "mask", "bias")
    weights = ("mask", "bias")
    optional = weights
    any_dtype = attends = True
    late_rules = (*WindowAttention.late_rules, _spelled_out)  # Swin's is a special case, so it goes first

    heads: Positive
    """The number of heads of q."""
    kv_heads: Positive | None = None
    """The number of heads of k and v, for grouped-query attention. It divides `heads`, which is the default."""
    joined: Literal["none", "qkv", "qk", "kv"] = "none"
    """Which of q, k and v are one input, side by side in its channels. With `qkv`, the mask is the second input."""
    scale: Scale | tuple[Scale, ...] | None = None
    """Multiplies q . k: one number, or one for each head. Defaults to 1 / sqrt(D)."""
    causal: bool = False
    """Whether query i sees only keys 0 to i."""
    cosine: bool = False
    """Whether each head of q and k is first divided by its L2 norm, as in SwinV2."""
    batch_first: bool = True
    """If false, q, k, v and the result are `[tokens, B, channels]`, as in PyTorch's `MultiheadAttention`."""
    masked_score: Annotated[float, Field(ge=LOWEST, lt=0)] | None = None
    """What is added to a score where a boolean mask is false. Defaults to minus infinity."""
    masked_rows: Literal["zero", "nan"] = "zero"
    """What a query gives if all its scores are minus infinity."""

    @property
    def _token_axis(self) -> int:
        return 1 if self.batch_first else 0

    def input_slots(self, count: int) -> tuple[str, ...]:
        return (*PROJECTIONS[self.joined], *self.weights)

    def parts(self, specs: Specs) -> list[Part]:
        """Returns where q, k and v lie. Raises ShapeError."""
        parts = []
        for slot in PROJECTIONS[self.joined]:
            counts = [self.heads if name == "q" else self.kv_heads or self.heads for name in slot]
            layout = "[B, tokens, channels]" if self.batch_first else "[tokens, B, channels]"
            channels, heads = ranked(specs[slot], layout, slot)[-1], " + ".join(map(str, counts))
            require(specs[slot].floating, f"{slot} must be floating, but is {specs[slot].dtype}", "inputs")
            require(isinstance(channels, int), f"the channels of {slot} {specs[slot]} must be fixed", "inputs")
            assert isinstance(channels, int)
            depth, rest = divmod(channels, sum(counts))
            message = f"{slot} {specs[slot]} has {channels} channels, which is not a multiple of {heads} heads"
            require(depth and not rest, message, "attrs", "heads")
            require(depth <= MAX_HEAD_DIM, f"a head has {depth} channels, but the limit is {MAX_HEAD_DIM}", "attrs")
            parts += [Part(slot, depth * sum(counts[:index]), count, depth) for index, count in enumerate(counts)]
        return parts

    def _scores(self, specs: Specs) -> tuple[Size, int, Size, Size]:
        """Returns the shape of the scores."""
        q, k, _ = (specs[part.slot].shape for part in self.parts(specs))
        return q[1 - self._token_axis], self.heads, q[self._token_axis], k[self._token_axis]

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        message = f"kv_heads {self.kv_heads} must divide heads {self.heads}"
        require(self.heads % (self.kv_heads or 1) == 0, message, "attrs", "kv_heads")
        if isinstance(self.scale, tuple):
            message = f"scale has {len(self.scale)} entries, for {self.heads} heads"
            require(len(self.scale) == self.heads, message, "attrs", "scale")
        (q, k, v), scores = self.parts(specs), self._scores(specs)
        require(q.depth == k.depth, f"a head of q has {q.depth} channels, but one of k has {k.depth}", "inputs")
        queries, keys, values = (specs[part.slot] for part in (q, k, v))
        domain.equal(keys.shape[1 - self._token_axis], scores[0], f"q {queries} and k {keys} differ in B", "inputs")
        for ours, theirs in zip(keys.shape[:2], values.shape[:2], strict=True):
            domain.equal(ours, theirs, f"k {keys} and v {values} may differ only in their channels", "inputs")
        for slot in [slot for slot in self.weights if slot in specs]:
            spec, kinds = specs[slot], "boolean or floating" if slot == "mask" else "floating"
            usable = spec.floating or (slot, spec.dtype) == ("mask", "bool")
            require(usable, f"the {slot} must be {kinds}, but is {spec.dtype}", "inputs")
            message = f"the {slot} {spec} does not broadcast to the scores {list(scores)}"
            require(spec.rank <= 4, message, "inputs")
            for size, whole in zip(spec.shape[::-1], scores[:0:-1], strict=False):
                if size != 1:
                    domain.equal(size, whole, message, "inputs")
            if spec.rank == 4 and not domain.same(spec.shape[0], scores[0]):
                domain.quotient(scores[0], spec.shape[0], message, "inputs")
        return [queries.shaped(*queries.shape[:2], self.heads * v.depth)]

    def mixed_axes(self, node: Node, slot: str) -> list[int]:
        rank = node.inputs[slot].spec.rank
        return list(range(max(rank - 3, 0), rank)) if slot in self.weights else [self._token_axis, 2]

    def _scales(self, specs: Specs) -> np.ndarray:
        return np.full(self.heads, self.scale or self.parts(specs)[0].depth ** -0.5, np.float32)

    def _heads(self, g: Emitter, operands: Values, part: Part, normalized: bool) -> Value:
        """Returns q, k or v as `[B, heads, tokens, depth]`."""
        x, (*outer, channels) = operands[part.slot], g.context.operands[part.slot].shape
        if (width := part.heads * part.depth) != channels:
            x = g.Slice(x, g.size(part.offset), g.size(part.offset + width), g.size(2))
        if part.heads != self.heads:
            x = g.reshape(x, *outer, part.heads, 1, part.depth)
            x = g.Expand(x, g.sizes([*outer, part.heads, self.heads // part.heads, part.depth]))
        x = g.reshape(x, *outer, self.heads, part.depth)
        x = unit_length(g, x) if normalized else x
        return g.Transpose(x, perm=[1 - self._token_axis, 2, self._token_axis, 3])

    def _with_term(self, g: Emitter, scores: Value, term: Value, spec: Spec) -> Value:
        shape = self._scores(g.context.operands)
        if not spec.floating:
            lowest = float(ml_dtypes.finfo(numpy_dtype(g.context.dtype)).min)
            masked = max(self.masked_score, lowest) if self.masked_score else -math.inf
            term = g.Where(term, g.scalar(0), g.scalar(masked))
        if spec.rank < 4 or spec.shape[0] in (1, shape[0]):
            return g.Add(scores, term)
        return g.reshape(g.Add(g.reshape(scores, -1, spec.shape[0], *shape[1:]), term), *shape)

    def define(self, g: Emitter, operands: Values) -> Results:
        specs = g.context.operands
        parts, (_, _, queries, keys), scales = self.parts(specs), self._scores(specs), self._scales(specs)
        q, k, v = (self._heads(g, operands, part, self.cosine and index < 2) for index, part in enumerate(parts))
        scale = g.constant(scales[:, None, None] if isinstance(self.scale, tuple) else scales[0], g.context.dtype)
        scores = g.MatMul(g.Mul(q, scale), g.Transpose(k, perm=[0, 1, 3, 2]))
        terms = [slot for slot in ("bias", "mask") if slot in operands]
        for slot in terms:
            scores = self._with_term(g, scores, operands[slot], specs[slot])
        if self.causal:
            visible = g.LessOrEqual(g.arange(keys), g.reshape(g.arange(queries), queries, 1))
            scores = g.Add(scores, g.Where(visible, g.scalar(0), g.scalar(-math.inf)))
        weights = g.Softmax(scores, axis=-1)
        if terms and self.masked_rows == "zero":
            weights = g.Where(g.IsNaN(weights), g.scalar(0), weights)
        mixed = g.Transpose(g.MatMul(weights, v), perm=[0, 2, 1, 3] if self.batch_first else [2, 0, 1, 3])
        return [g.reshape(mixed, *g.context.results[0].shape)]

    def kernel(self, context: OpContext) -> Kernel:
        specs = context.operands
        q, k, v = self.parts(specs)
        constants = {"T": context.cpp, "kHeadDim": q.depth, "kValueDim": v.depth, "kCosine": self.cosine}
        for slot in self.weights:
            spec = specs.get(slot)
            constants[slot.title()] = DTYPES[spec.dtype].cpp if spec else "void"
            *_, queries, keys = (1, 1, *(spec.shape if spec else ()))
            constants |= {f"k{slot.title()}PerQuery": queries != 1, f"k{slot.title()}PerKey": keys != 1}
        attrs = {
            "heads": self.heads,
            "group": self.heads // k.heads,
            "k_offset": k.offset,
            "v_offset": v.offset,
            "masked_score": float(self.masked_score or -math.inf),
            "batch_first": self.batch_first,
            "causal": self.causal,
            "zero_masked_rows": self.masked_rows == "zero",
        }
        scales = Packed("float32", lambda _: self._scales(specs))
        operands = {"q": q.slot, "k": k.slot, "v": v.slot, "mask": "mask", "bias": "bias"}
        has_tma = context.dtype != "float32" and q.depth % 8 == v.depth % 8 == 0
        return Kernel("attention", constants, attrs, {**operands, "scales": scales}, ("cutlass",) if has_tma else ())

    def flops(self, context: OpContext) -> Size:
        q, _, v = self.parts(context.operands)
        count = volume(self._scores(context.operands)) * (q.depth + v.depth)
        return count if self.causal else 2 * count
