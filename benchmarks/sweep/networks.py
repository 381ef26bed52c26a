"""The sweep's layers, by network. A convolution is (channels, size, filters, window, stride)."""

from benchmarks.side_by_side.arena import Layer
from benchmarks.side_by_side.convolutions import Convolution, Fused, depthwise
from benchmarks.side_by_side.layers import Activation, BatchNorm, Pooling
from benchmarks.side_by_side.sequences import Ctc, Recurrent
from benchmarks.sweep.layers import BiasGradient, Int8, Lrn, Matmul

Size = int | tuple[int, ...]


def pointwise(channels: int, size: Size, filters: int) -> Convolution:
    return Convolution(channels, size, filters, 1)


def grouped(channels: int, size: Size, width: int, stride: int = 1) -> Convolution:
    return Convolution(channels, size, channels, 3, stride, groups=channels // width)


def transposed(channels: int, size: tuple[int, ...], filters: int) -> Convolution:
    """Upsampling by two. It is this convolution, with forward and backward data swapped."""
    return Convolution(filters, tuple(2 * each for each in size), channels, 2, 2)


NETWORKS: dict[str, list[Layer]] = {
    "MobileNetV2": [
        Convolution(3, 224, 32, 3, 2),
        depthwise(32, 112, 3),
        pointwise(16, 112, 96),
        depthwise(96, 112, 3, 2),
        pointwise(144, 56, 24),
        depthwise(144, 56, 3, 2),
        depthwise(192, 28, 3),
        pointwise(64, 14, 384),
        depthwise(576, 14, 3),
        depthwise(960, 7, 3),
        depthwise(960, 33, 3, dilation=2),  # as DeepLabV3's backbone
        pointwise(320, 7, 1280),
        Fused(depthwise(144, 56, 3), "relu6"),
        Fused(pointwise(24, 56, 144), "relu6"),
        BatchNorm(96, 112),
        Activation(144, 56, "relu6"),
        Pooling(1280, 7, "global"),
    ],
    "MobileNetV3": [
        depthwise(16, 112, 3),
        depthwise(72, 56, 5, 2),
        depthwise(120, 28, 5),
        pointwise(80, 14, 200),
        depthwise(184, 14, 3),
        pointwise(672, 1, 168),  # squeeze-excite
        Fused(Convolution(3, 224, 16, 3, 2), "hard_swish"),
        Fused(pointwise(112, 14, 672)),
        Fused(pointwise(160, 7, 960), "hard_swish"),
        Fused(depthwise(672, 14, 3), "hard_swish"),
        Fused(pointwise(120, 1, 32)),
        BatchNorm(200, 14),
        Activation(672, 14, "hard_swish"),
        Pooling(72, 28, "global"),
        Matmul(1, 1280, 1000),
    ],
    "EfficientNet-B0": [
        pointwise(96, 1, 4),  # squeeze-excite
        pointwise(20, 1, 480),
        pointwise(40, 28, 240),
        depthwise(480, 14, 5),
        pointwise(112, 14, 672),
        depthwise(672, 14, 5, 2),
        depthwise(1152, 7, 5),
        pointwise(1152, 7, 192),
        Fused(depthwise(32, 112, 3), "silu"),
        Fused(depthwise(144, 56, 5, 2), "silu"),
        Fused(depthwise(240, 28, 3, 2), "silu"),
        Fused(depthwise(240, 28, 5), "silu"),
        Fused(depthwise(480, 14, 3), "silu"),
        Fused(depthwise(672, 14, 5), "silu"),
        Fused(depthwise(1152, 7, 5), "silu"),
        Fused(pointwise(16, 112, 96), "silu"),
        Fused(pointwise(40, 28, 240), "silu"),
        Fused(pointwise(112, 14, 672), "silu"),
        Fused(pointwise(192, 7, 1152), "silu"),
        BatchNorm(1152, 7),
        Activation(96, 112, "silu"),
        Activation(1152, 1, "sigmoid"),
        Pooling(32, 112, "global"),
        BiasGradient(480, 1),
    ],
    "ConvNeXt-T": [
        Convolution(3, 224, 96, 4, 4),  # patch embedding
        depthwise(96, 56, 7),
        Convolution(96, 56, 192, 2, 2),  # downsampling
        depthwise(192, 28, 7),
        depthwise(384, 14, 7),
        Convolution(384, 14, 768, 2, 2),
        depthwise(768, 7, 7),
        Fused(pointwise(96, 56, 384), "gelu"),
        Fused(pointwise(384, 14, 1536), "gelu"),
        Fused(pointwise(768, 7, 3072), "gelu"),
        Matmul(56 * 56, 96, 384),
        Activation(1536, 14, "gelu"),
        BiasGradient(96, 56),
    ],
    "RegNetY-400MF": [grouped(48, 112, 8, 2), grouped(208, 14, 8), grouped(440, 7, 8)],
    "RegNetY-800MF": [grouped(128, 28, 16), grouped(320, 28, 16, 2)],
    "RegNetY-3.2GF": [
        grouped(72, 56, 24),
        grouped(216, 56, 24, 2),
        pointwise(216, 28, 216),
        grouped(576, 14, 24),
        pointwise(576, 1, 54),  # squeeze-excite
        Fused(grouped(216, 28, 24)),
        Pooling(576, 14, "global"),
    ],
    "RegNetX-3.2GF": [grouped(96, 56, 48), grouped(432, 14, 48), grouped(1008, 14, 48, 2)],
    "ResNeXt-50": [
        grouped(128, 56, 4),
        grouped(256, 28, 8),
        grouped(512, 14, 16),
        grouped(1024, 7, 32),
        Fused(grouped(128, 56, 4)),
    ],
    "ResNeXt-101": [grouped(2048, 7, 64)],
    "RegNetY-8GF": [grouped(448, 28, 56)],
    "RegNetY-16GF": [grouped(1232, 14, 112)],
    "ShuffleNet": [Convolution(240, 28, 60, 1, groups=3), Convolution(240, 7, 960, 1, groups=3)],
    "ShuffleNetV2": [pointwise(58, 28, 58), depthwise(58, 28, 3), depthwise(116, 28, 3, 2)],
    "MixNet": [depthwise(120, 14, 9), depthwise(144, 14, 11, 2)],
    "RepLKNet": [depthwise(128, 56, 31), depthwise(512, 14, 27)],
    "Xception": [depthwise(728, 19, 3), pointwise(728, 19, 728)],
    "SqueezeNet": [Convolution(3, 224, 96, 7, 2), Convolution(16, 55, 64, 3)],
    "VGG-16": [Convolution(3, 224, 64, 3), Convolution(512, 28, 512, 3), Matmul(1, 25088, 4096)],
    "YOLOv5s": [
        Convolution(3, 320, 32, 6, 2, padding=2),
        Fused(Convolution(64, 40, 64, 3), "silu"),
        Fused(Convolution(128, 40, 256, 3, 2), "silu"),
        pointwise(256, 20, 255),
        Pooling(256, 10, "max", 5, 1, 2),
    ],
    "DeepLabV3": [Convolution(2048, 33, 256, 3, dilation=12)],
    "DCGAN": [Convolution(3, 64, 64, 4, 2, padding=1), Convolution(128, 16, 256, 4, 2, padding=1)],
    "Stable Diffusion": [
        Convolution(4, 64, 320, 3),
        Convolution(1280, 8, 1280, 3),
        Convolution(320, 64, 4, 3),
    ],
    "X3D": [depthwise(108, (13, 20, 20), 3), depthwise(24, (13, 40, 40), (5, 1, 1))],
    "R3D-18": [Convolution(3, (8, 112, 112), 64, (3, 7, 7), (1, 2, 2))],
    "wav2vec 2.0": [
        Convolution(1, (16000,), 512, 10, 5),
        Convolution(512, (3199,), 512, 3, 2, padding=0),
        Convolution(768, (249,), 768, 128, groups=16, padding=64),  # positional embedding
    ],
    "Whisper": [Fused(Convolution(80, (3000,), 512, 3), "gelu")],
    "Mamba": [depthwise(1536, (1024,), 4)],
    "WaveNet": [Convolution(64, (8000,), 128, 2, dilation=64)],
    "DenseNet-121": [
        Convolution(128, 56, 32, 3),
        pointwise(224, 56, 128),
        Convolution(128, 14, 32, 3),
        pointwise(992, 7, 128),
        BatchNorm(416, 28, "relu"),
        BatchNorm(992, 7, "relu"),
        Pooling(128, 56, "average"),
        Pooling(512, 14, "average"),
    ],
    "ResNet-50": [
        Convolution(3, 224, 64, 7, 2),
        Convolution(64, 56, 64, 3),
        Convolution(256, 56, 512, 1, 2),
        Convolution(128, 56, 128, 3, 2),
        Convolution(256, 14, 256, 3),
        pointwise(1024, 14, 256),
        Convolution(512, 7, 512, 3),
        Fused(Convolution(128, 28, 128, 3)),
        Fused(pointwise(256, 14, 1024), has_residual=True),
        Int8(Convolution(64, 56, 64, 3)),
        Int8(pointwise(64, 56, 256)),
        Int8(Convolution(128, 56, 128, 3, 2)),
        Int8(Convolution(256, 14, 256, 3)),
        Int8(pointwise(1024, 14, 256)),
        Int8(Convolution(512, 7, 512, 3)),
        BatchNorm(64, 56, "relu"),
        BatchNorm(1024, 14),
        Activation(256, 56, "relu"),
        Pooling(64, 112, "max", 3, 2, 1),
    ],
    "Inception-v3": [
        Convolution(128, 17, 192, (1, 7)),
        Pooling(288, 35, "average", 3, 1, 1),
    ],
    "AlexNet": [
        Convolution(3, 224, 64, 11, 4, padding=2),
        Convolution(96, 27, 256, 5, groups=2),
        Lrn(96, 55),
        Lrn(256, 27),
        Pooling(256, 27, "max", 3, 2),
    ],
    "U-Net": [  # on patches of 128 x 128
        Convolution(1, 128, 64, 3),
        Convolution(128, 64, 128, 3),
        Convolution(1024, 16, 512, 3),
        transposed(1024, (8, 8), 512),
        transposed(128, (64, 64), 64),
        pointwise(64, 128, 2),
        Pooling(64, 128, "max"),
        BiasGradient(128, 64),
    ],
    "3-D U-Net": [  # on patches of 16 x 32 x 32
        Convolution(4, (16, 32, 32), 32, 3),
        Convolution(32, (16, 32, 32), 64, 3, 2),
        Convolution(64, (8, 16, 16), 64, 3),
        Convolution(256, (2, 4, 4), 256, 3),
        transposed(64, (8, 16, 16), 32),
        Fused(Convolution(128, (4, 8, 8), 128, 3)),
        BatchNorm(32, (16, 32, 32), "relu"),
        Pooling(64, (8, 16, 16), "max"),
    ],
    "Conformer": [  # on 10 s of speech
        Convolution(144, (500, 40), 144, 3, 2),  # the small model's subsampling
        pointwise(256, (250,), 512),
        depthwise(256, (250,), 31),
        depthwise(512, (250,), 31),
        depthwise(512, (125,), 9),  # Fast Conformer
        Fused(depthwise(256, (250,), 31), "silu"),
        BatchNorm(256, (250,)),
        Matmul(250, 256, 1024),
        Matmul(250, 64, 250, heads=4),
        Ctc(250, 129),
    ],
    "DeepSpeech 2": [
        Convolution(1, (161, 374), 32, (41, 11), 2),
        Convolution(32, (81, 187), 32, (21, 11), (2, 1)),
        BatchNorm(1536, (), rows=187),
        Recurrent("gru", 1312, 1536, 187),
        Matmul(187, 1536, 29),
        Ctc(187, 29),
    ],
    "LSTM language model": [
        Recurrent("lstm", 650, 650, 35, num_layers=2),
        Matmul(35, 650, 10000),
    ],
    "GNMT": [Recurrent("lstm", 1024, 1024, 50)],
    "CRNN": [Recurrent("lstm", 512, 256, 26, bidirectional=True)],
    "ViT-B/16": [
        Convolution(3, 224, 768, 16, 16),  # patch embedding
        Matmul(197, 768, 2304),
        Matmul(197, 64, 197, heads=12),
        Matmul(197, 197, 64, heads=12, is_b_transposed=False),
    ],
    "BERT-base": [
        Matmul(128, 768, 768),
        Matmul(128, 3072, 768),
        Matmul(128, 64, 128, heads=12),
        Matmul(128, 128, 64, heads=12, is_b_transposed=False),
        Activation(768, 1, "tanh"),
    ],
    "PointNet": [BatchNorm(64, (), "relu", rows=1024)],
}
