import numpy as np

import devplace
from devplace import Model, Net, Op
from devplace.net.saved_blobs import write_checkpoint


def test_each_kind_of_tensor_is_read_back(tmp_path):
    numbers = np.arange(-3, 3).reshape(2, 3)
    arrays = {
        kind: numbers.astype(kind) for kind in ("float32", "float64", "float16", "int64", "int32", "uint8", "bool")
    }
    arrays |= {"text": np.array([b"a", b""], object), "scalar": np.array(2, "f"), "empty": np.zeros((0, 2), "f")}
    arrays["in segments"] = np.arange(1_200_000, dtype="f").reshape(1000, -1).T

    write_checkpoint(tmp_path / "saved", arrays, ["mutex"])

    net, _ = Model(Net((Op.make("Relu", "float32", "y"),))).to_netdefs()
    found = devplace.load(net, tmp_path / "saved").weights
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, name, strict=True)
