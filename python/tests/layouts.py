"""Seeded folders of a tiny model, laid out in the many ways that transformers takes or refuses.

Every weight file has values of its own, so the wrong choice of file gives the wrong model.
"""

import json
import random

import peft
import torch
import transformers
from safetensors.torch import save_file

CONFIG = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 12,
    "architectures": ["LlamaForCausalLM"],
}
with torch.device("meta"):
    SHAPES = {
        name: weight.shape
        for name, weight in transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG))
        .state_dict()
        .items()
    }
HEAD, QUERY = "lm_head.weight", "model.layers.0.self_attn.q_proj.weight"


class Layout:
    """Writes `root`. `options` are the arguments to load it with."""

    def __init__(self, seed, root):
        self.random, self.values = random.Random(seed), torch.Generator().manual_seed(seed)
        self.options = {}
        self.folder = root
        if self.chance(0.15):
            root.mkdir()
            self.write(root / "model.safetensors", self.weights())
            self.write_config(root, {})
            self.folder, self.options["subfolder"] = root / "part", "part"
        self.folder.mkdir()

        names = []
        for variant in [None] + ["fp16"] * self.chance(0.3):
            for stem, extension in ("model", "safetensors"), ("pytorch_model", "bin"):
                infix = f".{variant}" if variant else ""
                if self.chance(0.4):
                    names.append(self.write(self.folder / f"{stem}{infix}.{extension}", self.weights()))
                if self.chance(0.4):
                    index = f"{stem}.{extension}.index{infix}.json"
                    names.append(self.write_shards(index, stem + infix, extension))
            if variant and self.chance(0.6):
                self.options["variant"] = variant
        for stray in (
            "consolidated.safetensors",
            "value_head.safetensors",
            "optimizer.pt",
            "training_args.bin",
        ):
            if self.chance(0.2) or not names:
                names.append(self.write(self.folder / stray, self.weights()))
        self.write_config(
            self.folder, {"transformers_weights": self.random.choice(names)} if self.chance(0.15) else {}
        )
        if self.chance(0.15):
            self.write_adapter()
        for key, values in {
            "use_safetensors": [True, False],
            "dtype": ["auto", torch.float32, torch.bfloat16],
            "disable_mmap": [True],
            "weights_only": [False],
        }.items():
            if self.chance(0.15):
                self.options[key] = self.random.choice(values)

    def chance(self, share):
        return self.random.random() < share

    def weights(self, shapes=SHAPES):
        dtype = self.random.choice([torch.float32, torch.float16, torch.bfloat16])
        weights = {
            name: torch.randn(shape, generator=self.values).to(dtype) for name, shape in shapes.items()
        }
        if self.chance(0.2):
            weights.pop(HEAD, None)
        if self.chance(0.1):
            weights["spare.weight"] = torch.ones(3, dtype=dtype)
        return weights

    def write(self, path, weights):
        is_pickle = path.suffix != ".safetensors"
        # Now and then the name lies about the format.
        if is_pickle == self.chance(0.02):
            save_file(weights, path, {"format": "pt"} if self.chance(0.8) else None)
            return path.name
        if QUERY in weights and self.chance(0.3):
            weights = weights | {QUERY: weights[QUERY].T}
        if self.chance(0.05):
            weights = {self.random.choice(["model", "state_dict"]): weights}
        elif self.chance(0.1):
            weights = weights | {"epoch": 3}
        torch.save(weights, path, _use_new_zipfile_serialization=self.chance(0.8))
        return path.name

    def write_shards(self, index, stem, extension):
        weights, count = self.weights(), self.random.randint(2, 3)
        files = [f"{stem}-{number + 1:05}-of-{count:05}.{extension}" for number in range(count)]
        weight_map = {name: files[place % count] for place, name in enumerate(weights)}
        shards = {
            file: {name: weights[name] for name in weights if weight_map[name] == file} for file in files
        }
        flaw = self.random.choice(
            ["omits", "misplaces", "invents", "twice", "lost", "bare", "unlisted"] + [None] * 5
        )
        if flaw == "omits":
            del weight_map[QUERY]
        elif flaw == "misplaces":
            weight_map[QUERY] = next(file for file in files if file != weight_map[QUERY])
        elif flaw == "invents":
            weight_map["model.absent.weight"] = files[0]
        elif flaw == "twice":
            for shard in shards.values():
                shard[QUERY] = self.weights()[QUERY]
        elif flaw == "lost":
            del shards[files[-1]]
        elif flaw == "unlisted":
            weight_map = {name: file for name, file in weight_map.items() if file != files[0]}
        for file, shard in shards.items():
            self.write(self.folder / file, shard)
        metadata = {} if flaw == "bare" else {"metadata": {"dtype": "float16"} if self.chance(0.2) else {}}
        (self.folder / index).write_text(json.dumps({**metadata, "weight_map": weight_map}))
        return index

    def write_config(self, folder, extra):
        config = (
            transformers.LlamaConfig(**CONFIG, tie_word_embeddings=self.chance(0.4)).to_diff_dict() | extra
        )
        if self.chance(0.5):
            config["dtype"] = self.random.choice(["float32", "bfloat16"])
        (folder / "config.json").write_text(json.dumps(config))

    def write_adapter(self):
        peft.LoraConfig(r=2, target_modules=["q_proj"], base_model_name_or_path="owner/base").save_pretrained(
            self.folder
        )
        prefix = "base_model.model." + QUERY.removesuffix("weight")
        shapes = {f"{prefix}lora_A.weight": (2, 8), f"{prefix}lora_B.weight": (8, 2)}
        for extension in self.random.choice([["safetensors"], ["bin"], ["safetensors", "bin"]]):
            self.write(self.folder / f"adapter_model.{extension}", self.weights(shapes))
