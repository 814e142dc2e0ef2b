"""SkyRL, and its predecessor skyrl-train."""
