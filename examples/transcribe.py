"""Transcribes English speech with wav2vec 2.0, through DnnSupport alone.

python examples/transcribe.py [WAV] [--expect TEXT] [--backend NAME] [--dtype float16]
"""

import argparse
import io
import itertools
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import dnnbackend as dnn

ADVICE = 'Run `pip install ".[examples]"` in a clone of dnnbackend.'
MODEL = "facebook/wav2vec2-base-960h"
SENTENCE = "The children are playing in the garden."

RATE = 16_000  # samples a second
HOP, SPAN = 320, 400  # in samples: from one frame of logits to the next, and what a frame covers
PIECE, CONTEXT = 1500, 100  # in frames: the model was trained on up to 30 s
BLANK = 0

Weights = dict[str, np.ndarray]


class Wav2Vec2:
    HEAD_SIZE = 64
    STRIDES = 5, 2, 2, 2, 2, 2, 2
    POSITIONS = dnn.ConvolutionDescriptor(padding=[(64, 63)], groups=16)

    def __init__(self, support: dnn.DnnSupport, weights: Weights, dtype: str = "float32") -> None:
        weights = {name.removeprefix("wav2vec2."): array for name, array in weights.items()}
        # The positional filters are stored as each tap's length and direction, under two namings.
        stem = "encoder.pos_conv_embed.conv."
        parts = ["weight_g", "weight_v"]
        if f"{stem}parametrizations.weight.original0" in weights:
            parts = [f"parametrizations.weight.original{index}" for index in range(2)]
        length, direction = (weights.pop(stem + part) for part in parts)
        unit = direction / np.sqrt(np.square(direction, dtype=float).sum((0, 1), keepdims=True))
        weights[f"{stem}weight"] = length * unit
        self.support, self.dtype = support, dtype
        self.weights = {n: support.device.to_device(w, dtype=dtype) for n, w in weights.items()}
        self.program: dnn.Program | None = None
        self.depth = sum(name.endswith("q_proj.weight") for name in weights)

    def parameters(self, name: str) -> tuple[dnn.Tensor, dnn.Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def linear(self, name: str, x: dnn.Tensor) -> dnn.Tensor:
        w, bias = self.parameters(name)
        return self.support.linear(x, w, bias=bias)

    def norm(self, name: str, x: dnn.Tensor) -> dnn.Tensor:
        return self.support.layer_norm(x, *self.parameters(name))

    def features(self, speech: dnn.Tensor) -> dnn.Tensor:
        """Convolves (N, samples) down to (N, frames, 512)."""
        support, name = self.support, "feature_extractor.conv_layers"
        x = support.transform(support.layer_norm(speech, epsilon=1e-7), dtype=self.dtype)[:, None]
        for index, stride in enumerate(self.STRIDES):
            w = self.weights[f"{name}.{index}.conv.weight"]
            conv = dnn.ConvolutionDescriptor(stride=stride)
            x = support.convolve(x, w, conv)
            if index == 0:
                x = support.group_norm(x, x.shape[1], *self.parameters(f"{name}.0.layer_norm"))
            x = support.activate(x, "gelu")
        return x.permute((0, 2, 1))

    def with_positions(self, x: dnn.Tensor) -> dnn.Tensor:
        w, bias = self.parameters("encoder.pos_conv_embed.conv")
        positions = self.support.convolve(x.permute((0, 2, 1)), w, self.POSITIONS)
        positions = self.support.activate(self.support.bias_add(positions, bias), "gelu")
        return self.support.elementwise("add", x, positions.permute((0, 2, 1)))

    def heads(self, x: dnn.Tensor) -> dnn.Tensor:
        """Views (N, frames, 768) as (N, heads, frames, 64)."""
        return x.reshape((*x.shape[:2], -1, self.HEAD_SIZE)).permute((0, 2, 1, 3))

    def block(self, name: str, x: dnn.Tensor) -> dnn.Tensor:
        q, v = (self.linear(f"{name}.attention.{part}_proj", x) for part in "qv")
        # The keys' bias shifts a query's scores alike, so the softmax cancels it. To add it would
        # only lose digits: it takes the last block's scores from hundreds to about 20,000.
        k = self.support.linear(x, self.weights[f"{name}.attention.k_proj.weight"])
        attended = self.support.device.empty(x.shape, x.dtype)
        self.support.attention(*map(self.heads, (q, k, v)), out=self.heads(attended))
        y = self.linear(f"{name}.attention.out_proj", attended)
        x = self.norm(f"{name}.layer_norm", self.support.elementwise("add", x, y))
        y = self.linear(f"{name}.feed_forward.intermediate_dense", x)
        y = self.linear(f"{name}.feed_forward.output_dense", self.support.activate(y, "gelu"))
        return self.norm(f"{name}.final_layer_norm", self.support.elementwise("add", x, y))

    def forward(self, speech: dnn.Tensor) -> dnn.Tensor:
        x = self.norm("feature_projection.layer_norm", self.features(speech))
        x = self.linear("feature_projection.projection", x)
        x = self.norm("encoder.layer_norm", self.with_positions(x))
        for index in range(self.depth):
            x = self.block(f"encoder.layers.{index}", x)
        return self.linear("lm_head", x)

    def __call__(self, speech: dnn.Tensor) -> dnn.Tensor:
        """Logits, (N, frames, letters), of (N, samples). On a GPU this only enqueues the work."""
        if self.program is None or self.program.arguments != (speech.spec,):
            # A new length needs a new program, which shares the last one's copy of the weights.
            self.program = self.support.compile(self.forward, speech, share=self.program)
        return self.program(speech)


def listen(net: Wav2Vec2, samples: np.ndarray) -> dnn.Tensor:
    """Logits, (1, frames, letters). A long recording is heard in pieces, each with some context."""
    speech, pieces = net.support.device.to_device(samples[None]), []
    for start in range(0, (len(samples) - SPAN) // HOP + 1, PIECE):
        first, last = max(start - CONTEXT, 0), start + PIECE + CONTEXT
        logits = net(speech[:, first * HOP : last * HOP + SPAN])
        pieces.append(logits[:, start - first :][:, :PIECE])
    return net.support.concatenate(pieces, axis=1)


def ctc_loss(support: dnn.DnnSupport, logits: dnn.Tensor, labels: list[int]) -> float:
    lengths = [len(labels)], [logits.shape[1]]
    loss, _ = support.ctc_loss(logits.permute((1, 0, 2)), labels, *lengths, blank=BLANK)
    return loss.numpy().item()


def decode(logits: np.ndarray, letters: list[str]) -> str:
    """Each frame's likeliest letter, without repeats and blanks."""
    labels = [label for label, _ in itertools.groupby(logits.argmax(-1)) if label != BLANK]
    return " ".join("".join(letters[label] for label in labels).split())


def encode(text: str, letters: list[str]) -> list[int]:
    """A text's labels, as transformers gives them: only capitals, spaces and apostrophes."""
    text = re.sub("[\u2018\u2019]", "'", text.upper())
    text = re.sub(r"\B'(.*?)'\B", r"\1", text)  # these are quotation marks
    text = " ".join(re.sub(r'[-.,:;!?"/()[\]«»“”„…\u2010-\u2015]', " ", text).split())
    if unknown := sorted(set(text) - set(letters)):
        raise ValueError(f"--expect has {''.join(unknown)!r}, but the model spells with A to Z")
    return [letters.index(letter) for letter in text]


def load_model(folder: Path | None = None) -> tuple[Weights, list[str]]:
    """The weights and the letters, from a folder or from huggingface.co."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    names = "model.safetensors", "vocab.json"
    if folder is None:
        from huggingface_hub import hf_hub_download

        weights, vocabulary = (Path(hf_hub_download(MODEL, name)) for name in names)
    else:
        weights, vocabulary = (folder / name for name in names)
    try:
        labels = json.loads(vocabulary.read_bytes())
        return load_file(weights), [n.replace("|", " ") for n in sorted(labels, key=labels.get)]
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{weights.parent} has a damaged file: {error}") from None


def speak(text: str) -> bytes:
    """A WAV file's contents."""
    if not shutil.which("espeak-ng"):
        raise ValueError("name a WAV file, or install espeak-ng to have a sentence spoken")
    return subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", text])


def load_speech(path: Path | None = None) -> np.ndarray:
    """The samples as the model hears them: mono, at its rate, and enough for one frame."""
    import soundfile
    import soxr

    contents = path.read_bytes() if path else speak(SENTENCE)
    try:
        channels, rate = soundfile.read(io.BytesIO(contents), dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"cannot read {path}: {error.error_string}") from None
    if not np.isfinite(channels).all():
        raise ValueError(f"{path} has samples that are NaN or infinite")
    samples = soxr.resample(channels.mean(axis=1), rate, RATE)
    return np.pad(samples, (0, max(SPAN - len(samples), 0)))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wav", nargs="?", type=Path, help=f"default: espeak-ng says {SENTENCE!r}")
    parser.add_argument("--expect", metavar="TEXT", help="also print the CTC loss of this text")
    parser.add_argument("--weights", type=Path, metavar="FOLDER", help=f"a copy of {MODEL}")
    parser.add_argument("--backend", help="default: from the configuration")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    args = parser.parse_args(arguments)
    try:
        support, samples = dnn.get_backend(args.backend), load_speech(args.wav)
        weights, letters = load_model(args.weights)
        labels = encode(args.expect or "", letters)
        net, start = Wav2Vec2(support, weights, args.dtype), time.perf_counter()
        logits = listen(net, samples)
    except (dnn.DnnError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as missing:
        sys.exit(f"error: {missing}. {ADVICE}")
    except KeyError as error:
        sys.exit(f"error: {args.weights} is not {MODEL}: it lacks {error}")

    print(decode(logits.numpy()[0], letters))
    seconds = time.perf_counter() - start
    if args.expect is not None:
        loss = ctc_loss(support, logits, labels)
        print(
            f"CTC loss: {loss:.3f}{', as the text is too long for the speech' * (loss == np.inf)}"
        )
    print(f"\nbackend: {support.name} ({support.version} on {support.device.name})")
    if support.device.is_simulated:
        print(f"time: {seconds:.0f} s of simulation, which says nothing about a GPU")
    else:
        print(f"time: {seconds:.2f} s with compiling, for {len(samples) / RATE:.1f} s of speech")


if __name__ == "__main__":
    main()
