"""Write model families that the zoo lacks, small and with random weights, for `hunt.py`.

    python benches/families.py FOLDER [NAME ...]      all of them by default; about 1 GB

Needs the environment of `zoo.py`, and downloads nothing. Layers keep the widths that people deploy,
and deep stacks of equal layers are cut short.
"""

import sys
from functools import partial

import zoo  # before transformers, which it must keep from finding kernels.py

# isort: split
import timm
import torch
import torchvision
import transformers
from torch import nn
from zoo import Wrapped, calibrated, images, save

RECIPES = {}


def recipe(function):
    RECIPES[function.__name__] = function
    return function


def classifier(name, out, size=224, **options):
    net = calibrated(timm.create_model(name, **options), images(4, size, seed=1))
    return save(net, {"input": images(size=size)}, ["logits"], out)


for family, name, options in [
    ("densenet", "densenet121", {"block_config": (4, 6, 8, 4)}),
    ("regnet", "regnety_008", {}),
    ("resnext", "resnext26ts", {"size": 256}),
    ("res2net", "res2net50_26w_4s", {"layers": (1, 2, 2, 1)}),
    ("ghostnet", "ghostnet_100", {}),
    ("mobilevit", "mobilevit_xs", {"size": 256}),
    ("swin", "swin_tiny_patch4_window7_224", {"depths": (2, 2, 2, 2)}),
    ("levit", "levit_128s", {}),
    ("poolformer", "poolformer_s12", {"size": 160}),
    ("mixer", "mixer_s32_224", {}),
    ("edgenext", "edgenext_xx_small", {"size": 256}),
]:
    RECIPES[family] = partial(classifier, name, **options)

RECIPES["shufflenet"] = partial(zoo.vision, "shufflenet_v2_x1_0")
RECIPES["squeezenet"] = partial(zoo.vision, "squeezenet1_1")


@recipe
def googlenet(out):
    net = torchvision.models.googlenet(aux_logits=False, init_weights=False)
    return save(calibrated(net, images(4, seed=1)), {"input": images()}, ["logits"], out)


@recipe
def deeplab(out):
    net = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)
    net = Wrapped(calibrated(net, images(2, 320, seed=1)), lambda net, x: net(x)["out"])
    return save(net, {"input": images(size=320)}, ["classes"], out)


def detector(net, out):
    """With its post-processing. Random weights need wide scores to leave some boxes standing."""
    calibrated(net.backbone, images(2, 320, seed=1))
    for name, layer in net.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and ("cls_" in name or "classif" in name):
            nn.init.kaiming_normal_(layer.weight)

    def call(net, image):
        (found,) = net([image])
        return found["boxes"], found["scores"]

    picture = (images(size=320)[0] / 5 + 0.45).clamp(0, 1)
    return save(Wrapped(net, call), {"image": picture}, ["boxes", "scores"], out)


@recipe
def ssdlite(out):
    make = torchvision.models.detection.ssdlite320_mobilenet_v3_large
    return detector(make(weights_backbone=None, num_classes=6), out)


@recipe
def faster_rcnn(out):
    make = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
    return detector(make(weights_backbone=None, num_classes=6), out)


def video(net, out):
    clip = images(8, 64).transpose(0, 1)[None].contiguous()
    return save(calibrated(net, torch.cat([clip, clip.flip(3)])), {"clip": clip}, ["logits"], out)


@recipe
def r3d(out):
    return video(torchvision.models.video.r3d_18(), out)


@recipe
def r2plus1d(out):
    return video(torchvision.models.video.r2plus1d_18(), out)


@recipe
def raft(out):
    net = torchvision.models.optical_flow.raft_small()
    net = Wrapped(net, lambda net, a, b: net(a, b, num_flow_updates=2)[-1])
    return save(net, {"before": images(size=192), "after": images(1, 192, 1)}, ["flow"], out)


def transformer(model, inputs, out, dynamo=False, **config):
    """A model of transformers, by the name of its class. Only its first output is kept."""
    kind = getattr(transformers, model)
    net = kind(kind.config_class(**config))
    feeds = inputs()

    def call(net, *values):
        result = net(**dict(zip(feeds, values, strict=True)))
        return result if isinstance(result, torch.Tensor) else result[0]

    return save(Wrapped(net, call), feeds, ["output"], out, dynamo)


def words(count, mask=True):
    ids = {"input_ids": torch.randint(5, 4000, (1, count))}
    return ids | (
        {"attention_mask": (torch.arange(count) < count - 9).long()[None]} if mask else {}
    )


def pixels(size):
    return lambda: {"pixel_values": images(size=size)}


def noise(name, *shape):
    return lambda: {name: torch.randn(*shape)}


SMALL = {"hidden_size": 384, "num_hidden_layers": 2, "num_attention_heads": 6}
SMALL |= {"intermediate_size": 1536}
TEXT = SMALL | {"vocab_size": 4000}
PADDED = partial(words, 256)

for family, model, inputs, config in [
    (
        "deberta",
        "DebertaV2Model",
        PADDED,
        TEXT
        | {"relative_attention": True, "position_buckets": 128, "pos_att_type": ["p2c", "c2p"]},
    ),
    ("t5", "T5EncoderModel", PADDED, {"num_layers": 2, "vocab_size": 4000, "dynamo": True}),
    (
        "modernbert",
        "ModernBertModel",
        partial(words, 512),
        TEXT | {"num_hidden_layers": 3, "pad_token_id": 0, "dynamo": True},
    ),
    (
        "mobilebert",
        "MobileBertModel",
        partial(words, 128),
        {"num_hidden_layers": 4, "vocab_size": 4000},
    ),
    (
        "llama",
        "LlamaForCausalLM",
        PADDED,
        TEXT | {"num_key_value_heads": 2, "use_cache": False, "dynamo": True},
    ),
    (
        "mamba",
        "MambaModel",
        partial(words, 24, False),
        {
            "hidden_size": 384,
            "num_hidden_layers": 2,
            "vocab_size": 4000,
            "use_cache": False,
            "dynamo": True,
        },
    ),
    (
        "wav2vec2",
        "Wav2Vec2Model",
        noise("input_values", 1, 16000),
        SMALL | {"conv_dim": (256,) * 7},
    ),
    (
        "conformer",
        "Wav2Vec2ConformerModel",
        noise("input_values", 1, 32000),
        SMALL | {"conv_dim": (64,) * 7},
    ),
    (
        "hifigan",
        "SpeechT5HifiGan",
        noise("spectrogram", 1, 32, 80),
        {"upsample_initial_channel": 256, "initializer_range": 0.05},
    ),
    ("segformer", "SegformerForSemanticSegmentation", pixels(256), {"num_labels": 19}),
    (
        "depth_anything",
        "DepthAnythingForDepthEstimation",
        pixels(196),
        {
            "backbone_config": SMALL
            | {
                "model_type": "dinov2",
                "num_hidden_layers": 4,
                "out_indices": [1, 2, 3, 4],
                "reshape_hidden_states": False,
                "image_size": 196,
            },
            "initializer_range": 0.05,
        },
    ),
    (
        "swin2sr",
        "Swin2SRForImageSuperResolution",
        pixels(48),
        {"embed_dim": 60, "depths": [2, 2], "num_heads": [6, 6], "image_size": 48},
    ),
    (
        "timesformer",
        "TimesformerModel",
        noise("pixel_values", 1, 8, 3, 112, 112),
        SMALL | {"image_size": 112},
    ),
]:
    RECIPES[family] = partial(transformer, model, inputs, **config)


@recipe
def encodec(out):
    """The decoder of a neural audio codec: transposed convolutions and an LSTM."""
    net = transformers.EncodecModel(transformers.EncodecConfig()).decoder
    return save(net, {"codes": torch.randn(1, 128, 40)}, ["sound"], out)


@recipe
def deformable_detr(out):
    backbone = transformers.ResNetConfig(
        layer_type="basic", depths=[1] * 4, hidden_sizes=[32, 64, 128, 256], out_indices=[2, 3, 4]
    )
    config = {"backbone_config": backbone, "encoder_layers": 1, "decoder_layers": 2}
    config |= {"num_queries": 100, "disable_custom_kernels": True}
    return transformer("DeformableDetrForObjectDetection", pixels(256), out, True, **config)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(RECIPES):
        sys.exit(f"{__doc__}\nNames: {' '.join(RECIPES)}")
    zoo.main(RECIPES, *sys.argv[1:])
