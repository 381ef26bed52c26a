"""Classifies a photo with ResNet-50, through DnnSupport alone.

python examples/resnet50.py [IMAGE] [--backend NAME] [--dtype float16 --layout channels_last]
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np

import dnnbackend as dnn

ADVICE = 'Run `pip install ".[examples]"` in a clone of dnnbackend.'
try:
    from PIL import Image, ImageOps
    from safetensors import SafetensorError
    from safetensors.numpy import load_file
except ModuleNotFoundError as missing:
    sys.exit(f"error: {missing}. {ADVICE}")

MODEL = "microsoft/resnet-50"
Weights = dict[str, np.ndarray]


class Layer:
    """A convolution and its batch norm."""

    def __init__(self, net: "ResNet50", name: str, stride: int = 1) -> None:
        parts = "weight", "bias", "running_mean", "running_var"
        parameters = (net.weights[f"resnet.{name}.normalization.{part}"] for part in parts)
        self.support, self.w = (
            net.support,
            net.put(net.weights[f"resnet.{name}.convolution.weight"]),
        )
        self.conv = dnn.ConvolutionDescriptor(padding=self.w.shape[-1] // 2, stride=stride)
        self.norm = dnn.BatchNorm(*map(net.support.device.to_device, parameters))

    def __call__(
        self, x: dnn.Tensor, residual: dnn.Tensor | None = None, activation: str | None = "relu"
    ) -> dnn.Tensor:
        y = self.support.batch_norm_inference(
            self.support.convolve(x, self.w, self.conv), self.norm
        )
        if residual is not None:
            y = self.support.elementwise("add", y, residual)
        return self.support.activate(y, activation) if activation else y


class Bottleneck:
    def __init__(self, net: "ResNet50", stage: int, index: int) -> None:
        name, stride = f"encoder.stages.{stage}.layers.{index}", 2 if stage and not index else 1
        self.shortcut = None if index else Layer(net, f"{name}.shortcut", stride)
        self.reduce = Layer(net, f"{name}.layer.0")
        self.middle = Layer(net, f"{name}.layer.1", stride)
        self.expand = Layer(net, f"{name}.layer.2")

    def __call__(self, x: dnn.Tensor) -> dnn.Tensor:
        residual = self.shortcut(x, activation=None) if self.shortcut else x
        return self.expand(self.middle(self.reduce(x)), residual)


class ResNet50:
    MAX_POOL = dnn.PoolingDescriptor("max", window=3, stride=2, padding=1)
    MEAN_POOL = dnn.PoolingDescriptor("average", window=7)
    POINTWISE = dnn.ConvolutionDescriptor()

    def __init__(
        self,
        support: dnn.DnnSupport,
        weights: Weights,
        dtype: str = "float32",
        layout: str = "channels_first",
        fold: bool = True,
    ) -> None:
        self.support, self.weights = support, weights
        self.dtype, self.layout, self.fold = dtype, layout, fold
        self.programs: dict[dnn.TensorSpec, dnn.Program] = {}
        self.stem = Layer(self, "embedder.embedder", stride=2)
        depths = enumerate([3, 4, 6, 3])
        self.blocks = [Bottleneck(self, stage, i) for stage, depth in depths for i in range(depth)]
        self.w = self.put(weights["classifier.1.weight"][:, :, None, None])
        self.bias = self.put(weights["classifier.1.bias"])

    def put(self, array: np.ndarray) -> dnn.Tensor:
        return self.support.device.to_device(array, dtype=self.dtype, layout=self.layout)

    def forward(self, x: dnn.Tensor) -> dnn.Tensor:
        x = self.support.pool(self.stem(x), self.MAX_POOL)
        for block in self.blocks:
            x = block(x)
        x = self.support.pool(x, self.MEAN_POOL)
        return self.support.fused_convolve(x, self.w, self.POINTWISE, bias=self.bias)

    def __call__(self, x: dnn.Tensor) -> dnn.Tensor:
        """Logits of shape (N, 1000, 1, 1). On a GPU this only enqueues the work."""
        if not self.fold:
            return self.forward(x)
        if x.spec not in self.programs:  # this folds the batch norms, and fuses the calls
            self.programs[x.spec] = self.support.compile(self.forward, x)
        return self.programs[x.spec](x)


def load_model(folder: Path | None = None) -> tuple[Weights, dict[str, str]]:
    """The weights and the class names, from a folder or from huggingface.co."""
    names = "model.safetensors", "config.json"
    if folder is None:
        from huggingface_hub import hf_hub_download

        weights, config = (Path(hf_hub_download(MODEL, name)) for name in names)
    else:
        weights, config = (folder / name for name in names)
    return load_file(weights), json.loads(config.read_bytes())["id2label"]


def load_photo(path: Path | None = None) -> np.ndarray:
    """The central 224 x 224 of the photo scaled to 256, normalised as the model was trained."""
    if path is None:
        from skimage.data import chelsea

        image = Image.fromarray(chelsea())
    else:
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    width, height = (round(256 * side / min(image.size)) for side in image.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    pixels = np.asarray(image.crop((left, top, left + 224, top + 224))) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", nargs="?", type=Path, help="default: scikit-image's cat")
    parser.add_argument("--weights", type=Path, metavar="FOLDER", help=f"a copy of {MODEL}")
    parser.add_argument("--backend", help="default: from the configuration")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--layout", default="channels_first", choices=list(map(str, dnn.Layout)))
    parser.add_argument(
        "--no-fold", action="store_true", help="make each call, and compile nothing"
    )
    args = parser.parse_args()
    try:
        support, photo = dnn.get_backend(args.backend), load_photo(args.image)
        weights, labels = load_model(args.weights)
        net = ResNet50(support, weights, args.dtype, args.layout, fold=not args.no_fold)
    except (dnn.DnnError, OSError, SafetensorError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as missing:
        sys.exit(f"error: {missing}. {ADVICE}")
    except KeyError as error:
        sys.exit(f"error: {args.weights} is not {MODEL}: it lacks {error}")

    x, simulated, seconds = net.put(photo), support.device.is_simulated, []
    for _ in range(1 if simulated else 2):
        start = time.perf_counter()
        logits = net(x).numpy().ravel().astype(np.float64)
        seconds.append(time.perf_counter() - start)

    odds = np.exp(logits - logits.max())
    for index in np.argsort(-odds)[:5]:
        print(f"{odds[index] / odds.sum():5.2f}  {labels[str(index)]}")
    print(f"\nbackend: {support.name} ({support.version} on {support.device.name})")
    if simulated:
        print(f"time: {seconds[0]:.0f} s of simulation, which says nothing about a GPU")
    else:
        print(f"time: {seconds[1] * 1e3:.1f} ms ({seconds[0] * 1e3:.0f} ms the first time)")


if __name__ == "__main__":
    main()
