_rlrun() {
  local -a replies
  local line="${words[1,CURRENT-1]} $QIPREFIX$IPREFIX$PREFIX"
  replies=(${(f)"$(print -rn -- "$line" | @RLRUN@ completion zsh --answer 2>/dev/null)"})
  compset -P '*[=,/]'
  # A reply that ends in a space is a whole word.
  compadd -- ${${(M)replies:#* }% }
  compadd -S '' -- ${replies:#* }
  (( $#replies ))
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i }
compdef _rlrun rlrun train
