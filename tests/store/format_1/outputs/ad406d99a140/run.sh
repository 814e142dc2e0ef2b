#!/bin/sh
# Trains run ad406d99a140, going on from its last checkpoint. The output goes to logs/.
set -e
rlrun_dir=/project/outputs/ad406d99a140
if ! [ "$(dirname "$0")" -ef "$rlrun_dir" ]; then
  echo "This run folder was moved or copied, and its command names the old place. Repeat its train command." >&2
  exit 2
fi
[ ! -f "$rlrun_dir/secrets.sh" ] || . "$rlrun_dir/secrets.sh"
# Any Python from 3.10 on will do, and a node may lack the first.
rlrun_python=$(command -v /opt/venv/bin/python || echo python3)
case $1 in
  --node | --python) ;;
  *) exec "$rlrun_python" -I "$rlrun_dir/runtime.pyz" --run-dir="$rlrun_dir" "$@" ;;
esac

# The supervisor comes back here on each node, for each attempt.
cd /project/outputs/ad406d99a140
exec "$rlrun_python" -I "$rlrun_dir/runtime.pyz" --run-dir="$rlrun_dir" "$@" -- \
  /opt/venv/bin/python -m rlrun.embedded \
  /project/outputs/ad406d99a140
