"""Pipelines of diffusers with their weights compressed, against the same pipelines raw."""

import pytest
import torch

from resident_support import MODES, compressed_names, device_of
from support import assert_same, damage, needs_gpu
from test_resident_moves import homes
from weightpack import ArgumentError, FormatError, compress, compress_model, decompress, from_pretrained
from weightpack._resident.stored import Stored

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

every_mode = pytest.mark.parametrize("mode", MODES)
PARTS = "transformer", "text_encoder", "vae"
BF16 = torch.bfloat16


def flux():
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=128,
        axes_dims_rope=(16, 24, 24),
    )
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": 4, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
    vae = diffusers.AutoencoderKL(block_out_channels=(64,), latent_channels=1, shift_factor=0.1)
    parts = {
        "transformer": transformer,
        "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, **ids)),
        "vae": vae,
    }
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        tokenizer=None,
        text_encoder_2=None,
        tokenizer_2=None,
        **{name: torch.nn.Module.to(part.eval(), BF16) for name, part in parts.items()},
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


@torch.no_grad()
def image(pipe, **options):
    device, generator = pipe._execution_device, torch.Generator().manual_seed(1)
    pooled = pipe.text_encoder(torch.tensor([[0, 3, 2]], device=device)).pooler_output
    text = torch.randn(1, 4, 32, generator=generator).to(device, pooled.dtype)
    return pipe(
        prompt_embeds=text,
        pooled_prompt_embeds=pooled,
        height=4,
        width=4,
        num_inference_steps=2,
        generator=generator,
        output_type="pt",
        **options,
    ).images


def pair(mode, **options):
    return flux().to(device_of(mode)), compress_model(flux(), mode, **options)


def all_homes(pipe):
    assert all(compressed_names(getattr(pipe, name)) for name in PARTS)
    return set().union(*(homes(getattr(pipe, name)) for name in PARTS))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A pipeline, with other weights in shards as its variant "ema", and the same packed."""
    raw, pipe = tmp_path_factory.mktemp("flux") / "raw", flux()
    pipe.save_pretrained(raw)
    for name in PARTS:
        for weight in getattr(pipe, name).parameters():
            weight.data *= 0.75
    pipe.save_pretrained(raw, variant="ema", max_shard_size="1MB")
    compress(raw, raw.with_name("packed"))
    return raw, raw.with_name("packed")


ABSENT = dict.fromkeys(["tokenizer", "text_encoder_2", "tokenizer_2"])


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize(("variant", "dtype"), [(None, BF16), ("ema", BF16), ("ema", torch.float32)])
def test_a_pipeline_loads(folders, mode, variant, dtype):
    options = {"variant": variant, "dtype": dtype, **ABSENT}
    theirs = diffusers.DiffusionPipeline.from_pretrained(folders[0], **options).to(device_of(mode or "cpu"))
    ours = from_pretrained(folders[1], resident=mode, **options)
    assert type(ours) is diffusers.FluxPipeline
    for name in PARTS:
        assert_same(getattr(ours, name).state_dict(), getattr(theirs, name).state_dict())
    if mode is not None:
        assert all_homes(ours) == {mode}
    assert_same(image(ours), image(theirs))


@pytest.mark.parametrize("place", ["folder", "subfolder", "hub"])
def test_a_part_loads_and_is_never_raw(folders, place, hub, monkeypatch):
    hub.publish("owner/flux", folders[1])
    source, options = {
        "folder": (folders[1] / "transformer", {}),
        "subfolder": (folders[1], {"subfolder": "transformer"}),
        "hub": ("hf://owner/flux/transformer", {}),
    }[place]
    theirs = diffusers.AutoModel.from_pretrained(f"{folders[0]}/transformer", variant="ema", dtype=BF16)
    with monkeypatch.context() as patch:
        patch.delattr(Stored, "decode")
        patch.delattr("weightpack._resident.packing.Packer.pack")
        ours = from_pretrained(source, variant="ema", dtype="bfloat16", resident="cpu", **options)
    assert type(ours) is type(theirs)
    assert compressed_names(ours)
    assert_same(ours.state_dict(), theirs.state_dict())


def test_a_pipeline_loads_from_the_hub(folders, hub):
    hub.publish("owner/flux", folders[1])
    ours = from_pretrained("owner/flux", dtype=BF16, resident="cpu", **ABSENT)
    assert_same(image(ours), image(flux()))


def test_parallel_loading_and_rounded_weights(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(diffusers.models.modeling_utils, "HF_ENABLE_PARALLEL_LOADING", True)
    compress(folders[0] / "transformer", tmp_path / "rounded", bits=4.5)
    assert "_weightpack_lossy" in from_pretrained(tmp_path / "rounded", variant="ema").config
    decompress(tmp_path / "rounded", tmp_path / "restored")
    assert "_weightpack_lossy" in from_pretrained(tmp_path / "restored", variant="ema").config
    assert "_weightpack_lossy" not in from_pretrained(folders[1] / "transformer", variant="ema").config


@needs_gpu
def test_a_device_map_has_the_gpu_decode(folders, monkeypatch):
    from weightpack._core import Loader

    load, devices = Loader.load, set()
    monkeypatch.setattr(Loader, "load", lambda *given: devices.add(given[2].type) or load(*given))
    ours = from_pretrained(folders[1], dtype=BF16, device_map="cuda", **ABSENT)
    assert devices == {"cuda"}
    assert_same(image(ours), image(flux().to("cuda")))


@needs_gpu
def test_a_fused_pipeline_takes_a_lora_and_stays_in_tiles(folders):
    theirs = flux().to("cuda")
    ours = from_pretrained(folders[1], dtype=BF16, resident="gpu", fused=True, **ABSENT)
    for pipe in theirs, ours:
        LORA_STEPS["load"](pipe)
        LORA_STEPS["fuse"](pipe)
    assert homes(ours.transformer) == {"tiles"}
    assert_same(ours.transformer.state_dict(), theirs.transformer.state_dict())
    assert (image(ours) - image(theirs)).abs().mean() < 0.02


def test_bad_input(folders, tmp_path):
    with pytest.raises(ArgumentError, match="nor a diffusers pipeline"):
        compress_model({}, "cpu")
    with pytest.raises(ArgumentError, match="one device"):
        from_pretrained(folders[1], resident="cpu", device_map="balanced")
    with pytest.raises(ArgumentError, match="'auto'"):
        from_pretrained(folders[1], dtype="auto")
    compress(folders[0] / "vae", tmp_path / "vae")
    damage(tmp_path / "vae/diffusion_pytorch_model.safetensors.wpk")
    for mode in None, "cpu":
        with pytest.raises(FormatError, match=r"diffusion_pytorch_model\.safetensors\.wpk.*checksum"):
            from_pretrained(tmp_path / "vae", dtype=BF16, resident=mode)
    pipe = flux()
    pipe.transformer.enable_group_offload("cpu", offload_type="leaf_level")
    with pytest.raises(ArgumentError, match="compress it before that"):
        compress_model(pipe, "cpu")
    with pytest.raises(ArgumentError, match="to the disk"):
        compress_model(pipe.vae, "cpu").enable_group_offload("cpu", offload_to_disk_path=str(tmp_path))


def lora(seed, rank=4):
    """The state of a LoRA for the transformer and the text encoder, as files have it."""
    generator, state = torch.Generator().manual_seed(seed), {}
    for name in [
        "transformer.transformer_blocks.0.attn.to_q",
        "transformer.single_transformer_blocks.0.attn.to_v",
        "text_encoder.text_model.encoder.layers.0.self_attn.v_proj",
    ]:
        state[f"{name}.lora_A.weight"] = torch.randn(rank, 128, generator=generator).to(BF16) / 4
        state[f"{name}.lora_B.weight"] = torch.randn(128, rank, generator=generator).to(BF16) / 4
    return state


def of_transformer(state):
    return {name: value for name, value in state.items() if name.startswith("transformer.")}


LORA_STEPS = {
    "load": lambda pipe: pipe.load_lora_weights(lora(1), "one"),
    "load another": lambda pipe: pipe.load_lora_weights(of_transformer(lora(2)), "two"),
    "scale": lambda pipe: pipe.set_adapters(["one", "two"], [0.5, 1.5]),
    "swap": lambda pipe: pipe.load_lora_weights(of_transformer(lora(3)), "two", hotswap=True),
    "fuse": lambda pipe: pipe.fuse_lora(["transformer", "text_encoder"], lora_scale=0.7),
    "unfuse": lambda pipe: pipe.unfuse_lora(["transformer", "text_encoder"]),
    "fuse safely": lambda pipe: pipe.transformer.fuse_lora(safe_fusing=True, adapter_names=["two"]),
    "disable": lambda pipe: pipe.disable_lora(),
    "enable": lambda pipe: pipe.enable_lora(),
    "fuse again": lambda pipe: pipe.fuse_lora(),
    "unload": lambda pipe: pipe.unload_lora_weights(),
}


@every_mode
def test_loras_are_loaded_scaled_swapped_and_fused(mode):
    theirs, ours = pair(mode)
    last = image(theirs)
    for name, step in LORA_STEPS.items():
        step(theirs)
        step(ours)
        wanted = image(theirs)
        assert_same(image(ours), wanted)
        assert all_homes(ours) == {mode}
        assert name in ("unfuse", "fuse again") or not torch.equal(wanted, last), name
        last = wanted
    assert_same(ours.transformer.state_dict(), theirs.transformer.state_dict())


def test_loading_a_lora_decodes_nothing_and_it_stays_raw(monkeypatch):
    ours = compress_model(flux(), "cpu")
    with monkeypatch.context() as patch:
        patch.delattr(Stored, "decode")
        ours.load_lora_weights(lora(1, rank=128), "one")
        state = peft.get_peft_model_state_dict(ours.transformer, adapter_name="one")
    assert len(state) == 4
    compress_model(ours, "cpu", group_size=1 << 20)
    assert not [name for name in compressed_names(ours.transformer) if "lora" in name]


OFFLOADINGS = {
    "model": lambda pipe, device: pipe.enable_model_cpu_offload(device=device),
    "sequential": lambda pipe, device: pipe.enable_sequential_cpu_offload(device=device),
    "group": lambda pipe, device: pipe.enable_group_offload(torch.device(device), offload_type="leaf_level"),
}


@pytest.mark.parametrize("offloading", OFFLOADINGS)
@pytest.mark.parametrize("mode", ["cpu", pytest.param("gpu", marks=needs_gpu)])
def test_offloading(mode, offloading, monkeypatch):
    monkeypatch.setattr(
        diffusers.pipelines.pipeline_utils, "get_device", lambda: torch.device(device_of(mode))
    )
    theirs, ours = pair(mode)
    OFFLOADINGS[offloading](ours, device_of(mode))
    if offloading == "model":
        # Its LoRAs are fused on the CPU, which rounds in its own way.
        OFFLOADINGS[offloading](theirs, device_of(mode))
    for step in (lambda pipe: None), LORA_STEPS["load"], LORA_STEPS["fuse"]:
        step(theirs)
        step(ours)
        assert_same(image(ours), image(theirs))
        assert all_homes(ours) == {"cpu" if mode == "cpu" or offloading == "model" else "host"}
    ours.remove_all_hooks()
    assert all_homes(ours.to("cpu").to(device_of(mode))) == {mode}
