"""Answer a question with SmolLM2, word by word, with its weights in 8, 4 or 32 bits."""

import argparse

import extras  # noqa: F401
import torch
from comparing import timed
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import jitdnn.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="Why does the moon change its shape?")
parser.add_argument("--bits", type=int, default=8, choices=[8, 4, 32])
parser.add_argument("--tokens", type=int, default=100, help="the most that the answer may have")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

if arguments.bits == 4:
    # The output layer would lose the most, so it is left for the next call.
    settings = {"group_size": 32, "zero_points": True, "quantize_activations": True}
    jitdnn.torch.quantize(model, 4, **settings, filter=lambda name, layer: name != "lm_head")
if arguments.bits < 32:
    jitdnn.torch.quantize(model, 8, quantize_activations=True)
# `generate` calls the model itself, so it is compiled in place.
model.compile(backend="jitdnn", options={"freeze": True})

chat = [{"role": "user", "content": arguments.question}]
prompt = tokenizer.apply_chat_template(
    chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)

print("Compiling...", flush=True)
model.generate(**prompt, min_new_tokens=4, max_new_tokens=4)

words = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
tokens, seconds = timed(
    lambda: model.generate(**prompt, max_new_tokens=arguments.tokens, streamer=words)
)
count = tokens.shape[1] - prompt.input_ids.shape[1]
print(f"\n{count} tokens, {count / seconds:.0f} a second")
