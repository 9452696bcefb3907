"""A vertical-training program that runs on either package. The leader prints its losses.

To make losses.json again, in an environment with Python 3.9, mindspore-federated 0.1.0, mindspore 2.0.0,
numpy 1.23.5, protobuf 3.20.3 and pillow 9.5:

    python two_parties.py mindspore_federated follower 127.0.0.1:17501 127.0.0.1:17502 &
    python two_parties.py mindspore_federated leader 127.0.0.1:17502 127.0.0.1:17501 | grep '^\\[[0-9]' > losses.json
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
from mindspore import Tensor, nn, ops

package, role, own_address, other_address = sys.argv[1:]
federated = importlib.import_module(package)
rng = np.random.RandomState(0)
X, OWN = rng.randn(2, 12, 32, 6).astype(np.float32)
LABELS = (X[..., :1] * X[..., 1:2] + OWN[..., :1] > 0).astype(np.float32)


def dense(inputs, outputs):
    weight = Tensor(rng.randn(outputs, inputs).astype(np.float32) / inputs**0.5)
    return nn.Dense(inputs, outputs, weight_init=weight, bias_init="zeros")


class Follower(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.second = dense(6, 8), dense(8, 1)

    def construct(self, x):
        features = ops.tanh(self.first(x))
        return features, self.second(features)


class Leader(nn.Cell):
    def __init__(self):
        super().__init__()
        self.wide, self.deep = dense(6, 1), dense(8, 1)

    def construct(self, features, side, own, label):
        scores = self.wide(own) + self.deep(features) + side
        return scores, (ops.log(1 + ops.exp(scores)) - label * scores).mean()


other = "leader" if role == "follower" else "follower"
party = federated.FLYamlData(str(Path(__file__).with_name(f"{role}.yaml")))
model = federated.FLModel(party, Follower() if role == "follower" else Leader())
communicator = federated.VerticalFederatedCommunicator(
    federated.ServerConfig(role, own_address),
    federated.ServerConfig(other, other_address),
    compress_configs=model.get_compress_configs(),
)
communicator.launch()
losses = []
for x, own, label in zip(X, OWN, LABELS):  # noqa: B905
    if role == "follower":
        communicator.send_tensors(other, model.forward_one_step({"x": Tensor(x)}))
        model.backward_one_step({"x": Tensor(x)}, sens=communicator.receive(other))
    else:
        local, remote = {"own": Tensor(own), "label": Tensor(label)}, communicator.receive(other)
        losses.append(float(model.forward_one_step(local, remote)["loss"].asnumpy()))
        communicator.send_tensors(other, model.backward_one_step(local, remote))
if losses:
    print(json.dumps(losses))
