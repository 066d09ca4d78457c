"""Find the sentence that answers a question, with all-MiniLM-L6-v2. Each has its own length."""

import argparse

import extras  # noqa: F401
import torch
from comparing import check, race
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Owls hunt at night.",
    "The last train to the coast leaves at ten.",
    "Bread rises because yeast turns sugar into gas.",
    "A compiler translates a program into instructions that a processor can run.",
    "The tide comes in twice a day, as the moon pulls the sea towards it.",
    "Plant tulips in autumn, a hand deep, in a sunny bed where the rain drains away quickly.",
    "After three days of snow the pass was closed, and the drivers had to wait in the village "
    "until a plough came up from the valley.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="Why does dough swell?")
question = parser.parse_args().question

tokenizer, stock = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
compiled = torch.compile(stock, backend="jitdnn", options={"freeze": True})
texts = [tokenizer(each, truncation=True, return_tensors="pt") for each in [question, *SENTENCES]]


@torch.no_grad()
def embed(model):
    means = [model(**text).last_hidden_state.mean(1) for text in texts]
    return functional.normalize(torch.cat(means))


expected, embeddings = race(embed, stock, compiled)
check("embeddings", expected, embeddings, tolerance=1e-5)
similarity, best = (embeddings[1:] @ embeddings[0]).max(0)
print(f"{question} {SENTENCES[best]} (similarity {similarity:.2f})")
