"""Write real inputs for the zoo's models that have trained weights, one .npz for each call.

    python benches/samples.py ZOO [NAME ...]

ZOO/NAME.given is for `--inputs`, and errors are measured on ZOO/NAME.test, which has other texts
and photographs. Texts are Python's own documentation, and photographs come with scikit-image.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

# transformers would take kernels.py, beside this file, for the package of that name.
sys.path[:] = [
    folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parent
]

import numpy as np

COUNT = 16
PHOTOGRAPHS = {
    "given": ["astronaut.png", "coffee.png", "motorcycle_left.png", "camera.png"],
    "test": ["chelsea.png", "rocket.jpg", "coins.png", "hubble_deep_field.jpg"],
}


def texts(tokenizer):
    def make(like, part, rng):
        from transformers import AutoTokenizer

        encode, length = AutoTokenizer.from_pretrained(tokenizer), like["input_ids"].shape[1]
        pages = sorted({text for text in topics.values() if len(text) > 1500})[part == "test" :: 2]
        for page in rng.choice(pages, COUNT, replace=False):
            words = page.split()[rng.integers(50) :][
                : rng.integers(length // 4, length) if encode.pad_token else None
            ]
            encoded = encode(
                " ".join(words),
                max_length=length,
                truncation=True,
                padding=bool(encode.pad_token) and "max_length",
                return_tensors="np",
            )
            yield {
                name: np.asarray(encoded.get(name, array), array.dtype)
                for name, array in like.items()
            }

    return make


def photographs(mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225)):
    def make(like, part, rng):
        import skimage
        from PIL import Image

        ((name, array),) = like.items()
        for number in range(COUNT):
            image = Image.open(
                Path(skimage.__file__).parent / "data" / PHOTOGRAPHS[part][number % 4]
            ).convert("RGB")
            side = int(min(image.size) * rng.uniform(0.5, 1))
            left, top = (rng.integers(size - side + 1) for size in image.size)
            pixels = (
                np.asarray(
                    image.crop((left, top, left + side, top + side)).resize(array.shape[:1:-1])
                )
                / 255
            )
            yield {
                name: np.ascontiguousarray(
                    ((pixels - mean) / deviation).transpose(2, 0, 1)[None], "float32"
                )
            }

    return make


MODELS = {
    "minilm": texts("sentence-transformers/all-MiniLM-L6-v2"),
    "distilbert": texts("distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "gpt2_prefill": texts("distilbert/distilgpt2"),
    "resnet50": photographs(),
    "dinov2_small": photographs(),
}


def write(make, like):
    for part in "given", "test":
        (folder := like.with_suffix(f".{part}")).mkdir(exist_ok=True)
        for number, sample in enumerate(make(dict(np.load(like)), part, np.random.default_rng(0))):
            np.savez(folder / f"{number:02}.npz", **sample)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(MODELS):
        sys.exit(f"{__doc__}\nNames: {' '.join(MODELS)}")
    for name in sys.argv[2:] or MODELS:
        write(MODELS[name], Path(sys.argv[1], f"{name}.npz"))
