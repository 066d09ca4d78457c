"""Generate text with quantized weights, beside eager PyTorch in f32, and compare perplexities.

The text for the perplexity is the language reference that Python carries for `help`.
"""

import argparse
import copy
import math
import statistics
import time
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import jitdnn.torch
from jitdnn.tuning.timing import Ratio, wait_for_idle_workers

PROMPT = "The lighthouse keeper opened the door and"
WINDOW, TURN_TOKENS = 512, 16


class Stopwatch:
    """A streamer for `generate`, which gives it the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        self.seconds = [later - earlier for earlier, later in pairwise(self.times[1:])]


def token_seconds(model: Any, prompt: Any, count: int) -> list[float]:
    """For each of so many tokens after the first, which comes with the prompt."""
    wait_for_idle_workers()
    watch, lengths = Stopwatch(), {"min_new_tokens": count + 1, "max_new_tokens": count + 1}
    model.generate(**prompt, **lengths, do_sample=False, pad_token_id=0, streamer=watch)
    return watch.seconds


def speed(stock: Any, model: Any, prompt: Any, rounds: int) -> list[str]:
    """Each round goes on for longer. Only its last tokens meet lengths that are new to jitdnn."""
    model.compile(backend="jitdnn", options={"freeze": True, "fallback": False})
    token_seconds(model, prompt, TURN_TOKENS)
    eager, new, known = [], [], []
    for count in range(2 * TURN_TOKENS, (2 + rounds) * TURN_TOKENS, TURN_TOKENS):
        eager.append(statistics.median(token_seconds(stock, prompt, count)[-TURN_TOKENS:]))
        for own in new, known:
            own.append(statistics.median(token_seconds(model, prompt, count)[-TURN_TOKENS:]))
    rates = [f"{1 / statistics.median(each):.0f}" for each in (eager, new)]
    return rates + [f"{Ratio.of(eager, each).median:.2f}" for each in (new, known)]


def perplexity(model: Any, windows: torch.Tensor) -> float:
    return math.exp(statistics.fmean(model(x, labels=x).loss.item() for x in windows.split(1)))


def windows_of_text(tokenizer: Any, count: int) -> torch.Tensor:
    text = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens.unfold(0, WINDOW, WINDOW)
    return windows[:: len(windows) // count][:count]


def quantized(stock: Any, bits: int, options: Any) -> Any:
    """With 4 bits, the output layer keeps 8, since it would lose the most."""
    model, settings = copy.deepcopy(stock), {"quantize_activations": not options.float_activations}
    if bits == 4:
        head, groups = model.get_output_embeddings(), {"group_size": 32, "zero_points": True}
        jitdnn.torch.quantize(model, 4, **groups, **settings, filter=lambda _, it: it is not head)
    return model if bits == 32 else jitdnn.torch.quantize(model, 8, **settings)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4], choices=[32, 8, 4])
    parser.add_argument("--float-activations", action="store_true")
    parser.add_argument("--only", choices=["speed", "perplexity"])
    parser.add_argument("--windows", type=int, default=8, help=f"each has {WINDOW} tokens")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    stock = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    print(f"{options.model}, {torch.get_num_threads()} threads")
    if options.only != "speed":
        windows = windows_of_text(tokenizer, options.windows)
        usual = perplexity(stock, windows)
        print(f"\n| Bits | Perplexity | Over f32's {usual:.3f} |\n|---|--:|--:|")
        for bits in options.bits:
            own = perplexity(quantized(stock, bits, options), windows)
            print(f"| {bits} | {own:.3f} | {own / usual - 1:+.1%} |", flush=True)
    if options.only != "perplexity":
        print("\n| Bits | Eager f32, tokens/s | jitdnn | Speed-up | At lengths that it has met |")
        print("|---|--:|--:|--:|--:|")
        prompt = tokenizer(PROMPT, return_tensors="pt")
        for bits in options.bits:
            torch.compiler.reset()
            cells = speed(stock, quantized(stock, bits, options), prompt, options.rounds)
            print(f"| {bits} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
