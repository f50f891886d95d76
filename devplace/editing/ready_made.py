"""The edits that `devplace edit` makes, for Caffe2 nets and ONNX models alike."""

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, cast

from devplace.arguments import as_input_specs, as_names, require
from devplace.devices import default_generator
from devplace.editing import deploying, detectors, folding, replicas, transfer
from devplace.editing.editor import Editor
from devplace.editing.models import own_model
from devplace.errors import UsageError
from devplace.files import PathLike
from devplace.net import Model
from devplace.net.kinds import ModelT
from devplace.tensors import GivenInputs, InputSpecs

if TYPE_CHECKING:
    import onnx_ir as ir

POOLS = ("mean", "first", "none")
_ONLY_FOR_CAFFE2 = {
    "strip_training=True": "To drop a loss from an ONNX model, choose its other outputs with `outputs=`.",
    "replica=": "An ONNX model has no replicas: leave it out.",
    "fold_batch_norm=True": "ONNX Runtime folds batch norm when it loads a model: leave it out.",
}


def edit(
    model: ModelT | PathLike,
    *,
    strip_training: bool = False,
    replica: int | None = None,
    inputs: GivenInputs | None = None,
    outputs: Sequence[str] = (),
    new_head: int | None = None,
    after: str | None = None,
    pool: str | None = None,
    freeze: str | None = None,
    fold_batch_norm: bool = False,
    seed: int | None = None,
) -> ModelT:
    """Apply the ready-made edits in the order of these arguments. All names are those that `model` has.

    Args:
        model: A Caffe2 `Model`, or an ONNX model as a `ModelProto`, an `onnx_ir.Model` or a path. It is not changed.
        strip_training: Turn a Caffe2 training net into the net to deploy, as `strip_training` does.
        replica: Keep this replica of a data-parallel Caffe2 net, as `take_replica` does.
        inputs: Shapes, or dtypes and shapes, by name. A blob inside the model becomes an input, and what came before
            it goes. For an input of an ONNX model this fixes or renames its dynamic sizes.
        outputs: The blobs to make the outputs. Whatever they do not need goes. In an ONNX model, a node's name stands
            for its first output.
        new_head: The number of classes of a new last layer. See the function `new_head` for this and the next two.
        after: The blob after which the new head goes.
        pool: How the new head of an ONNX model sums up positions.
        freeze: The blob up to which training changes nothing, as in the function `freeze`.
        fold_batch_norm: Fold a Caffe2 net's batch norms into its convolutions.
        seed: Of the new head's weights. By default a Caffe2 model's own, or else the default generator's.

    Returns:
        A `Model` for a Caffe2 net, an `onnx_ir.Model` for one of those, and otherwise a `ModelProto`.

    Raises:
        UsageError: The arguments do not go together, or one is for the other kind of model.
        NetError: An edit does not fit a Caffe2 net.
        GraphError: An edit does not fit an ONNX model.
    """
    given, outputs = as_input_specs(inputs), as_names("outputs", outputs)
    _check_head(new_head, after, pool)
    require("freeze", freeze, str | None, "the name of one blob")
    edited = own_model(model)
    if not isinstance(edited, Model):
        from devplace.graph.user_models import in_the_form_of

        asked = (strip_training, replica is not None, fold_batch_norm)
        for (keyword, remedy), is_asked in zip(_ONLY_FOR_CAFFE2.items(), asked, strict=True):
            if is_asked:
                raise UsageError(f"`{keyword}` is for Caffe2 nets. {remedy}")
        seed = default_generator().initial_seed if seed is None else seed
        _edit_onnx(edited, given, outputs, new_head, after, pool, freeze, seed)
        return cast(ModelT, in_the_form_of(model, edited))
    if pool is not None:
        raise UsageError("`pool=` is for ONNX models. A Caffe2 net's feature map is averaged if its size is dynamic.")
    if strip_training:
        edited = deploying.strip_training(edited, outputs)
    if replica is not None:
        edited = replicas.take_replica(edited, replica, keep_scope=True)
    if given or outputs:
        editor = Editor(edited, given)
        editor.cut(list(given), outputs)
        edited = editor.model()
    if new_head is not None:
        transfer.refuse_training_net(edited, "put a new head on")
        seed = edited.seed if seed is None else seed
        if after is None and detectors.is_detector(edited):
            edited = detectors.with_new_predictors(edited, new_head, seed)
        else:
            edited = transfer.with_new_head(edited, new_head, after, seed)
    if freeze is not None:
        edited = transfer.frozen(edited, freeze)
    if fold_batch_norm:
        edited = folding.fold_batch_norm(edited)
    return cast(ModelT, edited if replica is None else replicas.take_replica(edited, replica))


def new_head(
    model: ModelT | PathLike,
    classes: int,
    *,
    after: str | None = None,
    pool: str | None = None,
    seed: int | None = None,
) -> ModelT:
    """Give a model a new last layer with random weights, so that it can learn other classes.

    Without `after`, the last linear layer or convolution before the first output changes its width, and every blob
    keeps its name. In a Caffe2 R-CNN the class, box and mask predictors all change.

    Args:
        model: A Caffe2 `Model`, or an ONNX model as a `ModelProto`, an `onnx_ir.Model` or a path. It is not changed.
        classes: How many there are. A detector's background is not counted.
        after: All that follows this blob makes way for a linear layer and a softmax, which write `logits` and `prob`.
            Features of a fixed size are flattened first, and those of a dynamic size averaged.
        pool: With `after`, in an ONNX model: `mean` averages over the positions, leaving out those that an input named
            `attention_mask` hides; `first` takes the first token; and `none` classifies each token.
        seed: Of the new weights. By default a Caffe2 model's own, or else the default generator's.

    Returns:
        A `Model` for a Caffe2 net, an `onnx_ir.Model` for one of those, and otherwise a `ModelProto`.

    Raises:
        UsageError: `classes` is not positive, or `pool` does not apply.
        NetError: A Caffe2 net has no last layer that can be replaced, or has its own backward pass.
        GraphError: An ONNX model has no last layer that can be replaced.
    """
    require("classes", classes, Integral, "a positive number")
    return edit(model, new_head=classes, after=after, pool=pool, seed=seed)


def freeze(model: ModelT | PathLike, up_to: str) -> ModelT:
    """Keep training from changing anything on which a blob depends. The result computes what the model did.

    The gradient stops at every value that leaves that trunk, skip connections and shared weights included, and the
    trunk's batch norm and dropout stay in test mode.

    Args:
        model: A Caffe2 `Model`, or an ONNX model as a `ModelProto`, an `onnx_ir.Model` or a path. It is not changed.
        up_to: The last frozen blob. In an ONNX model, a node's name stands for its first output.

    Returns:
        A `Model` for a Caffe2 net, an `onnx_ir.Model` for one of those, and otherwise a `ModelProto`.

    Raises:
        NetError: Nothing in a Caffe2 net computes that blob, or the net has its own backward pass.
        GraphError: Nothing in an ONNX model computes that value.
    """
    require("up_to", up_to, str, "the name of a blob")
    return edit(model, freeze=up_to)


def _check_head(classes: int | None, after: str | None, pool: str | None) -> None:
    if classes is not None and not (isinstance(classes, Integral) and classes >= 1):
        raise UsageError(f"a head cannot have {classes!r} classes. Give a positive number.")
    if after is not None and classes is None:
        raise UsageError("`after=` says where a new head goes. Give its number of classes with `new_head=` too.")
    if pool is not None and after is None:
        raise UsageError("`pool=` sums up the features for a new head. Name them with `after=` too.")
    if pool not in (None, *POOLS):
        raise UsageError(f"`pool=` cannot be {pool!r}. Choose one of: {', '.join(POOLS)}.")


def _edit_onnx(
    model: "ir.Model",
    inputs: InputSpecs,
    outputs: Sequence[str],
    classes: int | None,
    after: str | None,
    pool: str | None,
    up_to: str | None,
    seed: int,
) -> None:
    from devplace.editing.onnx import cutting, freezing, heads

    if inputs or outputs:
        cutting.cut(model, inputs, outputs)
    if classes is not None and after is not None:
        heads.add_classifier(model, after, int(classes), pool, seed)
    elif classes is not None:
        heads.widen(model, int(classes), seed)
    if up_to is not None:
        freezing.freeze(model, up_to)
