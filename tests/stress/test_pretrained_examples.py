"""The examples on models from Hugging Face. Each fails if its results differ from PyTorch's."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from tests.sweeps import slow
from tests.torch.test_torch_examples import run

pytestmark = slow
pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
wavfile = pytest.importorskip("scipy.io.wavfile")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def download(model):
    try:
        hub.hf_hub_download(model, "model.safetensors")
    except OSError as failure:
        pytest.skip(f"the model could not be downloaded: {failure}")


def run_on(model, example, *arguments):
    download(model)
    output = run(example, *arguments)
    assert re.search(r"PyTorch \d+ ms, jitdnn \d+ ms", output)
    return output


def test_the_search_finds_the_answer():
    output = run_on(MINILM, "sentence_search.py", "What makes the ocean rise and fall?")
    assert "The tide comes in" in output


def test_resnet_sees_a_palace():
    assert re.search(r"(9\d|100)% palace", run_on("microsoft/resnet-50", "resnet50.py"))


def test_the_story_goes_on():
    assert "the door and saw a man" in run_on("distilbert/distilgpt2", "text_generation.py")


@pytest.mark.parametrize("bits", ["8", "4"])
def test_the_quantized_model_answers(bits):
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "Paris" in run("chat.py", "What is the capital of France?", "--bits", bits)


def test_fine_tuning_lowers_the_loss():
    first, *_, last = re.search("Losses: (.*)", run_on(MINILM, "fine_tuning.py"))[1].split()
    assert float(last) < float(first) / 4


@pytest.mark.skipif(not shutil.which("flite"), reason="needs the speech synthesiser flite")
class TestTranscription:
    def test_of_its_own_sentence(self):
        assert "take a warm coat" in run_on("openai/whisper-tiny", "transcription.py")

    def test_of_a_stereo_file_at_another_rate(self, tmp_path):
        wav = tmp_path / "speech.wav"
        subprocess.run(
            ["flite", "-voice", "slt", "-t", "Please close the window.", wav], check=True
        )
        rate, samples = wavfile.read(wav)
        wavfile.write(wav, 3 * rate, np.stack([samples.repeat(3)] * 2, axis=1))
        assert "close the window" in run_on("openai/whisper-tiny", "transcription.py", wav)
