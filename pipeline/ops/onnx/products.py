"""The ONNX ops that multiply matrices. Each is read as `matmul` or `linear`, and the ops around it."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.ir import Builder, Domain, Node, Shape, Size, Tensor, literal, require, supported, volume
from pipeline.ir.op import OpContext
from pipeline.ops.linear import linear_operands
from pipeline.ops.onnx.base import KeepsDtype, OnnxOp, Steps
from pipeline.ops.onnx.elementwise import stretched


class Product(OnnxOp):
    gemm = mixing_shows = True

    def flops(self, context: OpContext) -> Size:
        depth = context.operands["x0"].shape[0 if self.attrs.get("transA") else -1]
        return 2 * volume(context.results[0].shape) * depth


class Gemm(KeepsDtype, Product):
    """From opset 29 on, A may have any rank."""

    kinds = "Gemm"

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        x, y = node.x.shape, node.y.shape
        require(x and len(y) == 2, f"Gemm cannot multiply {list(x)} by {list(y)}", "inputs")
        require(len({spec.dtype for spec in node.specs.values()}) == 1, "Gemm's operands differ in type", "inputs")
        *rows, depth = (*x[:-2], *x[-2:][::-1]) if self.attrs.get("transA") else x
        other, columns = y[::-1] if self.attrs.get("transB") else y
        domain.equal(depth, other, f"the inner sizes of {list(x)} and {list(y)} differ", "inputs")
        shape = (*rows, columns)
        if added := node.operand(2):
            fits = domain.same_shape(stretched([shape, added.shape], domain), shape)
            require(fits, f"C is {added.spec}, which does not broadcast to {list(shape)}", "inputs")
        return [shape]

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        """Keeps a Gemm that is a linear layer, or that the file has quantised. Any other becomes a MatMul and a sum."""
        (spec,) = self.results(node, builder.domain, count)
        makers = [maker for tensor in node.inputs.values() if (maker := builder.producers.get(tensor))]
        quantized = any(maker.op.quantizes(maker) for maker in makers)
        if spec.rank == 2 and (quantized or linear_operands(replace(node, outputs=(Tensor("", spec),)))):
            return builder.add(node)
        steps = Steps(builder, node)

        def transposed(x: Tensor, key: str) -> Tensor:
            *outer, row, column = range(max(x.spec.rank, 2))
            return steps("Transpose", x, perm=[*outer, column, row]) if node.attr(key) and x.spec.rank > 1 else x

        def scaled(x: Tensor, key: str) -> Tensor:
            factor = node.attr(key, 1.0)
            supported(spec.floating or factor % 1 == 0, f"a Gemm of integers needs a whole {key}, but it is {factor}")
            return x if factor == 1 else steps("Mul", x, literal(factor, spec.dtype))

        x, y, added = transposed(node.x, "transA"), transposed(node.y, "transB"), node.operand(2)
        if abs(node.attr("alpha", 1)) < 1:  # before the sum can overflow
            product = steps("MatMul", x, scaled(y, "alpha"))
        else:
            product = scaled(steps("MatMul", x, y), "alpha")
        return [steps("Add", product, scaled(added, "beta")) if added and node.attr("beta", 1) else product]


class MatMulInteger(Product):
    kinds = "MatMulInteger"

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        x, y = node.x.shape, node.y.shape
        domain.equal(x[-1], y[-2:][0], f"the inner sizes of {list(x)} and {list(y)} differ", "inputs")
        return [(*stretched([x[:-2], y[:-2]], domain), *x[-2:-1], *y[1:][-1:])]


class MatMul(MatMulInteger):
    kinds = "MatMul"

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        """Makes matrices of vectors. Neither cuBLASLt nor TensorRT multiplies wide integers, so those are summed."""
        x, y, steps = node.x, node.y, Steps(builder, node)
        if (x.constant and y.constant) or (x.spec.floating and min(x.spec.rank, y.spec.rank) >= 2):
            return builder.add(node, count)
        (spec,) = self.results(node, builder.domain, count)
        x = steps.reshape(x, 1, *x.shape) if x.spec.rank == 1 else x
        y = steps.reshape(y, *y.shape, 1) if y.spec.rank == 1 else y
        if spec.floating:
            return [steps.reshape(steps("MatMul", x, y), *spec.shape)]
        terms = steps("Mul", steps.reshape(x, *x.shape, 1), steps.reshape(y, *y.shape[:-2], 1, *y.shape[-2:]))
        return [steps.reshape(steps("ReduceSum", terms, literal([-2]), keepdims=0), *spec.shape)]
