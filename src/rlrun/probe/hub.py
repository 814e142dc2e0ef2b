"""Hugging Face models: in a folder, in the download cache, or on the hub."""

from __future__ import annotations

import logging
from pathlib import Path

HUB_TIMEOUT_SECONDS = 30
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "*.tiktoken", "*.model")


def missing_parts(folder: Path, *, weights: bool, tokenizer: bool) -> list[str]:
    """What a model folder lacks, in words."""
    wanted = {"config.json": ("config.json",), "weights": _WEIGHTS} if weights else {}
    wanted |= {"tokenizer": _TOKENIZERS} if tokenizer else {}
    return [part for part, patterns in wanted.items() if not any(any(folder.glob(p)) for p in patterns)]


def is_cached(name: str, *, weights: bool, tokenizer: bool) -> bool:
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    try:
        snapshot = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except OSError:
        return False
    return not missing_parts(snapshot, weights=weights, tokenizer=tokenizer)


def download_obstacle(name: str, filename: str) -> str | None:
    """Why a file of this model cannot be downloaded now, or None if it can."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        get_hf_file_metadata(hf_hub_url(name, filename), timeout=HUB_TIMEOUT_SECONDS)
    except errors.OfflineModeIsEnabled:
        return "HF_HUB_OFFLINE forbids a download"
    except errors.GatedRepoError:
        return "it is gated: accept its terms on the hub, and run `hf auth login`"
    except errors.HFValidationError:
        return "it is not a valid hub name"
    except errors.HfHubHTTPError as problem:
        status = problem.response.status_code
        if status in (401, 403, 404):
            return f"the hub has no such model, or none that you may read (HTTP {status})"
        return f"the hub answered HTTP {status}"
    except Exception as problem:  # The hub's HTTP library, and so its exceptions, differ between versions.
        return f"{constants.ENDPOINT} cannot be reached ({problem or type(problem).__name__}); is there a network?"
    return None
