"""The compressed ResNet-18 in ONNX Runtime at batch 1, against float and the runtime's int8.

python examples/compress_resnet18.py && python -m benchmarks.onnx_resnet out/resnet18
"""

import functools
import itertools
import sys
import types
from pathlib import Path

import jax
import numpy as np
import onnxruntime
from onnxruntime import quantization

import jaxcomp
from benchmarks import timing
from benchmarks.scripts import example

script = example("compress_resnet18")


def main() -> None:
    folder, net, files = Path(sys.argv[1]), script.ResNet18(), script.pictures(None)
    pairs = {"float": (net, script.pretrained()), "small": jaxcomp.linen.load(folder, net)}
    calibration = [(x,) for x in itertools.islice(script.crops(files, 1, 224, seed=0), 32)]
    jaxcomp.linen.export(folder / "float.onnx", *pairs["float"], *calibration[0])
    jaxcomp.linen.export(folder / "uncalibrated.onnx", *pairs["small"], *calibration[0])
    feeds = ({"input": x} for (x,) in calibration)
    quantization.quant_pre_process(
        folder / "float.onnx", folder / "peer.onnx", skip_symbolic_shape=True
    )
    quantization.quantize_static(
        folder / "peer.onnx",
        folder / "peer.onnx",
        types.SimpleNamespace(get_next=lambda: next(feeds, None)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )

    x = next(script.crops(files, 16, 224, seed=1))
    expected = {name: jax.jit(model.apply)(own, x) for name, (model, own) in pairs.items()}
    arms = {"float": "float", "peer": "float", "small": "small", "uncalibrated": "small"}
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # They take turns.
    sessions = {
        name: onnxruntime.InferenceSession(folder / f"{name}.onnx", options) for name in arms
    }
    calls = {name: functools.partial(s.run, None, {"input": x[:1]}) for name, s in sessions.items()}
    seconds = timing.interleaved(calls, 100)
    print("| File | MB | ms | Speed | Off its JAX model |\n|---|---|---|---|---|")
    for name, source in arms.items():
        error = sessions[name].run(None, {"input": x})[0] - expected[source]
        share = np.linalg.norm(error) / np.linalg.norm(expected[source])
        size, speed = (folder / f"{name}.onnx").stat().st_size, seconds["float"] / seconds[name]
        print(
            f"| {name} | {size / 1e6:.2f} | {1e3 * np.median(seconds[name]):.2f} |"
            f" {np.median(speed):.2f}x | {share:.2%} |"
        )


if __name__ == "__main__":
    main()
