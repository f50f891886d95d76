"""Train the digits sample net. Usage: train_digits.py FOLDER DATA.npz WEIGHTS.npz"""

import sys
from pathlib import Path

import numpy as np
from caffe2.python import core, workspace
from run_net import read_net

folder, data = Path(sys.argv[1]), dict(np.load(sys.argv[2]))
init, proto = read_net(folder / "init_net.pb"), read_net(folder / "predict_net.pb")
workspace.RunNetOnce(init)
proto.device_option.random_seed = 1
for op in proto.op:
    for arg in op.arg:
        if arg.name == "is_test":
            arg.i = 0
            op.output.extend(["mask"] if op.type == "Dropout" else [*op.input[3:], "saved_mean", "saved_scale"])
net = core.Net(proto)
net.AddExternalInput("label")
gradients = net.AddGradientOperators([net.AveragedLoss(net.LabelCrossEntropy(["prob", "label"]), "loss")])
weights = [op.output[0] for op in init.op]
velocity = {name: 0 for name in weights if name in gradients}
random = np.random.default_rng(0)
STEPS = 900
for step in range(STEPS):
    batch = random.choice(len(data["label"]), 64, replace=False)
    for name, array in data.items():
        workspace.FeedBlob(name, array[batch])
    if step == 0:
        workspace.CreateNet(net)
    workspace.RunNet(net)
    for name in velocity:
        w = workspace.FetchBlob(name)
        velocity[name] = 0.9 * velocity[name] + workspace.FetchBlob(gradients[name]) + 1e-4 * w
        workspace.FeedBlob(name, (w - 0.05 * (1 - step / STEPS) * velocity[name]).astype(np.float32))
np.savez(sys.argv[3], **{name: workspace.FetchBlob(name) for name in weights})
