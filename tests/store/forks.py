"""A framework's checkout, under git."""

import subprocess


def git(*arguments, folder="fork"):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
    return subprocess.check_output(["git", *identity, "-C", folder, *arguments], text=True).strip()


def commit(folder="fork"):
    git("add", "-A", folder=folder)
    git("commit", "-qm", "Change", folder=folder)
    return git("rev-parse", "HEAD", folder=folder)
