"""The built-in rewards. Each is one file that imports nothing of rlrun's, and is frozen as a user's would be."""
