"""Matrix products."""

from devplace.autodiff.rules.common import expand_like, masked, rule, sum_to_shape
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step


@rule("Gemm")
def gemm(
    step: Step,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Gradients:
    def product(left: Value, flip_left: int, right: Value, flip_right: int) -> Value:
        return step.g.op("Gemm", left, right, transA=flip_left, transB=flip_right, alpha=alpha)

    dy = step.dy
    return [
        product(b, transB, dy, 1) if transA else product(dy, 0, b, 1 - transB),
        product(dy, 1, a, transA) if transB else product(a, 1 - transA, dy, 0),
        None if c is None else sum_to_shape(dy, c) * beta,
    ]


@rule("MatMul")
def matmul(step: Step, a: Value, b: Value) -> Gradients:
    left, right, dy = a, b, step.dy
    if a.known_shape is None and b.rank == 2:
        rows, dy = a.reshape([-1, b.dim(0)]), dy.reshape([-1, b.dim(1)])
        return [step.g.op("Gemm", dy, b, transB=1).reshape_like(a), step.g.op("Gemm", rows, dy, transA=1)]
    if b.rank == 1:
        right, dy = b.unsqueeze(1), dy.unsqueeze(dy.rank)
    if a.rank == 1:
        left, dy = a.unsqueeze(0), dy.unsqueeze(dy.rank - 1)
    da = db = None
    if step.needed[0] and b.rank == 2 and not step.needed[1]:
        # A transposed copy of a frozen weight would be kept for good.
        da = step.g.op("Gemm", dy.flatten(-1), b, transB=1).reshape_like(a)
    elif step.needed[0]:
        da = sum_to_shape(dy @ _swapped(right), left).reshape_like(a)
    if step.needed[1] and right.rank == 2:
        # One product over the whole batch, in place of one for each of its matrices and their sum.
        db = (_swapped(left.flatten(-1)) @ dy.flatten(-1)).reshape_like(b)
    elif step.needed[1]:
        db = sum_to_shape(_swapped(left) @ dy, right)
    return [da, db]


@rule("Einsum")
def einsum(step: Step, *operands: Value, equation: str) -> Gradients:
    terms, result = _subscripts(equation, operands)
    gradients = []
    for position, (operand, term) in enumerate(zip(operands, terms, strict=True)):
        given = [result, *terms[:position], *terms[position + 1 :]]
        kept = "".join(letter for letter in dict.fromkeys(term) if letter in "".join(given))
        others = [*operands[:position], *operands[position + 1 :]]
        product = step.g.op("Einsum", step.dy, *others, equation=f"{','.join(given)}->{kept}")
        repeats = [axis for axis, letter in enumerate(term) if term.index(letter) < axis]
        product = product.unsqueeze(
            *(axis for axis, letter in enumerate(term) if letter not in kept or axis in repeats)
        )
        for axis in repeats:
            first, second = (
                step.g.range(operand.dim(at)).with_rank(len(term) - at) for at in (term.index(term[axis]), axis)
            )
            product = masked(product, first.equal(second))
        gradients.append(sum_to_shape(expand_like(product, operand), operand))
    return gradients


@rule("Det")
def determinant(step: Step, x: Value) -> Gradients:
    """By cofactors, which singular matrices have too. Each is a determinant with a unit vector for one row."""
    positions = step.g.range(x.dim(-1))
    units = positions.unsqueeze(1).equal(positions)
    replaced = step.g.where(units.unsqueeze(1, 3), units.cast(x.dtype).unsqueeze(1), x.unsqueeze(-3, -4))
    return [step.g.op("Det", replaced) * step.dy.with_rank(x.rank)]


def _subscripts(equation: str, operands: tuple[Value, ...]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with `...` and an implicit result written out."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    spare = "".join(letter for letter in "ZYXWVUTSRQPONMLKJIHGFEDCBA" if letter not in equation)
    terms = left.split(",")
    hidden = [operand.rank - len(term.replace("...", "")) for operand, term in zip(operands, terms, strict=True)]
    written = [term.replace("...", spare[:rank][::-1]) for term, rank in zip(terms, hidden, strict=True)]
    return written, result.replace("...", spare[: max(hidden)][::-1])


def _swapped(matrices: Value) -> Value:
    """ONNX Runtime folds this into the MatMul that reads it."""
    return matrices.move_axis(-1, -2)
