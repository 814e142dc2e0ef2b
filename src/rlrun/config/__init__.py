"""From overrides and YAML files to one typed, frozen `Run`."""
