"""`rlrun doctor`: whether what the site file names is there, and works."""
