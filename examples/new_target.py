"""An export format of your own: here, TorchScript, which LibTorch loads from C++.

netcarve export runs/demo --format examples/new_target.py:TorchScript

netcarve compares the file with the trained model, times it, and describes it in model.json. To make a format built in,
put its file in src/netcarve/export/targets/ and add a line to catalogue.py there.
"""

import io
import json

import torch

from netcarve.export import Target


class TorchScript(Target):
    name = "torchscript"
    file = "model.torchscript"
    runtime = "TorchScript"  # for messages

    def write(self, network, input_shape):
        traced = torch.jit.trace(network, torch.zeros(2, *input_shape))
        content = io.BytesIO()
        torch.jit.save(traced, content, _extra_files={"metadata.json": json.dumps(self.metadata)})
        return content.getvalue()

    def load(self, content, threads):
        return torch.jit.load(io.BytesIO(content))
