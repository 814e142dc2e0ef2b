# Child processes of `train`, on this machine.
name: local
