"""Reading `loss=`: which losses are added up, and on which values of the model."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from devplace.data.samples import Samples
from devplace.errors import DataError, PluginError, UsageError, suggestion
from devplace.registry import Registry
from devplace.training.model.source import Source
from devplace.training.model.weights import listed
from devplace.training.settings import Settings

CROSS_ENTROPY, BCE, MSE, L1 = ATTACHED = ("cross-entropy", "bce", "mse", "l1")
OWN, FUNCTION, INFERRED = "own", "function", "inferred"

_TARGET_NAMES = ("label", "labels", "target", "targets", "y")
_SPELLINGS = {"binary-cross-entropy": BCE, "mae": L1}
_FUNCTIONS: Registry[Callable[..., Any]] = Registry("loss")
_FUNCTION = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_WEIGHTED = re.compile(r"(?:(?P<weight>-?[\d.]+(?:[eE]-?\d+)?)\s*\*\s*)?(?P<loss>.*)", re.DOTALL)
_CALL = re.compile(r"(?P<kind>[a-z1-]+)\(\s*(?P<output>[^,]+?)\s*(?:,\s*(?P<target>.+?)\s*)?\)")


class Term(NamedTuple):
    weight: float
    kind: str
    """One of `ATTACHED`; OWN for a blob of the model; FUNCTION; or INFERRED where the data must tell."""
    outputs: tuple[str, ...]
    target: str | None = None
    function: Callable[..., Any] | None = None

    @property
    def is_attached(self) -> bool:
        return self.kind not in (OWN, FUNCTION)


def choose_terms(source: Source, settings: Settings) -> list[Term]:
    loss, is_aimed = settings.loss, settings.output is not None or settings.target is not None
    if loss is None and not is_aimed and (own := source.losses()):
        if len(own) > 1:
            raise UsageError(
                f"{source.name} has several losses: {listed(own, 10)}. Choose one with `loss=`, or add them, as in "
                f"`loss='{own[0]} + 0.5*{own[1]}'`."
            )
        loss = own[0]
    if loss is None:
        return [Term(1, INFERRED, (_output(source, settings.output),), settings.target)]
    if isinstance(loss, Mapping):
        parts = list(loss.items())
    elif callable(loss) or loss in source.blobs:
        parts = [(loss, 1.0)]
    else:
        parts = [_weighted(text.strip()) for text in loss.split("+")]
    terms = [_term(each, weight, source, settings) for each, weight in parts]
    if is_aimed and all(term.kind == OWN for term in terms):
        raise UsageError(f"the loss {loss!r} is the net's own, so it takes no `output=` or `target=`. Leave them out.")
    return terms


def find_target(samples: Samples, inputs: Mapping[str, Any]) -> str:
    fed = {*inputs, *(name.rpartition("/")[2] for name in inputs)}
    spare = [name for name in samples.columns if name not in fed]
    if likely := [name for name in _TARGET_NAMES if name in spare] or (spare if len(spare) == 1 else []):
        return likely[0]
    # If the inputs are missing too, that is the better message.
    samples.fit({name: samples.layouts[name].by_sample(spec) for name, spec in inputs.items()})
    raise DataError(
        f"cannot tell which array of {samples.name} the net should predict: it has {listed(samples.columns, 10)}. "
        "Name one `label`, or choose one with `target=`."
    )


def predictions(source: Source) -> list[str]:
    return [name for name in source.outputs if name not in source.losses()]


def _weighted(text: str) -> tuple[str, float]:
    match = _WEIGHTED.fullmatch(text)
    assert match is not None
    try:
        return match["loss"], float(match["weight"] or 1)
    except ValueError:
        raise UsageError(f"cannot read the weight in {text!r}. Write a sum such as 'fit + 0.1*penalty'.") from None


def _term(loss: str | Callable[..., Any], weight: float, source: Source, settings: Settings) -> Term:
    if isinstance(loss, str):
        call = _CALL.fullmatch(loss)
        kind = _SPELLINGS.get(name := call["kind"] if call else loss, name)
        if loss in source.blobs and (kind not in ATTACHED or settings.output is None):
            return Term(weight, OWN, (loss,))
        if kind in ATTACHED:
            output, target = (call["output"], call["target"]) if call else (settings.output, None)
            return Term(weight, kind, (_output(source, output),), target or settings.target)
        if not _FUNCTION.fullmatch(loss):
            hint = suggestion(loss, [*source.blobs, *ATTACHED])
            remedy = hint or f" Give a blob, module:function, or one of {', '.join(ATTACHED)}."
            raise UsageError(f"the loss {loss!r} is not a blob of {source.name}.{remedy}")
        try:
            loss = _FUNCTIONS.resolve(loss)
        except PluginError as error:
            raise UsageError(str(error)) from error
    if not callable(loss):
        raise UsageError(f"the loss {loss!r} is not a function. Give one that takes the outputs and the batch.")
    outputs = predictions(source) or source.outputs if settings.output is None else [_output(source, settings.output)]
    return Term(weight, FUNCTION, tuple(outputs), function=loss)


def _output(source: Source, output: str | None) -> str:
    if output is None and len(found := predictions(source)) != 1:
        raise UsageError(
            f"{source.name} has the outputs {listed(found, 10) or 'of a loss only'}. "
            "Name the one to train with `output=`, or name a loss of the net with `loss=`."
        )
    output = output or predictions(source)[0]
    if output not in source.blobs:
        raise UsageError(f"the output {output!r} is not a blob of {source.name}.{suggestion(output, source.blobs)}")
    return output
