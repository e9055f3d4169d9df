"""A real model's log-probabilities through vLLM's HTTP server, from tiles and raw, at several batch sizes.

Each figure is a mean absolute difference over the tokens that both sides chose, up to their first
disagreement. transformers in float32 stands for the truth.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from urllib.error import URLError
from urllib.request import Request, urlopen

from sample import SMOL

TOPICS = ("tides", "compilers", "bread", "the Roman Empire", "vaccines", "chess", "volcanoes", "inflation")
QUESTIONS = [f"{ask} {topic}." for topic in TOPICS for ask in ("Tell me about", "Write a short poem on")]
BATCHES = (1, 16, 64, 256)
REPLY_LEN = 48


class Reply(NamedTuple):
    tokens: list[int]
    log_probabilities: list[float]


class Server(NamedTuple):
    process: "subprocess.Popen[bytes]"
    address: str

    def wait(self) -> None:
        while self.process.poll() is None:
            try:
                urlopen(f"{self.address}/health").close()
                return
            except (URLError, ConnectionError):
                time.sleep(0.2)
        sys.exit("A server stopped.")

    def complete(self, prompts: list[list[int]]) -> list[Reply]:
        settings = {"max_tokens": REPLY_LEN, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        body = json.dumps({"prompt": prompts, "return_token_ids": True, **settings}).encode()
        request = Request(f"{self.address}/v1/completions", body, {"Content-Type": "application/json"})
        with urlopen(request) as response:
            choices = sorted(json.load(response)["choices"], key=lambda choice: choice["index"])
        return [Reply(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]

    def replies(self, prompts: list[list[int]], batch: int) -> list[Reply]:
        if batch == 1:
            return [reply for prompt in prompts for reply in self.complete([prompt])]
        return self.complete(prompts * (batch // len(prompts)))[-len(prompts) :]


@contextmanager
def serving(model: str, *options: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *options]
    command += ["--host", "127.0.0.1", "--port", str(port), "--max-num-seqs", str(max(BATCHES))]
    # The two servers share the GPU, and a cached prefix would hide what a batch changes.
    command += ["--kv-cache-memory-bytes", str(1 << 30), "--gpu-memory-utilization", "0.05"]
    with subprocess.Popen([*command, "--no-enable-prefix-caching"]) as process:
        try:
            yield Server(process, f"http://127.0.0.1:{port}")
        finally:
            process.terminate()


def distance(ours: list[Reply], theirs: list[Reply]) -> float:
    differences = []
    for first, second in zip(ours, theirs, strict=True):
        for token, value, other_token, other_value in zip(*first, *second, strict=True):
            if token != other_token:
                break
            differences.append(abs(value - other_value))
    return statistics.mean(differences)


def in_float32(model: Any, prompts: list[list[int]], replies: list[Reply]) -> list[Reply]:
    import torch

    found = []
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = torch.tensor([prompt + reply.tokens], device=model.device)
        with torch.no_grad():
            all_tokens = model(tokens[:, :-1]).logits[0, -REPLY_LEN:].log_softmax(-1)
        found.append(Reply(reply.tokens, all_tokens.gather(1, tokens[0, -REPLY_LEN:, None])[:, 0].tolist()))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOL)
    model = parser.parse_args().model
    with ExitStack() as stack:
        servers = {
            "raw": stack.enter_context(serving(model)),
            "tiles": stack.enter_context(serving(model, "--quantization", "weightpack")),
        }
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        exact = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32").cuda()
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        replies: dict[tuple[str, int], list[Reply]] = {}
        for name, server in servers.items():
            server.wait()
            replies |= {(name, batch): server.replies(prompts, batch) for batch in BATCHES}
        print("| Server | Batch | From raw at batch 1 | From raw at this batch | From float32 |")
        print("|---|---|---|---|---|")
        for (name, batch), found in replies.items():
            others = replies["raw", 1], replies["raw", batch], in_float32(exact, prompts, found)
            cells = " | ".join(f"{distance(found, other):.4f}" for other in others)
            print(f"| {name} | {batch} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
