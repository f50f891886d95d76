"""Write tests/net/fixtures/detectron_*.pkl as Detectron did. Run it in the root, with Python 2 and NumPy."""

from collections import OrderedDict

import cPickle
import numpy as np

blobs = {
    "conv1_w": np.arange(24, dtype="f").reshape(2, 3, 2, 2) - 200.5,
    "conv1_b": np.array([1.5, -2], "f"),
    "fortran": np.asfortranarray(np.arange(6, dtype="i4").reshape(2, 3)),
    "big_endian": np.array([1, 2], ">f4"),
    "lr": np.float32(0.25),
    "model_iter": 90000,
    "names": np.array(["a", None], object),
}
for protocol in (0, 1, 2):
    content = {"blobs": OrderedDict(sorted(blobs.items())), "cfg": "MODEL:\n  TYPE: rcnn\n", "seen": {1, 2}}
    with open("tests/net/fixtures/detectron_%d.pkl" % protocol, "wb") as file:  # noqa: PTH123, UP031
        cPickle.dump(content, file, protocol)
