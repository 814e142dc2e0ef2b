#!/bin/bash
# usage: down.sh STATE_DIR
# Ends the processes that up.sh recorded, and no others. A node's init takes all on that node with it.
state=$1
is_alive() { [ "$(cut -d' ' -f22 "/proc/$1/stat" 2>/dev/null)" = "$2" ] && [ "$(cut -d' ' -f3 "/proc/$1/stat" 2>/dev/null)" != Z ]; }

{ grep '^init-' "$state/pids"; tac "$state/pids"; } | while read -r _ pid started; do
  is_alive "$pid" "$started" && kill "$pid"
  for _ in $(seq 50); do is_alive "$pid" "$started" || continue 2; sleep .1; done
  kill -9 "$pid"
done
rm "$state/pids"
