"""Tab completion. Every Tab starts Python anew, so Hydra and pydantic are imported only where the cache fails."""
