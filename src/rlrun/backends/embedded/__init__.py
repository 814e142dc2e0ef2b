"""The torch trainer that comes with rlrun."""
