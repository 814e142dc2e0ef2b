"""Random, harmless scripts. Their one program is `record`, which prints its arguments."""

import random

NAMES = ("A", "LR", "path_1", "N")
TEXTS = ("a", "1e-6", "x.y=1", "/m/Qwen3-8B.pt", "--lr", "a-b_c", "k=[1,2]", "é", "7", "+a.b=c", "%", "a:b", "x#y")
AWKWARD = ("a b", "  two  blanks ", "", "*.none", "it;s", "(x)", "{a,b}", "a\tb", "a\nb", "#no", "a|b&c", "<>", "~")
PATTERNS = ("*/", "/*", ".*", "*.", "a", "-", "[a-c]", "?", "[!0-9]*", "_", "8B", '"*"')


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.functions = []

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def some(self, make, least, most):
        return [make() for _ in range(self.random.randint(least, most))]

    def number(self, depth=2):
        if not depth:
            return self.pick("I", "$I", "${J}", "010", "0x1f", "10#08", lambda: str(self.random.randint(0, 40)))
        first, second = self.number(depth - 1), self.number(self.random.randrange(depth))
        operator = self.pick("+", "-", "*", "<", ">=", "==", "&&", "||", "&", "^")
        return self.pick(
            f"{first} {operator} {second}",
            f"({first}) {operator} {second}",
            f"(3 - {first}) {self.pick('/', '%')} 7",
            f"({first} ? {second} : -2 ** 3)",
        )

    def expansion(self, depth):
        name = self.pick(*NAMES)
        simple = (f"${name}", f"${{{name}}}", f"${{#{name}}}", "${L[1]}", "${#L[@]}", "$#", "$1", "${L[-1]}")
        if not depth:
            return self.pick(*simple)
        return self.pick(
            *simple,
            lambda: f"${{{self.pick(name, 'UNSET', 'EMPTY')}{self.pick(':-', '-', ':+', '+')}{self.operand(depth)}}}",
            lambda: f"${{{self.pick(name, 'UNSET', 'EMPTY')}:-{self.operand(depth)}}}",
            lambda: f"${{{name}{self.pick('#', '##', '%', '%%')}{self.pick(*PATTERNS)}}}",
            lambda: (
                f"${{{name}{self.pick('/', '//', '/#', '/%')}{self.pick(*PATTERNS[2:])}/{self.pick('', '_', 'x y')}}}"
            ),
            lambda: f"${{{name}{self.pick(':1', ':0:3', ': -2', '^^', ',,', '^')}}}",
            lambda: f"$(({self.number()}))",
            lambda: f'$({self.pick("basename", "dirname")} "/x/${name}")',
            lambda: f'$(echo x {self.word(depth - 1)} | tr "a-c" _)',
            lambda: f"$(printf '%s-%03d' \"${name}\" $I)",
            "`echo x $I`",
            "$(seq -s, 0 $J)",
            "${M[one]}",
        )

    def operand(self, depth):
        return self.pick("d", "two words", '"a  b"', "[a,b]", "'s'", "", lambda: self.expansion(depth - 1))

    def part(self, depth):
        return self.pick(
            lambda: self.pick(*TEXTS),
            lambda: f"'{self.pick(*AWKWARD, '$A', chr(92), chr(34))}'",
            lambda: f'"{self.pick(*AWKWARD, "")}{self.expansion(depth)}{self.pick("", "/x", " y", chr(39))}"',
            lambda: f"{self.expansion(depth)}{self.pick('/', '-', '.', ',')}",
            lambda: self.pick(r"\ ", r"\"", r"\$A", r'"\$\"\n\\"', r"$'a\tb\x41'", "x\\\ny", "{p,q}", "{1..3}"),
        )

    def word(self, depth=2):
        return "".join(self.some(lambda: self.part(depth), 1, 3))

    def words(self, most=5):
        spread = ('"${L[@]}"', "${L[@]}", '"${L[*]}"', '"$@"', "$@", '"x${L[@]}y"', '"${E[@]}"', '"${L[@]:1:2}"', "~/d")
        gaps = (" ", "  ", "\t", " \\\n    ", "\\\n\t", " \\\n  `# why` \\\n  ")
        found = self.some(lambda: self.pick(self.word, self.word, lambda: self.pick(*spread)), 1, most)
        return "".join(self.pick(*gaps) + word for word in found)

    def condition(self):
        name = self.pick(*NAMES)
        return self.pick(
            f'[ -z "${self.pick(name, "UNSET", "EMPTY")}" ]',
            f'[ "${name}" = a -o $I -gt 2 ]',
            f"[[ ${name} == *a* && ! -n $EMPTY ]]",
            f'[[ ${name} != "a" || ( $I -le J ) ]]',
            f"[[ ${name} =~ ^[0-9]+$ ]]",
            f"! test $I -eq {self.random.randint(0, 3)}",
            lambda: f"(( {self.number()} ))",
        )

    def block(self, depth):
        return "\n".join(self.some(lambda: self.statement(depth - 1), 1, 3))

    def function(self, depth):
        body, name = self.block(depth), f"f{len(self.functions)}"
        self.functions.append(name)
        head = self.pick(f"{name}() ", f"function {name} ", f"{name} ()\n")
        return f'{head}{{\nlocal A="$1"\n{self.condition()} && return\n{body}\n}}\n{name} x{self.words(2)}'

    def statement(self, depth):
        name = self.pick(*NAMES)
        simple = (
            lambda: f"record{self.words()}{self.pick('', '', ' # done', ' 2>&1 | cat', ' </dev/null last')}",
            lambda: f"record{self.words()}",
            lambda: f"{self.pick('', 'export ')}{name}{self.pick('=', '+=')}{self.word(1)}",
            lambda: f"L{self.pick('=', '+=')}(first 2 # a comment\n{self.words(2)}\n)",
            lambda: f"I=$((({self.number()}) % 50))",
            lambda: f"{self.condition()} {self.pick('&&', '||')} record{self.words(2)}",
            lambda: self.pick("((I++))", f"set -- 1 {self.word(0)}", f': "${{{name}:=given}}"', "L[1]='b c'"),
            lambda: 'IFS=, read -r -a P <<< "a,,b c,$I"; record "${P[@]}"; eval "record \'a b\' \\$I"',
            lambda: f"{name}=$(cat <<-END\n\t\"$I\" \\$x '{self.expansion(0)}'\n\tEND\n)",
        )
        if not depth:
            return self.pick(*simple)
        return self.pick(
            *simple,
            lambda: (
                f"if {self.condition()}; then\n{self.block(depth)}\nelif {self.condition()}\nthen :\n"
                f"else\n{self.block(depth)}\nfi"
            ),
            lambda: (
                f'case "${name}" in\n a|*b*) {self.block(depth)}\n;;\n'
                f" (7*) record seven {self.pick(';;', ';&', ';;&')}\n *)\n{self.block(depth)}\n;;\nesac"
            ),
            lambda: (
                f"for {name} in u {self.part(0)}; do\n{self.condition()} && {self.pick('continue', 'break')}\n"
                f"{self.block(depth)}\ndone"
            ),
            lambda: f"for ((k{depth} = 0; k{depth} < 2; k{depth}++)); do\n{self.block(depth)}\ndone",
            lambda: f"w{depth}=0; while [ $w{depth} -lt 2 ]; do let w{depth}+=1\n{self.block(depth)}\ndone",
            lambda: f"(\n{self.block(depth)}\n)",
            lambda: self.function(depth),
        )


def harmless_script(seed):
    writer = Writer(seed)
    values = "".join(f"{name}='{writer.pick(*TEXTS, *AWKWARD)}'\n" for name in NAMES)
    start = f"{values}I=3 J=2 EMPTY=\nL=(one 'two three')\nE=()\ndeclare -A M=([one]=1 ['t w']=2)\n"
    return start + "\n".join(writer.some(lambda: writer.statement(2), 3, 6)) + f"\nrecord{writer.words()}\n"
