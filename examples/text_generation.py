"""Continue a text with distilgpt2. Its cache of keys and values grows with every token."""

import argparse
import copy

import extras  # noqa: F401
from comparing import check, race
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="The lighthouse keeper opened the door and")
parser.add_argument("--tokens", type=int, default=40, help="how many to add")
arguments = parser.parse_args()

tokenizer, stock = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
prompt = tokenizer(arguments.prompt, return_tensors="pt")

# `generate` calls the model itself, so it is compiled in place.
compiled = copy.deepcopy(stock)
compiled.compile(backend="jitdnn", options={"freeze": True})


def generate(model):
    settings = {"no_repeat_ngram_size": 2, "pad_token_id": tokenizer.eos_token_id}
    return model.generate(**prompt, max_new_tokens=arguments.tokens, **settings)[0]


expected, tokens = race(generate, stock, compiled)
check("tokens", expected, tokens, tolerance=0)
print(tokenizer.decode(tokens))
