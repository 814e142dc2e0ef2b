import codecs
import random
import subprocess
from pathlib import Path

import pytest

from rlrun.findings import RlrunError
from rlrun.importer.shell.evaluator import Shell
from rlrun.importer.shell.source import read_script
from tests.helpers import write
from tests.importer.scripts import harmless_script

ARGUMENTS = ["first", "a b"]
RECORD = r"""record() { printf '%s\0' "$@" '<end>'; }; . "$0" """


def followed(text, arguments=(), **given):
    Path("train.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
    shell = Shell("train.sh", arguments, given, lambda call: call.words[0] == "record")
    shell.follow(read_script("train.sh"))
    return shell


def recorded(text, arguments=(), **given):
    shell = followed(text, arguments, **given)
    return [[shell.unknowns.shown(word) for word in call.words[1:]] for call in shell.trainers]


def refusal(text):
    with pytest.raises(RlrunError) as caught:
        followed(text)
    (finding,) = caught.value.findings
    return finding


def by_bash(arguments):
    variables = {"HOME": str(Path.home()), "PATH": "/usr/bin:/bin", "LC_ALL": "C.UTF-8"}
    command = ["bash", "-c", RECORD, "./train.sh", *arguments]
    printed = subprocess.run(command, capture_output=True, text=True, env=variables, stdin=subprocess.DEVNULL).stdout
    return [call.split("\0")[:-1] for call in printed.split("<end>\0")[:-1]]


@pytest.mark.heavy
def test_arguments_are_those_that_bash_passes(samples):
    calls = 0
    for seed in range(samples(100, 1000)):
        found = recorded(harmless_script(seed), ARGUMENTS)
        assert found == by_bash(ARGUMENTS), seed
        calls += len(found)
    assert calls > 250


@pytest.mark.parametrize(
    "text",
    [
        "a=1 b=2 c=3; record p=$a/$b-$c.pt ${u:-$((1+2))} $a\\\n$b",
        "record a \\ \nrecord b \\ # why\nrecord c \\\n # d \\\nrecord e",
        "record a >/dev/null b <<<x c 2>&1 >&1; record done fi {} } '' \"\"",
        'while getopts "n:v" o; do record $o "$OPTARG"; done; shift $((OPTIND - 1)); record "$@"',
        'while [[ $# -gt 0 ]]; do case $1 in -n) N=$2; shift 2;; *) break;; esac; done; record "$N" "$@"',
        "for a in 1 2; do for b in x y; do [ $b = y ] && continue 2; record $a$b; [ $a = 2 ] && break 2; done; done",
        "read -r -d '' T <<'E' || true\n --a $b\n  c\nE\nrecord $T; IFS=: read a b <<< 'x:y:z'; record $a $b",
        'x=y; y=z; record ${!x} {01..03} {a..c} {5..1..2} a{b,{c,d}e} {x} "$(case a in a) echo b;; esac)"',
        "f() { record $A; }; A=1; A=2 f; f; bash -c 'exit 1' || record failed; record $(expr 2 \\* 3) $[1+1]",
        "record $(echo a,b | cut -d, -f2) $(seq 0.1 0.1 0.3) $(echo a b | wc -w) *.sh $(pwd) $(cd /usr/..; pwd)",
        "record $(echo a/b.c/d | sed 's/\\//-/g') $(echo 0,1,2 | awk -F, '{print NF}') $(echo a.b | sed s#.#_#)",
        'declare -A m; m[a b]=1; m[c]+=2; a=(x y z); unset "a[1]"; record "${m[a b]}" "${!a[@]}" ${a[@]/x/q}',
        "declare -i n=2; n+=3; n=n*2; declare -l m=Qwen; declare -u u; u=abc; record $n $m $u",
        "f() { local -ri n=1+1; record $n; }; f; n=1+2; readonly A=1\nA=2\nrecord $n $A",
        'A=(a b); IFS=,; z=${A[*]}; y=${A[@]}; record "$z" "$y"',
        "shopt -s nocasematch; case Qwen in qwen) record a;; esac; shopt -u nocasematch; [[ A == a ]] || record b",
        "shopt -s lastpipe; set -o pipefail; X=1; echo 2 | read X; false | true || record $X",
        "f=1; f() { f=2; }; unset -f f; f; cd() { f=3; }; builtin cd /usr; record $f $(command echo $PWD)",
        "export -f record; export X=1; bash <<E\nrecord $X\nE\nbash -s y <<'E'\nrecord $X $1\nE",
    ],
)
def test_forms_that_are_easily_misread(text):
    arguments = ["-n", "3", "-v", "rest"]
    found = recorded(text, arguments)
    assert found[-len(by_bash(arguments)) :] == by_bash(arguments) != []


@pytest.mark.parametrize(
    "text",
    [
        'f() { local -n r=$1; r+=(--b); }; A=(--a); f A; record "${A[@]}"',
        'shopt -s nullglob; F=(none*.parquet); record "${F[@]}"',
        "f() { return 3; }; f; record $?",
        "a=A; record ${a/A/[&]}",
        "A=(p q); r='A[1]'; record ${!r:-none}",
        "read -n 1 c <<< abc; record $c",
        "record $(printf %d 010)",
        "record ${LINENO:-0}",
    ],
)
def test_what_is_not_followed_is_unknown(text):
    shell = followed(text)
    assert shell.unknowns.whole(shell.trainers[0].words[1]).kind == "computed"


@pytest.mark.parametrize(
    "text", ["export $(grep -v '^#' .env | xargs)", 'while IFS== read -r k v; do export "$k=$v"; done < .env']
)
def test_variables_from_a_file_are_not_silently_missed(text):
    assert [finding.code for finding in followed(f"{text}\nrecord ${{LR:-1}}").findings] == ["missing-source"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n    ", "\n\t").encode(),
        lambda text: text.rstrip("\n").encode(),
    ],
)
def test_how_the_file_was_saved_changes_nothing(saved):
    for seed in range(10):
        assert recorded(saved(harmless_script(seed)), ARGUMENTS) == recorded(harmless_script(seed), ARGUMENTS)


@pytest.mark.heavy
def test_damaged_scripts_are_read_or_refused(samples):
    marks = [*"\"'`$(){}[]<>|&;#\\\n =*!", "$(", "${", "((", "[[", "<<", "do ", "fi", "case ", "esac", "for ", ";;"]
    refused, count = 0, samples(200, 2000)
    for seed in range(count):
        chance, text = random.Random(seed), harmless_script(seed % 200)
        for _ in range(chance.randint(1, 6)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice([*marks, "", ""]) + text[at + chance.choice([0, 0, 1, 5, 40]) :] + " "
        try:
            followed(text)
        except RlrunError:
            refused += 1
    assert count / 10 < refused < count


@pytest.mark.parametrize(
    "text",
    [
        "# " + "x" * 2**20,
        "source train.sh",
        "bash train.sh",
        "f() { f; f; }; f",
        "x='eval $x'; eval $x",
        "while true; do :; done",
        "for i in {1..999999999}; do :; done",
        "for i in $(seq 999999999); do :; done",
        "for ((;;)); do x=1; done",
        "x=ab; while :; do x=$x$x; done",
        "x=(a); while :; do x+=(${x[@]}); done",
        "echo " + "{a,b}" * 40,
        "x=x; echo $((x))",
        "echo " + "$(" * 3000 + ")" * 3000,
        "(" * 100_000 + " )" * 100_000,
        "a;" * 11_000,
        "x=" + "a" * 20_000 + "; echo ${x//*a*a*a*b/}",
    ],
    ids=lambda text: text[:20],
)
def test_endless_scripts_are_refused(text):
    assert refusal(text).code == "script-too-large"


@pytest.mark.parametrize(
    ("text", "line"),
    [("a\necho 'b\nc", 2), ("a\n\nif b; then\nc", 3), ("a\nfi", 2), ("\nx=$((0.5 * 2))", 2), ("\n\nb ${c.d}", 3)],
)
def test_an_error_is_reported_with_its_line(text, line):
    assert refusal(text).message.startswith(f"train.sh:{line}: ")


def test_an_error_after_the_trainer_is_a_warning():
    shell = followed("record a\nfi\nrecord b")
    assert ([call.words for call in shell.trainers], shell.findings[0].code) == (
        [["record", "a"]],
        "script-partly-read",
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("N=$(nvidia-smi -L | wc -l); record n=$N m=$((N * 2)) $DATA/x", ["n=${N}", "m=${from_N}", "${DATA}/x"]),
        ("if grep -q a f; then X=1; Y=1; else X=2; Y=1; fi; record $X $Y", ["${X}", "1"]),
        ("X=1; command -v a || exit 1; which b || { X=2; exit; }; record $X", ["1"]),
        ("f() { X=1; grep a f && return; X=2; }; f; record $X", ["${X}"]),
        ("A=(--a 1); grep a f && A+=(--b); record ${A[@]}", ["--a", "1", "${A}"]),
        ('[ -z "$M" ] && exit 1; [ -n "$M" ] && record $M', ["${M}"]),
        ('M=$1; if [ -z "$M" ]; then echo usage; exit 1; fi; record ${M:-other}', ["${ARG1}"]),
        ('A=${A:-}; [[ -n $A ]] || exit 1; if [ -z "${B:-}" ]; then exit 1; fi; record $A $B', ["${A}", "${B}"]),
        ("for f in /no/such/*.yaml; do record $f; done", ["${f}"]),
        ("[ -d /no/such ] || exit 1; record ${B:?} ${C:-3}", ["${B}", "3"]),
        ("until ping host; do sleep 1; done; while :; do nc host && break; done; record a", ["a"]),
        ("while true; do record a && exit; break; done", ["a"]),
        ("HF_TOKEN=abc; INPUT_KEY=prompt; record $HF_TOKEN $INPUT_KEY", ["${HF_TOKEN}", "prompt"]),
    ],
)
def test_what_cannot_be_known_keeps_its_name(text, expected):
    assert recorded(text) == [expected]


def test_given_variables_replace_what_cannot_be_known():
    assert recorded("N=$(nproc); M=1; record $((N * 2)) $M ${K:-0}", N="4", M="2", K="3") == [["8", "1", "3"]]


def test_other_files_are_followed():
    write("models/a.sh", 'ARGS=(--layers "$1"); return; ARGS=()')
    write("inner.sh", 'record "$@" $SHARED ${PRIVATE:-none}')
    text = 'source "$(dirname "${BASH_SOURCE[0]}")/models/a.sh" 2\n'
    text += "export SHARED=1; PRIVATE=1; srun bash inner.sh ${ARGS[@]}"
    assert recorded(text) == [["--layers", "2", "1", "none"]]
