"""Arithmetic on dynamic sizes. A size that is computed twice in the same way gets the same symbol both times."""

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable

from devplace.tensors import Dim

UNNAMED = "?"
"""Starts the symbol of a size that has no name for users. No two sizes share one unless they are equal."""

Polynomial = dict[tuple[str, ...], int]
"""The coefficient of each sorted product of symbols."""

# Each product may double a polynomial's length, so a short chain of them could take any amount of time.
_MOST_FACTORS = 16


class Symbols:
    """The sizes of one model. A symbol is never negative, and None stands for a size of which nothing is known."""

    def __init__(self) -> None:
        self._count = itertools.count()
        self._interned: dict[Hashable, str] = {}
        self._polynomials: dict[str, Polynomial] = {}
        self._operands: dict[str, tuple[Dim, ...]] = {}
        self._absorbed: dict[str, frozenset[Dim]] = {}

    def fresh(self) -> str:
        return f"{UNNAMED}{next(self._count)}"

    def sum(self, sizes: Iterable[Dim]) -> Dim:
        """None also where negative numbers among the sizes could make it negative."""
        return self._linear((size, 1) for size in sizes)

    def difference(self, a: Dim, b: Dim) -> Dim:
        """None unless it is a number, or certain not to be negative."""
        return self._linear([(a, 1), (b, -1)])

    def product(self, sizes: Iterable[Dim]) -> Dim:
        total: Polynomial = {(): 1}
        if 0 in (sizes := list(sizes)):
            return 0
        for size in sizes:
            if size is None or sum(map(len, total)) > _MOST_FACTORS:
                return None
            terms: Counter[tuple[str, ...]] = Counter()
            for (left, a), (right, b) in itertools.product(total.items(), self.polynomial(size).items()):
                terms[tuple(sorted(left + right))] += a * b
            total = dict(terms)
        return self._size(total)

    def quotient(self, a: Dim, b: Dim) -> Dim:
        """Rounded down."""
        if a is None or b is None or b == 0:
            return None
        if isinstance(a, int) and isinstance(b, int):
            return a // b
        dividend, divisor = self.polynomial(a), self.polynomial(b)
        # Try the ratio of the leading terms, and then each term over a divisor that has only one.
        lead = max(divisor, key=lambda term: (len(term), term))
        for terms in ([max(dividend, key=lambda term: (len(term), term))], dividend):
            ratio = {
                tuple(sorted((Counter(term) - Counter(lead)).elements())): dividend[term] // divisor[lead]
                for term in terms
            }
            if self.product([candidate := self._size(ratio), b]) == a:
                return candidate
        return self.function("quotient", a, b)

    def function(self, name: Hashable, *sizes: Dim, absorbed_by: Iterable[Dim] = ()) -> Dim:
        """The symbol for some function of these sizes. It is 1 wherever a size in `absorbed_by` is."""
        if None in sizes:
            return None
        symbol = self._intern((name, sizes))
        self._operands[symbol] = sizes
        self._absorbed[symbol] = frozenset(absorbed_by)
        return symbol

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == 1 or b == 1:
            return b if a == 1 else a
        if isinstance(a, int) or isinstance(b, int) or a == b:
            return b if isinstance(b, int) else a
        if a is None or b is None:
            return None
        parts = self._parts(a) | self._parts(b)
        kept = sorted(part for part in parts if parts.isdisjoint(self._absorbed.get(part, ())))
        if len(kept) == 1:
            return kept[0]
        return self.function("broadcast", *kept)

    def polynomial(self, size: int | str) -> Polynomial:
        if isinstance(size, int):
            return {(): size}
        return self._polynomials.get(size) or {(size,): 1}

    def factors(self, symbol: str) -> set[str]:
        return {factor for term in self.polynomial(symbol) for factor in term}

    def is_computed(self, size: Dim) -> bool:
        return size in self._operands

    def follows_from(self, size: Dim, known: Collection[Dim]) -> bool:
        """Whether it is a number, one of the `known` sizes or a function of those."""
        if isinstance(size, int) or size in known:
            return True
        operands = None if size is None else self._operands.get(size)
        return operands is not None and all(self.follows_from(operand, known) for operand in operands)

    def _parts(self, symbol: str) -> set[str]:
        operands = self._operands.get(symbol, ())
        return set(map(str, operands)) if self._interned.get(("broadcast", operands)) == symbol else {symbol}

    def _linear(self, weighted: Iterable[tuple[Dim, int]]) -> Dim:
        total: Counter[tuple[str, ...]] = Counter()
        for size, weight in weighted:
            if size is None:
                return None
            total.update({term: weight * factor for term, factor in self.polynomial(size).items()})
        return self._size(total)

    def _size(self, polynomial: Polynomial) -> Dim:
        terms = {term: factor for term, factor in polynomial.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        if min(terms.values()) < 0 or sum(map(len, terms)) > _MOST_FACTORS:
            return None
        if len(terms) == 1 and len(term := next(iter(terms))) == 1 and terms[term] == 1:
            return term[0]
        symbol = self._intern(frozenset(terms.items()))
        self._polynomials[symbol] = terms
        self._operands[symbol] = tuple(sorted(self.factors(symbol)))
        return symbol

    def _intern(self, key: Hashable) -> str:
        if key not in self._interned:
            self._interned[key] = self.fresh()
        return self._interned[key]
