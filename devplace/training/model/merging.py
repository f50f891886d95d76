"""Using adapters that were saved alone. Importing this loads nothing heavy."""

from pathlib import Path

from devplace.arguments import as_path
from devplace.errors import UsageError
from devplace.files import PathLike, find_onnx_file


def merge_adapters(model: PathLike, adapters: PathLike, output: PathLike) -> None:
    """Write the model that a run with `lora_save="adapters"` trained.

    Args:
        model: The .onnx file that the run started from.
        adapters: The run's adapters.npz, or its folder.
        output: The .onnx file to write. It gets external data if `model` has that.

    Raises:
        FileError: A file cannot be read or written, or the adapters belong to a model with other layers.
        UsageError: `output` is one of the inputs.
    """
    from devplace.graph.files import external_files, load_onnx, save_onnx
    from devplace.training.model.adapter_files import with_adapters
    from devplace.training.model.source import ADAPTERS
    from devplace.training.model.stored import StoredModel

    base, file, output = as_path("model", model), as_path("adapters", adapters), as_path("output", output)
    base, file = find_onnx_file(base) or base, file / ADAPTERS if file.is_dir() else file
    loaded = load_onnx(base)
    data = external_files(loaded)
    for target in (output, Path(f"{output}.data")):
        if target.exists() and any(each.exists() and target.samefile(each) for each in (base, file, *data)):
            raise UsageError(f"{target} is one of the inputs, and would be overwritten. Choose another output.")
    save_onnx(with_adapters(StoredModel(loaded, inline=True), file), output, external=bool(data))
