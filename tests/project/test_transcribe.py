"""The speech example gives the logits of transformers' model, from files as users have them."""

import importlib
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from examples import transcribe

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", *" ETAONIHSRDLUMWCFGYPBVK'XJQZ"]
SAID = "THE CHILDREN ARE PLAYING IN THE GARDEN"


def lacking(what):
    (pytest.fail if os.environ.get("REQUIRE_SPEECH") else pytest.skip)(f"this needs {what}")


def need(*modules):
    """Imports them, and returns the last."""
    try:
        return [importlib.import_module(name) for name in modules][-1]
    except ModuleNotFoundError as missing:
        lacking(missing.name)


@pytest.fixture
def soundfile():
    return need("soxr", "soundfile")


@pytest.fixture(scope="module")
def printed():
    """The example's lines for its own sentence, and the modules that it imported."""
    need("soxr", "soundfile")
    if not shutil.which("espeak-ng"):
        lacking("espeak-ng")
    try:
        transcribe.load_model()
    except Exception as error:  # the client's errors have no common base
        lacking(f"a download of {transcribe.MODEL}: {type(error).__name__}")
    options = "--backend", "reference", "--expect", transcribe.SENTENCE
    command = sys.executable, "-X", "importtime", transcribe.__file__, *options
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout.splitlines(), {line.split()[-1] for line in result.stderr.splitlines()}


def peers_outputs(model, samples, labels):
    torch, transformers = need("torch"), need("transformers")
    extractor = transformers.Wav2Vec2FeatureExtractor()
    inputs = extractor(samples, sampling_rate=transcribe.RATE, return_tensors="pt")
    with torch.no_grad():
        return model.eval()(inputs.input_values.to(model.dtype), labels=torch.tensor([labels]))


def test_it_hears_its_own_sentence_without_pytorch(printed):
    lines, imported = printed
    assert lines[0] == SAID
    assert "dnnbackend" in imported
    assert not imported & {"torch", "transformers"}


def test_the_pretrained_logits_and_loss_are_pytorchs(reference, printed):
    """PyTorch runs in float64. In float32, the keys' bias puts it 2e-3 from its own answer."""
    model = need("torch", "transformers").Wav2Vec2ForCTC.from_pretrained(transcribe.MODEL)
    samples, (weights, letters) = transcribe.load_speech(), transcribe.load_model()
    want = peers_outputs(model.double(), samples, labels=[LETTERS.index(letter) for letter in SAID])
    logits = transcribe.listen(transcribe.Wav2Vec2(reference, weights), samples)
    assert letters == LETTERS
    assert_allclose(logits.numpy(), want.logits, rtol=0, atol=1e-3)
    assert_allclose(float(printed[0][1].removeprefix("CTC loss: ")), want.loss, atol=2e-3)


def test_random_weights_give_pytorchs_logits_and_loss(support):
    """A GPU runs the whole model on 10 s. Other devices run two blocks on a tenth of a second."""
    torch, transformers = need("torch"), need("transformers")
    is_short = support.device.is_host or support.device.is_simulated
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(num_hidden_layers=2 if is_short else 12)
    model = transformers.Wav2Vec2ForCTC(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:  # as zeros and ones, these would hide a fault
            parameter.data += 0.1 * torch.randn_like(parameter)
        elif name.endswith(("q_proj.weight", "k_proj.weight")):  # and so would even attention
            parameter.data *= 3
    samples = np.random.default_rng(0).random(2_000 if is_short else 160_000, np.float32)
    want = peers_outputs(model, samples, labels=[5, 9, 9])

    weights = {name: array.numpy() for name, array in model.state_dict().items()}
    logits = transcribe.listen(transcribe.Wav2Vec2(support, weights), samples)
    assert_allclose(logits.numpy(), want.logits, rtol=0, atol=1e-3)
    assert_allclose(transcribe.ctc_loss(support, logits, [5, 9, 9]), want.loss, rtol=1e-4)
    halved = transcribe.listen(transcribe.Wav2Vec2(support, weights, "float16"), samples)
    assert_allclose(halved.numpy(), want.logits, rtol=0, atol=0.1)


@pytest.mark.parametrize("frames", [1, 1500, 1501, 1601, 3000, 4700])
def test_the_pieces_of_a_long_recording_give_each_frame_once(reference, frames):
    class FirstSamples:
        support = reference

        def __call__(self, speech):
            return speech[:, : speech.shape[1] - transcribe.SPAN + 1 : transcribe.HOP, None]

    samples = np.arange(frames * transcribe.HOP + 200, dtype=np.float32)
    logits = transcribe.listen(FirstSamples(), samples).numpy()
    assert logits.ravel().tolist() == [transcribe.HOP * frame for frame in range(frames)]


@pytest.mark.parametrize(
    ("rate", "gains", "subtype", "format"),
    [
        (8_000, [1], "PCM_U8", "WAV"),
        (16_000, [1], "PCM_16", "WAV"),
        (44_100, [0, 2], "PCM_24", "WAVEX"),
        (22_050, [1, 1], "PCM_32", "WAV"),
        (48_000, [2, 1, 0], "FLOAT", "WAVEX"),
    ],
)
def test_any_wav_gives_the_same_samples(soundfile, tmp_path, rate, gains, subtype, format):
    def tone(rate):
        return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.wav", np.outer(tone(rate), gains), rate, subtype, format=format)
    samples = transcribe.load_speech(tmp_path / "a.wav")
    assert_allclose(samples[100:-100], tone(transcribe.RATE)[100:-100], atol=0.02)


@pytest.mark.parametrize("count", [0, 1, 300])
def test_a_very_short_wav_fills_one_frame(soundfile, tmp_path, count):
    soundfile.write(tmp_path / "a.wav", np.zeros(count), 44_100)
    assert transcribe.load_speech(tmp_path / "a.wav").shape == (transcribe.SPAN,)


@pytest.mark.parametrize(
    ("typed", "spelt"),
    [
        ("  Hello,\nworld! ", "HELLO WORLD"),
        (
            "It\u2019s a well-known \u201cfact\u201d \u2014 isn't it?",
            "IT'S A WELL KNOWN FACT ISN'T IT",
        ),
        ("say 'don't' (to the boys' dog)", "SAY DON'T TO THE BOYS' DOG"),
        ("...", ""),
    ],
)
def test_a_text_is_taken_as_it_is_typed(typed, spelt):
    assert "".join(LETTERS[label] for label in transcribe.encode(typed, LETTERS)) == spelt


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.wav", "No such file or directory: 'missing.wav'"),
        ("vocab.json", "cannot read vocab.json: Format not recognised"),
        ("nan.wav", "nan.wav has samples that are NaN"),
        ("a.wav --backend gpu", "gpu"),
        ("a.wav --weights missing", "missing"),
        ("a.wav --weights . --expect a", f"is not {transcribe.MODEL}"),
        ("a.wav --weights . --expect a2é", "'2É'"),
        ("", "install espeak-ng"),
    ],
)
def test_a_bad_argument_gets_one_line(soundfile, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("DNNBACKEND_BACKEND", "reference")
    soundfile.write("a.wav", [0.0], 8_000)
    soundfile.write("nan.wav", [np.nan], 8_000, "FLOAT")
    need("safetensors.numpy").save_file({"other": np.zeros(1)}, "model.safetensors")
    (tmp_path / "vocab.json").write_text('{"<pad>": 0, "A": 1}')
    with pytest.raises(SystemExit, match=r"^error: [^\n]*\Z") as raised:
        transcribe.main(arguments.split())
    assert cause in str(raised.value)
