"""A framework's own keys: their tables, their checks, and how they are written."""
