"""Small forms of published architectures, with random weights, compiled and against eager."""

import copy
from functools import partial

import pytest

from tests.sweeps import slow

pytestmark = slow
torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

WIDTHS = {"hidden_size": 32, "intermediate_size": 48}
LAYERS = {**WIDTHS, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**LAYERS, "vocab_size": 99}
DECODER = {**TEXT, "num_key_value_heads": 2, "use_cache": False}
SPELLED_OUT = {"attn_implementation": "eager"}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}


def text(n):
    """The second sentence is padded."""
    mask = torch.arange(n) < torch.tensor([[n], [n - 3]])
    return {"input_ids": torch.randint(3, 99, (2, n)), "attention_mask": mask.long()}


def translation(n):
    return {**text(n), "decoder_input_ids": torch.randint(99, (2, n - 4))}


def images(n):
    return {"pixel_values": torch.randn(2, 3, 4 * n, 4 * n + 8)}


def batch_of_images(n):
    """PyTorch takes minutes to trace windows on an image whose sides are symbols."""
    pixels = torch.randn(n - 8, 3, 32, 40)
    torch._dynamo.mark_static(pixels, [1, 2, 3])
    return {"pixel_values": pixels}


def captioned(n):
    return {**text(n), "pixel_values": torch.randn(3, 3, 16, 16)}


def sound(n):
    return {"input_values": torch.randn(2, 40 * n)}


def case(model, inputs, **settings):
    return lambda: getattr(hf, model)(getattr(hf, model).config_class(**settings)), inputs


t5 = partial(case, "T5ForConditionalGeneration", translation, vocab_size=99, use_cache=False)
ARCHITECTURES = {
    "llama": case("LlamaForCausalLM", text, **DECODER),
    "llama-eager": case("LlamaForCausalLM", text, **DECODER, **SPELLED_OUT),
    "qwen": case("Qwen3ForCausalLM", text, **DECODER, head_dim=8),
    "mistral": case("MistralForCausalLM", text, **DECODER, sliding_window=5),
    "bert-eager": case("BertForMaskedLM", text, **TEXT, **SPELLED_OUT),
    "gpt2-eager": case("GPT2LMHeadModel", text, **TEXT, **SPELLED_OUT, use_cache=False),
    "t5": t5(d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4),
    "deberta": case(
        "DebertaV2Model",
        text,
        **TEXT,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
    ),
    "swin": case(
        "SwinModel", batch_of_images, embed_dim=16, depths=[2, 1], num_heads=[2, 4], window_size=4
    ),
    "convnext": case("ConvNextModel", images, num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]),
    "regnet": case("RegNetForImageClassification", images, **RESNET, groups_width=8),
    "efficientnet": case(
        "EfficientNetModel",
        images,
        width_coefficient=1.0,
        depth_coefficient=1.0,
        hidden_dim=1280,
        kernel_sizes=[3, 5],
        in_channels=[32, 16],
        out_channels=[16, 24],
        strides=[1, 2],
        num_block_repeats=[1, 2],
        expand_ratios=[1, 2],
        initializer_range=0.5,
    ),
    "segformer": case(
        "SegformerForSemanticSegmentation",
        images,
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[16, 32],
        decoder_hidden_size=16,
    ),
    "detr": case(
        "DetrForObjectDetection",
        images,
        backbone_config={"model_type": "resnet", **RESNET},
        d_model=32,
        encoder_layers=1,
        decoder_layers=1,
        encoder_ffn_dim=48,
        decoder_ffn_dim=48,
        num_queries=5,
    ),
    "clip": case(
        "CLIPModel",
        captioned,
        text_config={**TEXT, "num_hidden_layers": 1, "eos_token_id": 2, "bos_token_id": 1},
        vision_config={**LAYERS, "num_hidden_layers": 1, "image_size": 16, "patch_size": 4},
        projection_dim=16,
    ),
    "wav2vec2": case(
        "Wav2Vec2ForCTC",
        sound,
        **LAYERS,
        conv_dim=[16, 16],
        conv_stride=[5, 2],
        conv_kernel=[10, 3],
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
        apply_spec_augment=False,
    ),
}


def without_chance(model):
    """Dropout draws other numbers when it is compiled. Modules keep its rate in many ways."""
    for owner in model.config, *model.modules():
        for name, value in vars(owner).items():
            if isinstance(value, float) and (name == "p" or "drop" in name):
                setattr(owner, name, 0.0)
    return model


def outcome(model, inputs):
    """The first result, and in training the gradients, with zeros for parameters that have none."""
    with torch.set_grad_enabled(model.training):
        result = model(**inputs)[0]
    if not model.training:
        return [result]
    model.zero_grad()
    result.backward(torch.arange(result.numel()).sin().view_as(result))
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return [result, torch.cat([each.flatten() for each in gradients])]


@pytest.mark.parametrize("lengths", [[12], [12, 14, 10, 15]], ids=["static", "dynamic"])
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_matches_eager_with_no_fallback(name, trains, lengths):
    torch.compiler.reset()
    torch.manual_seed(0)
    make_model, make_inputs = ARCHITECTURES[name]
    model = without_chance(make_model()).train(trains)
    options = {"fallback": False, "freeze": not trains}
    compiled = torch.compile(
        copy.deepcopy(model), backend="jitdnn", options=options, dynamic=len(lengths) > 1
    )
    for inputs in map(make_inputs, lengths):
        for own, expected in zip(outcome(compiled, inputs), outcome(model, inputs), strict=True):
            assert (own - expected).norm() <= 1e-4 * expected.norm()
