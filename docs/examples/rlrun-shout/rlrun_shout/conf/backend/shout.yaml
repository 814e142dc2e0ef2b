# An example backend from another package: it prints its settings and trains nothing.
name: shout
