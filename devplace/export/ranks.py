"""The rank of an input that no layer describes, where the net's operators take only one."""

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import replace

from devplace.errors import DevplaceWarning
from devplace.export.context import Options
from devplace.export.converter import Converter
from devplace.export.plan import ExportPlan
from devplace.graph import Builder
from devplace.net import Model
from devplace.tensors import DType, TensorSpec

# If the last one fits, then higher ones may too.
_RANKS = range(1, 9)


def stated_ranks(model: Model, plan: ExportPlan, dtypes: Mapping[str, DType]) -> dict[str, int]:
    """Try each of these inputs alone, and then together those that are left, which may meet before a rank matters."""
    ranks: dict[str, int] = {}
    for name, dtype in dtypes.items():
        ranks |= _only_rank(model, plan, {name: dtype})
    rest = {name: dtype for name, dtype in dtypes.items() if name not in ranks}
    return ranks | _only_rank(model, plan, rest) if len(rest) > 1 else ranks


def _only_rank(model: Model, plan: ExportPlan, dtypes: Mapping[str, DType]) -> dict[str, int]:
    def converts(rank: int) -> bool:
        specs = {name: TensorSpec(dtype, (None,) * rank) for name, dtype in dtypes.items()}
        converter = Converter(Builder(), Options(), {}, pins=False)
        replace(plan, inputs=plan.inputs | specs).run(converter, model)
        return not converter.problems

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DevplaceWarning)
        fitting = list(itertools.islice(filter(converts, _RANKS), 2))
    return dict.fromkeys(dtypes, fitting[0]) if len(fitting) == 1 and fitting[0] != _RANKS[-1] else {}
