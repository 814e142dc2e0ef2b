"""The embedded trainer's converter: `python -m rlrun.embedded.export CHECKPOINT TARGET [--base MODEL [--merge]]`."""

from __future__ import annotations

import argparse
import json
import shutil
import stat
import sys
from pathlib import Path

from rlrun.backends.embedded.options import CHECKPOINTS
from rlrun.findings import RlrunError


def copy(checkpoint: Path, target: Path, base: str | None) -> None:
    """Copy a checkpoint, which is already a model folder or a folder of adapters, without the optimiser."""
    left_out = shutil.ignore_patterns(*CHECKPOINTS.optimizer)
    shutil.copytree(checkpoint, target, ignore=left_out, copy_function=shutil.copyfile)
    target.chmod(target.stat().st_mode | stat.S_IWUSR)  # That of a write-protected run could not be renamed.
    if base:  # The run's folder, which may hold the base, may have been moved since.
        file = target / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"base_model_name_or_path": base}, indent=2))


def merge(checkpoint: Path, target: Path, base: str) -> None:
    """Merge adapters into their base, in fp32: what a short run adds to a weight is lost in bf16's rounding."""
    import peft
    import torch
    import transformers

    from rlrun.embedded.policy import load_pretrained

    transformers.logging.disable_progress_bar()
    model = load_pretrained(transformers.AutoModelForCausalLM, base, dtype=torch.float32)
    adapted = peft.PeftModel.from_pretrained(model, checkpoint, torch_device="cpu")
    adapted.merge_and_unload().save_pretrained(target)
    load_pretrained(transformers.AutoTokenizer, str(checkpoint)).save_pretrained(target)


def main() -> None:
    parser = argparse.ArgumentParser("python -m rlrun.embedded.export")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--base", help="the model that the checkpoint's adapters belong to")
    parser.add_argument("--merge", action="store_true")
    options = parser.parse_args()
    try:
        convert = merge if options.merge else copy
        convert(options.checkpoint, options.target, options.base)
    except (RlrunError, OSError) as problem:
        sys.exit(str(problem))


if __name__ == "__main__":
    main()
