"""Stock models give PyTorch's answers through the one line, and little is left to PyTorch."""

import pytest

from tests.torch.compiler.helpers import assert_same, compiled, nn, ours, torch

pytestmark = pytest.mark.slow

# What may be left. The rest of PyTorch's calls must work on integers or masks.
LOOKUPS = {"embedding", "index", "gather", "index_select"}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LAYERS |= {"intermediate_size": 64}
TEXT = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, **LAYERS, "num_key_value_heads": 1, "head_dim": 16}
SPEECH = {**LAYERS, "conv_dim": [16] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 2]}
SPEECH |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
STAGES = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}
PATCHES = {**LAYERS, "image_size": 32, "patch_size": 8}
WINDOWS = {"image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 2], "window_size": 4}
ARCHITECTURES = {
    "ResNet": STAGES,
    "RegNet": {**STAGES, "groups_width": 8},
    "ConvNext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "ConvNextV2": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "MobileNetV2": {"depth_multiplier": 0.25, "initializer_range": 0.3},
    "Segformer": {"hidden_sizes": [8, 16, 20, 32], "depths": [1] * 4},
    "Swin": {**WINDOWS, "num_heads": [2, 2]},
    "Swinv2": {**WINDOWS, "num_heads": [2, 2]},
    "ViT": PATCHES,
    "Dinov2": {**PATCHES, "image_size": 48},
    "CLIPVision": PATCHES,
    "Bert": {**TEXT, **LAYERS},
    "Roberta": {**TEXT, **LAYERS},
    "DebertaV2": {**TEXT, **LAYERS},
    "GPT2": {**TEXT, "n_embd": 32, "n_layer": 2, "n_head": 2},
    "GPTNeoX": {**TEXT, **LAYERS},
    "Llama": DECODER,
    "Gemma2": DECODER,
    "Qwen3": DECODER,
    "T5Encoder": {**TEXT, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2},
    "Wav2Vec2": SPEECH,
    "Hubert": SPEECH,
    "Wav2Vec2Conformer": SPEECH,
}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def inputs_for(model, side=32, samples=400):
    if (name := model.main_input_name) != "input_ids":
        shape = (2, 3, side, side) if name == "pixel_values" else (2, samples)
        return {name: torch.randn(shape, device=model.device)}
    mask = torch.tensor([[1] * 9, [1] * 6 + [0] * 3], device=model.device)
    return {name: torch.randint_like(mask, 3, 50), "attention_mask": mask}


def assert_near(got, want, share):
    """Errors add up through the layers, so they go by the largest value."""
    assert_same(got, want, rtol=0, atol=share * float(want.abs().max()))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_random_weights(transformers, place, name, freeze):
    kind = getattr(transformers, f"{name}Model")
    stock = kind(kind.config_class(**ARCHITECTURES[name])).to(place).eval()
    model, inputs = compiled(stock, freeze), inputs_for(stock)
    account = ours.explain(model, **inputs)
    heavy = ("graph", "conv", "linear", "mm", "matmul", "attention", "_norm", "softmax", "pool")
    assert not [each for each in account.left if any(part in each[0] for part in heavy)]
    assert account.programs
    assert_near(model(**inputs)[0], stock(**inputs)[0], 2e-5)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("settings", [{}, {"norm_first": True, "activation": "gelu"}])
def test_pytorchs_own_transformer(place, settings):
    stock = nn.Transformer(16, 2, 1, 1, 32, batch_first=True, device=place, **settings).eval()
    source, target = torch.randn(2, 2, 5, 16, device=place)
    mask = nn.Transformer.generate_square_subsequent_mask(5, place)
    model = compiled(lambda *sequences, **masks: stock(*sequences, **masks))
    inputs = {"tgt_mask": mask, "tgt_is_causal": True}
    account = ours.explain(model, source, target, **inputs)
    assert (len(account.programs), account.left) == (1, {})
    assert_near(model(source, target, **inputs), stock(source, target, **inputs), 2e-5)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("AutoModelForImageClassification", "microsoft/resnet-50"),
        ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
        ("AutoModelForMaskedLM", "google-bert/bert-base-uncased"),
        ("AutoModelForCTC", "facebook/wav2vec2-base-960h"),
    ],
)
def test_pretrained_weights(transformers, kind, name, freeze):
    """PyTorch runs in float64, since its float32 wav2vec2 is 2e-3 from its own answer."""
    try:
        stock = getattr(transformers, kind).from_pretrained(name).eval()
    except OSError as error:
        pytest.skip(f"this needs a download of {name}: {type(error).__name__}")
    model, inputs = compiled(stock, freeze), inputs_for(stock, side=224, samples=16_000)
    account, got = ours.explain(model, **inputs), model(**inputs).logits
    assert len(account.programs) == 1
    assert all(op in LOOKUPS or "bool" in why or "bitwise" in op for op, why in account.left)
    assert sum(account.left.values()) < 0.05 * sum(account.ours.values())
    wide = {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()}
    assert_near(got, stock.double()(**wide).logits.float(), 1e-4)
