"""Writes one of verl's checkpoints as a Hugging Face model, with verl's own `model_merger`."""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--target", type=Path, required=True)
    parser.add_argument("--engine", choices=["fsdp", "megatron"], required=True)
    parser.add_argument("--lora-alpha", type=float)
    parser.add_argument("--lora-base")
    parser.add_argument("--only-adapters", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    options = parser.parse_args()
    if options.engine == "megatron":  # This engine has converted the weights as it saved them.
        shutil.copytree(options.checkpoint / "model" / "huggingface", options.target)
        return
    merged = options.target / "merged"
    merger = [sys.executable, "-m", "verl.model_merger", "merge", "--backend=fsdp"]
    merger += [f"--local_dir={options.checkpoint}", f"--target_dir={merged}"]
    if status := subprocess.call([*merger, *(["--trust-remote-code"] if options.trust_remote_code else [])]):
        sys.exit(status)
    # For a LoRA run the merger writes the untrained base model, and the adapters in a folder inside it.
    adapters = merged / "lora_adapter"
    if adapters.is_dir():
        _complete(adapters / "adapter_config.json", options)
        if options.only_adapters:
            _move_files(adapters, options.target)
        else:
            _fold_in(merged, adapters, options)
    _move_files(merged, options.target, without_model=adapters.is_dir())
    shutil.rmtree(merged)


def _complete(file: Path, options: argparse.Namespace) -> None:
    """Add the base model, which the merger omits, and alpha, which 0.4.1 writes as 0 and 0.9.1 rounds down."""
    config = json.loads(file.read_text())
    known = {"lora_alpha": options.lora_alpha, "base_model_name_or_path": options.lora_base}
    file.write_text(json.dumps(config | {name: value for name, value in known.items() if value}, indent=2))


def _fold_in(base: Path, adapters: Path, options: argparse.Namespace) -> None:
    import peft
    import transformers

    (architecture,) = json.loads((base / "config.json").read_text())["architectures"]
    kind = getattr(transformers, architecture, transformers.AutoModelForCausalLM)
    model = kind.from_pretrained(base, torch_dtype="auto", trust_remote_code=options.trust_remote_code)
    peft.PeftModel.from_pretrained(model, adapters).merge_and_unload().save_pretrained(options.target)


def _move_files(source: Path, target: Path, *, without_model: bool = False) -> None:
    for file in list(source.iterdir()):
        is_model = file.name.startswith(("model.safetensors", "model-", "pytorch_model", "config.json"))
        if file.name != "lora_adapter" and not (without_model and is_model):
            file.replace(target / file.name)


if __name__ == "__main__":
    main()
