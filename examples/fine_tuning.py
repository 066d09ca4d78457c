"""Fine-tune all-MiniLM-L6-v2 to tell praise from complaints. Each batch has its own length."""

import argparse
import copy

import extras  # noqa: F401
import torch
from comparing import check, print_times, timed
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = ["soup", "hotel room", "second act of the play", "view from the top of the old tower"]
OPINIONS = {
    0: ["awful", "dull", "a waste of money", "far worse than we had been told"],
    1: ["lovely", "superb", "worth every penny", "even better than we had hoped"],
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=16)
steps = parser.parse_args().steps

# Dropout is off, since the two models would draw different masks.
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
stock = AutoModelForSequenceClassification.from_pretrained(
    MODEL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
)
compiled = torch.compile(copy.deepcopy(stock), backend="jitdnn")


def reviews(thing):
    pairs = [(f"The {thing} was {each}.", label) for label in OPINIONS for each in OPINIONS[label]]
    texts, labels = zip(*pairs, strict=True)
    return {**tokenizer(texts, padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}


def train(model):
    """The loss of each step, and the seconds of the quickest."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)

    def step(batch):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    results = [timed(step, reviews(THINGS[n % len(THINGS)])) for n in range(steps)]
    losses, seconds = zip(*results, strict=True)
    return torch.tensor(losses), min(seconds)


(expected, eager_seconds), (losses, own_seconds) = train(stock), train(compiled)
print("Losses:", *(f"{loss:.3f}" for loss in losses))
print_times(eager_seconds, own_seconds)
check("losses", expected, losses)
