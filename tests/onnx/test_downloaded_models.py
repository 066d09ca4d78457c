"""Published models, against ONNX Runtime. They are downloaded by name."""

import numpy as np
import pytest

from jitdnn.onnx import InferenceSession
from tests.sweeps import slow


def sessions(repository, file):
    path = pytest.importorskip("huggingface_hub").hf_hub_download(repository, file)
    return InferenceSession(path), pytest.importorskip("onnxruntime").InferenceSession(path)


def difference(pair, feed):
    found, expected = (session.run(None, feed)[0] for session in pair)
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


# One activation that rounds the other way changes all later ones, so the second limit is wide.
@slow
@pytest.mark.parametrize(("file", "limit"), [("model", 1e-5), ("model_quantized", 0.1)])
def test_sentence_embeddings(file, limit):
    pair = sessions("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")
    for shape in (1, 11), (3, 40), (2, 17):
        ids = np.random.default_rng(shape).integers(1000, 20_000, shape)
        mask = (np.arange(shape[1]) < shape[1] - np.arange(shape[0])[:, None]).astype(np.int64)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        assert difference(pair, feed) < limit


@slow
def test_speech_whose_length_the_model_predicts():
    pair = sessions("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    for count in 21, 33:
        phonemes = np.random.default_rng(count).integers(1, 100, (1, count))
        without_noise = np.float32([0, 1, 0])
        feed = {"input": phonemes, "input_lengths": np.int64([count]), "scales": without_noise}
        assert difference(pair, feed) < 1e-3
