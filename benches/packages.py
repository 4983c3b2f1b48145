"""fastembed, Piper and Optimum's Whisper, unchanged, through the stand-in and in ONNX Runtime.

    pip install fastembed piper-tts optimum-onnx    # best in an environment of their own
    python benches/packages.py FOLDER [NAME ...]

Models are downloaded, exported and cached in FOLDER, so the first run takes minutes more. Each
engine has a process of its own, and they take turns. It exits with 1 unless every answer is ONNX
Runtime's, every session is compiled, and every package is faster.
"""

import gc
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from common import THREADS, alternate, headings, row

ROUNDS, TURN_S = 3, 0.5
SENTENCES = [
    "The lighthouse keeper climbed the stairs every evening, and wrote the weather in a book.",
    "Ships pass.",
    "When the fog came in from the sea, the village could hear the horn for many miles around.",
    "Nobody remembers who planted the apple trees behind the old station.",
]


def session_options():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return options


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, str(folder / "fastembed"), THREADS)
    texts = [" ".join(SENTENCES[: 1 + n % 4] * (1 + n // 16)) for n in range(32)]
    return lambda: np.stack([*model.embed(texts), *model.query_embed(SENTENCES[1])])


def piper(_):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", file + s) for s in ("", ".json"))
    )
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def speak():
        chunks = voice.synthesize(" ".join(SENTENCES), without_noise)
        return np.concatenate([chunk.audio_float_array for chunk in chunks])

    return speak


def whisper(folder):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import WhisperProcessor, logging

    logging.set_verbosity_error()
    options = {"session_options": session_options(), "use_merged": True}
    model = ORTModelForSpeechSeq2Seq.from_pretrained(folder / "whisper", **options)
    processor = WhisperProcessor.from_pretrained(folder / "whisper")
    features = processor(np.load(folder / "speech.npy"), sampling_rate=16000, return_tensors="pt")
    return lambda: model.generate(**features, num_beams=3, language="en").numpy()


def prepare_whisper(folder):
    """Export the model, and have Piper say what it is to hear."""
    if not (folder / "whisper/decoder_model_merged.onnx").exists():
        from optimum.exporters.onnx import main_export

        task = "automatic-speech-recognition-with-past"
        main_export("openai/whisper-tiny", folder / "whisper", task, do_validation=False)
    if not (folder / "speech.npy").exists():
        speech = piper(folder)()
        places = np.arange(0, len(speech), 22050 / 16000)
        np.save(folder / "speech.npy", np.interp(places, np.arange(len(speech)), speech))


#: Each package's job, and the error allowed as a share of the answer's largest value.
PACKAGES = {"fastembed": (fastembed, 1e-4), "piper": (piper, 2e-3), "whisper": (whisper, 0)}
state = {}


def start(name, folder, stands_in):
    """Return the answer, and the time that opening one of the sessions again takes at most."""
    if stands_in:
        import tunebook.compat.onnxruntime

        tunebook.compat.onnxruntime.install()
    import onnxruntime

    state["job"] = PACKAGES[name][0](folder)
    answer, opening_s = state["job"](), []
    for session in [o for o in gc.get_objects() if type(o) is onnxruntime.InferenceSession]:
        assert not stands_in or (session.is_compiled and session._real is None)
        started = time.perf_counter()
        onnxruntime.InferenceSession(session._model_path, session.get_session_options())
        opening_s.append(time.perf_counter() - started)
    return answer, max(opening_s)


def work():
    state["job"]()


def compare(name, folder):
    process = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    if name == "whisper":
        with process() as pool:
            pool.submit(prepare_whisper, folder).result()
    with process() as theirs, process() as ours:
        wanted, their_opening_s = theirs.submit(start, name, folder, False).result()
        got, opening_s = ours.submit(start, name, folder, True).result()
        rivals = {pool: lambda pool=pool: pool.submit(work).result() for pool in (theirs, ours)}
        (their_s, _), (seconds, speed) = alternate(rivals, ROUNDS, TURN_S).values()
    error = np.abs(got - wanted).max() / np.abs(wanted).max() if got.shape == wanted.shape else 1
    times = (f"{s * 1e3:.0f} ms" for s in (their_s, seconds, their_opening_s, opening_s))
    row(name, f"{speed:.2f}", *times, f"{error:.1e}")
    return error <= PACKAGES[name][1] and speed > 1


def main(folder, *names):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    os.environ["TUNEBOOK_CACHE_DIR"] = str(folder / "cache")
    headings("Package", "Speed", "ONNX Runtime", "Ours", "Its session opens in", "Ours in", "Error")
    verdicts = [compare(name, folder) for name in names or PACKAGES]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
