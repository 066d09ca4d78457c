"""Transcribe up to 30 seconds of English with whisper-tiny."""

import argparse
import copy
import shutil
import subprocess
import tempfile

import extras  # noqa: F401
import numpy as np
from comparing import check, race
from scipy import signal
from scipy.io import wavfile
from transformers import WhisperForConditionalGeneration, WhisperProcessor

MODEL, RATE = "openai/whisper-tiny", 16_000
SENTENCE = "The weather will be cold tomorrow, so remember to take a warm coat with you."


def load(wav):
    """One channel at the model's rate, between -1 and 1."""
    rate, samples = wavfile.read(wav)
    sound = samples.reshape(len(samples), -1).mean(1)
    sound = signal.resample_poly(sound - sound.mean(), RATE, rate)
    return sound / (np.abs(sound).max() or 1)


def spoken(text):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["flite", "-voice", "rms", "-t", text, f"{folder}/speech.wav"], check=True)
        return load(f"{folder}/speech.wav")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wav", nargs="?", help="default: a sentence that flite speaks")
wav = parser.parse_args().wav
if not wav and not shutil.which("flite"):
    parser.error("give a WAV file, or install the speech synthesiser flite")

processor = WhisperProcessor.from_pretrained(MODEL)
sound = load(wav) if wav else spoken(SENTENCE)
spectrogram = processor(sound, sampling_rate=RATE, return_tensors="pt")
stock = WhisperForConditionalGeneration.from_pretrained(MODEL)

# `generate` calls the encoder once, and then the whole model for each token.
compiled = copy.deepcopy(stock)
for module in compiled.get_encoder(), compiled:
    module.compile(backend="jitdnn", options={"freeze": True})


def transcribe(model):
    return model.generate(**spectrogram, language="en")[0]


expected, tokens = race(transcribe, stock, compiled)
check("tokens", expected, tokens, tolerance=0)
print(processor.decode(tokens, skip_special_tokens=True).strip())
