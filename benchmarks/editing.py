"""Many edits to one net. If they stay linear in all, an edit costs as much in a large net as in a small one."""

from collections.abc import Iterator

from benchmarks.harness import Row, Settings, interleave, seconds
from devplace import Editor, Model, NetBuilder, Op
from devplace.editing import fold_batch_norm

SMALL, LARGE = 250, 4000


def tower(blocks: int) -> Model:
    b = NetBuilder("tower")
    x = b.input("data", "float32", ("N", 2, 4, 4))
    for block in range(blocks):
        x = b.batch_norm(b.conv(x, f"conv{block}", (2, 2), kernel=1), f"norm{block}", 2)
        b.op("Relu", x, x)
    model = b.finish()
    return model.with_weights(model.weights)


def edit_each_block(model: Model) -> Model:
    editor = Editor(model)
    for conv, norm, relu in editor.chains("Conv", "SpatialBN", "Relu"):
        result = conv.outputs[0]
        editor.insert_after(conv, Op.make("Tanh", result, editor.fresh_name("squashed")))
        editor.remove(norm)
        editor.replace(relu, Op.make("Sigmoid", relu.inputs, relu.outputs))
        editor.rename(result, f"{result}_renamed")
    return editor.model()


def rows(settings: Settings, sizes: tuple[int, int] = (SMALL, LARGE)) -> Iterator[Row]:
    small, large = sizes
    models = {blocks: tower(blocks) for blocks in sizes}
    for work, edit in (("Insert, remove, replace and rename", edit_each_block), ("Fold batch norm", fold_batch_norm)):
        contenders = {
            str(blocks): lambda blocks=blocks, edit=edit: seconds(lambda: edit(models[blocks])) / blocks * 1e6
            for blocks in sizes
        }
        samples = interleave(contenders, settings.repeats)
        yield Row(
            f"{work}, in each of {large:,} blocks",
            f"the same with {small:,} blocks",
            "µs a block",
            samples[str(large)],
            samples[str(small)],
        )
