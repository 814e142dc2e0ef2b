"""Records the key tables of a release on PyPI, as planning would read them from an install.

python tests/rigs/key_tables.py verl 0.7.1
python tests/rigs/key_tables.py skyrl 0.3.1 skyrl-train
"""

import subprocess
import sys
import tempfile

from rlrun import backends
from rlrun.backends.native.table import format_entries
from rlrun.backends.native.version import table_file
from rlrun.plan import install
from rlrun.plan.install_cache import Source


def tables_of(backend, folder):
    """Return the text of each table file that the source in a folder gives."""
    installed = install.read_source(Source(backend, None, (str(folder),), None))
    keys_folder, release = backends.get(backend).versions[0].keys_folder, install.number_of(installed)
    return {table_file(keys_folder, release, name): format_entries(one) for name, one in installed.tables.items()}


def record(backend, version, distribution=None):
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", "--no-deps", "--no-compile", "--ignore-requires-python", "--target", folder]
        subprocess.check_call(
            [sys.executable, "-m", "pip", "install", *options, f"{distribution or backend}=={version}"]
        )
        for file, text in tables_of(backend, folder).items():
            file.write_text(text)
            print(file)


if __name__ == "__main__":
    record(*sys.argv[1:])
