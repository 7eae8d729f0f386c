"""Export torchvision's SSDLite with its post-processing. It needs torch, torchvision and onnx.

    python checks/export_ssdlite.py PICTURE.npy MODEL.onnx

The weights are seeded, as the trained ones are on no hub. Its batch normalisations take their
statistics from the picture, so that the scores spread as a trained model's do.
"""

import sys

import numpy as np
import torch
from torchvision.models.detection import ssdlite320_mobilenet_v3_large

torch.manual_seed(0)
picture = torch.from_numpy(np.load(sys.argv[1]))
model = ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None).eval()
for layer in model.modules():
    if isinstance(layer, torch.nn.Conv2d):
        torch.nn.init.kaiming_normal_(layer.weight)
    elif isinstance(layer, torch.nn.BatchNorm2d):
        layer.train().momentum = 1.0
with torch.no_grad():
    model([picture, picture.flip(1), picture.flip(2), picture.flip(0), 1 - picture])
torch.onnx.export(
    model.eval(),
    ([picture],),
    sys.argv[2],
    input_names=["image"],
    output_names=["boxes", "scores", "labels"],
    opset_version=17,
    dynamo=False,
)
