"""The models, and their inputs."""

import attrs
import torch
from torch import nn

from benchmarks import weights

# With Inductor's rough time to compile each, in seconds. That only orders the work.
STOCK = {
    "resnet50": 30,
    "vgg16_bn": 15,
    "mobilenetv2_100": 35,
    "mobilenetv3_large_100": 55,
    "efficientnet_b0": 60,
    "convnext_tiny": 40,
    "densenet121": 100,
    "regnety_032": 50,
    "vit_base_patch16_224": 25,
    "unet": 20,
    "wav2vec2": 45,
}
# timm does not import beside PyTorch's CPU build, so these are transformers' own, with settings.
CLASSIFIERS = {
    "resnet": {},
    "mobilenet_v2": {},
    "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},  # B0
    "convnext": {},
    "regnet": {},
    "vit": {},
}
CPU_STOCK = (*CLASSIFIERS, "unet", "wav2vec2", "bert")
_SEQUENCE_MODELS = "wav2vec2", "bert"

_CALIBRATION_BATCH = 16
_SAMPLES = 64_000  # four seconds of speech
_TOKENS = 128


def _double_convolution(inputs: int, outputs: int) -> nn.Module:
    layers = []
    for channels in inputs, outputs:
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers += convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """The original U-Net, with the padding and the batch norms that are now usual."""

    def __init__(self, width: int = 64, depth: int = 4, classes: int = 2) -> None:
        super().__init__()
        widths = [width << level for level in range(depth)]
        self.first = _double_convolution(3, width)
        self.down = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(2), _double_convolution(n, 2 * n)) for n in widths
        )
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in reversed(widths))
        self.merge = nn.ModuleList(_double_convolution(2 * n, n) for n in reversed(widths))
        self.last = nn.Conv2d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skips = self.first(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.last(x)


@attrs.frozen
class Case:
    name: str
    batch: int
    layout: str = "channels_last"
    miniature: bool = False
    dtype: str = "float16"

    def __str__(self) -> str:
        return f"{self.name}, batch {self.batch}"

    @property
    def library(self) -> str:
        if self.name == "unet":
            return "torch"
        return "transformers" if self.name in (*CLASSIFIERS, *_SEQUENCE_MODELS) else "timm"

    @property
    def effort(self) -> float:
        return STOCK.get(self.name, 60) * (1.2 if self.batch > 1 else 1)

    def _stock(self) -> nn.Module:
        if self.name == "unet":
            return UNet(8, 1) if self.miniature else UNet()
        if self.library == "timm":
            import timm

            return timm.create_model(self.name)
        import transformers

        if self.name in CLASSIFIERS:
            settings = CLASSIFIERS[self.name]
            config = transformers.AutoConfig.for_model(self.name, num_labels=1000, **settings)
            model = transformers.AutoModelForImageClassification.from_config(config)
            if self.name == "efficientnet":  # Inductor would visit all 1280 x 1280 taps of its own
                model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
            weights.reset(model)
            return model
        sizes = {"num_hidden_layers": 1} if self.miniature else {}
        if self.name == "bert":
            return transformers.BertModel(transformers.BertConfig(**sizes))
        return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes))

    def model(self, device: str) -> nn.Module:
        """For inference, with the same random weights in every process."""
        torch.manual_seed(0)
        model = self._stock().to(device)
        weights.open_branches(model)
        weights.vary_channels(model)
        sample = attrs.evolve(self, batch=_CALIBRATION_BATCH).input(model)
        weights.calibrate(model, sample.float())
        return model.to(getattr(torch, self.dtype), memory_format=self._format)

    @property
    def _format(self) -> torch.memory_format:
        is_last = self.layout == "channels_last" and self.name not in _SEQUENCE_MODELS
        return torch.channels_last if is_last else torch.preserve_format

    def input(self, model: nn.Module) -> torch.Tensor:
        """A new one at each call."""
        device = next(model.parameters()).device
        if self.name == "bert":
            return torch.randint(model.config.vocab_size, (self.batch, _TOKENS), device=device)
        if self.name == "wav2vec2":
            samples = 800 if self.miniature else _SAMPLES
            return torch.randn(self.batch, samples, device=device).to(getattr(torch, self.dtype))
        size = (3, 256, 256) if self.name == "unet" else (3, 224, 224)
        size = model.pretrained_cfg["input_size"] if self.library == "timm" else size
        size = (3, 32, 32) if self.miniature else size
        # Pure noise would give every image nearly the same answer, so add patches of colour.
        patches = torch.randn(self.batch, size[0], 4, 4, device=device)
        x = nn.functional.interpolate(patches, size[1:]) + torch.randn(size, device=device)
        return x.to(getattr(torch, self.dtype), memory_format=self._format)
