"""Trains SmolLM2-135M in one process, and serves it from another that takes each step's weights as it goes.

    python examples/train_and_serve.py train PLACE &
    python examples/train_and_serve.py serve PLACE

PLACE is an empty folder, or an unused prefix in an object store. The trainer teaches the model one answer.
Both sides print a digest of each version, and the server prints its answer too.
"""

import argparse
import hashlib
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from weightpack.sync import Publisher, Subscriber

QUESTION, ANSWER = "The best way to send weights is", " to send only what has changed."


def digest(weights: Iterable[torch.Tensor]) -> str:
    total = hashlib.sha256()
    for weight in weights:
        total.update(weight.detach().bfloat16().cpu().view(torch.uint8).numpy().data)
    return total.hexdigest()[:12]


def train(model: Any, tokenizer: Any, place: str, steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    tokens = tokenizer(QUESTION + ANSWER, return_tensors="pt").input_ids.to(model.device)
    # The trainer's weights are f32, and the server's bf16.
    publisher = Publisher(place, dtype=torch.bfloat16)
    for _ in range(steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        version = publisher.publish(model)
        print(f"published {version} ({digest(model.parameters())}), loss {loss.item():.3f}", flush=True)


def serve(model: Any, tokenizer: Any, place: str, steps: int) -> None:
    question = tokenizer(QUESTION, return_tensors="pt").to(model.device)

    def answer() -> str:
        tokens = model.generate(**question, max_new_tokens=7, do_sample=False)[0]
        return str(tokenizer.decode(tokens[question.input_ids.shape[1] :]))

    subscriber = Subscriber(place)
    with ThreadPoolExecutor(1) as fetcher:
        while (subscriber.version or 0) < steps:
            fetching = fetcher.submit(subscriber.fetch, model)
            # The model goes on answering while the update is downloaded, checked and decoded.
            answer()
            while not fetching.done():
                answer()
            if fetching.result() is not None:
                began = time.perf_counter()
                version = subscriber.apply()
                pause = 1e3 * (time.perf_counter() - began)
                held = digest(model.parameters())
                print(f"serving {version} ({held}) after a pause of {pause:.0f} ms: {answer()!r}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("role", choices=["train", "serve"])
    parser.add_argument("place")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rate", type=float, default=1e-5)
    arguments = parser.parse_args()
    dtype = torch.float32 if arguments.role == "train" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    if arguments.role == "train":
        train(model, tokenizer, arguments.place, arguments.steps, arguments.rate)
    else:
        serve(model, tokenizer, arguments.place, arguments.steps)


if __name__ == "__main__":
    main()
