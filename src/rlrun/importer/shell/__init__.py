"""As much of bash as launch scripts use. It starts no process and writes no file."""
