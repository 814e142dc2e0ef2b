"""From a request to a checked plan. Planning writes nothing and starts no trainer."""
