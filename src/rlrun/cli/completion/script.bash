_rlrun() {
  local reply
  COMPREPLY=()
  while IFS= read -r reply; do
    COMPREPLY+=("$reply")
  done < <(printf '%s\0%s' "${COMP_LINE:0:COMP_POINT}" "$2" | @RLRUN@ completion bash --answer 2>/dev/null)
}
complete -o nospace -F _rlrun rlrun train
