import csv
import gzip
import io
import json
import random
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from rlrun.envs.columns import Columns
from rlrun.envs.scans import scan
from rlrun.envs.sources import Source
from rlrun.findings import RlrunError
from tests.helpers import job, typed

ROWS = [{"prompt": "What is 6 x 7?", "answer": "42"}, {"prompt": 'Halve 1, "café";\nbe brief', "answer": "0.5"}]
NUMBERS = [{**ROWS[0], "answer": 42.0}, {**ROWS[1], "answer": 0.5}]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "6 x 7?"}]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, **version):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **version}).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def source(name, content, *named, template=None, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Source("train", (Path(name),), Columns(*named, template=template), **options)


def read(*arguments, **options):
    return [(one.messages, *json.loads(one.text)) for one in source(*arguments, **options).read()]


SAVED = {
    "clean.jsonl": lines(ROWS),
    "bom.jsonl": "\ufeff" + lines(ROWS),
    "crlf.jsonl": lines(ROWS).replace("\n", "\r\n"),
    "blank.jsonl": "\n \n" + lines(ROWS).replace("\n", "\n\n"),
    "numbers.jsonl": lines(NUMBERS),
    "case.JSONL": lines(ROWS).replace('"prompt"', '"Prompt"').replace('"answer"', '"ANSWER"'),
    "order.jsonl": lines([dict(reversed(row.items())) for row in ROWS]),
    "list.jsonl": json.dumps(ROWS),
    "packed.jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "list.json": json.dumps(NUMBERS, indent=2),
    "lines.json": lines(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "clean.csv": table(ROWS),
    "excel.csv": "\ufeffsep=;\r\n" + table(ROWS, delimiter=";").replace("\n", "\r\n"),
    "title.csv": 'Question\n"Sums, easy",\n\n' + table(ROWS).replace("prompt,answer", " Prompt ,ANSWER") + ",\n\n",
    "padded.csv": table(ROWS).replace("42", " 42\xa0"),
    "pandas.csv": table(NUMBERS),
    "quoted.csv": table(ROWS, quoting=csv.QUOTE_ALL),
    "indexed.csv": table([{"": number, **row} for number, row in enumerate(ROWS)]),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "tabs.tsv": table(ROWS, delimiter="\t"),
    "tabs.txt": table(ROWS, delimiter="\t"),
    "pandas.json": json.dumps({name: {at: row[name] for at, row in enumerate(ROWS)} for name in ROWS[0]}),
    "by_index.json": json.dumps(dict(enumerate(ROWS))),
    "split.json": json.dumps({"columns": [*ROWS[0]], "index": [0, 1], "data": [[*row.values()] for row in ROWS]}),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "numbers.parquet": as_parquet(NUMBERS),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_a_file_was_saved_it_gives_the_same_rows(name):
    assert read(name, SAVED[name]) == [
        ([{"role": "user", "content": row["prompt"]}], row["answer"], row) for row in ROWS
    ]
    assert scan(source(name, SAVED[name])).digest == scan(source("clean.jsonl", lines(ROWS))).digest


@pytest.mark.parametrize("cell", ["007", "3.10", "01.0", "1.00", "v1.0", "1e3"])
def test_other_cells_stay_text(cell):
    assert [answer for _, answer, _ in read("a.csv", table([{"prompt": "?", "answer": cell}]))] == [cell]


def test_any_text_survives_every_format(samples):
    rng = random.Random(0)

    def text():
        return "x" + "".join(rng.choices(" ,;\t|\"'\n\\{}[]é\u2028😀=0", k=rng.randrange(12))) + "y"

    for _ in range(samples(30, 1000)):
        rows = [{"prompt": text(), "answer": text()} for _ in range(rng.randrange(1, 5))]
        files = {"a.jsonl": lines(rows), "a.json": json.dumps(rows, indent=rng.choice([None, 1]))}
        # Between tabs, a cell with both a tab and a line break could be stray quotes around rows, and is refused.
        has_tab = any("\t" in text for row in rows for text in row.values())
        files["a.csv"] = table(rows, delimiter=rng.choice(",;|" if has_tab else ",;\t|"))
        for name, content in files.items():
            assert [row for _, _, row in read(name, content)] == rows


@pytest.mark.parametrize(
    ("row", "named", "answer"),
    [
        ({"prompt": CHAT, "answer": "a long solution", "reward_model": {"ground_truth": 42}}, (), "42"),
        ({"prompt": CHAT, "env_class": "gsm8k", "reward_spec": {"method": "rule", "ground_truth": "42"}}, (), "42"),
        ({"messages": CHAT, "label": "007"}, (), "007"),
        ({"problem": CHAT, "solution": "at length", "Final Answer": [1, 2]}, (), [1, 2]),
        ({"Ask": CHAT, "answer": "no", "meta": {"Gold": True}}, ("Ask", "meta.Gold"), "true"),
        ({"prompt": json.dumps(CHAT), "answer": "1"}, (), "1"),
        ({"prompt": repr(CHAT), "answer": "1"}, (), "1"),
    ],
)
def test_columns_are_found_or_named(row, named, answer):
    for name, content in {"a.jsonl": lines([row]), "a.parquet": as_parquet([row])}.items():
        assert read(name, content, *named)[0][:2] == (CHAT, answer)


def test_a_template_wraps_text_and_leaves_a_chat_alone():
    content = lines([{"prompt": "{x}", "answer": 1}, {"prompt": CHAT, "answer": 1}])
    text, chat = read("a.jsonl", content, template=r"{prompt} \boxed{}", system_prompt="Hi.")
    assert text[0] == [{"role": "system", "content": "Hi."}, {"role": "user", "content": r"{x} \boxed{}"}]
    assert chat[0] == CHAT


BROKEN = [
    ("a.jsonl", lines(ROWS) + '\n{"prompt": "cut', ", line 4, is not JSON"),
    ("a.jsonl", lines(ROWS) + "[1]\n", ", line 3, is not an object"),
    ("a.jsonl", lines([*ROWS, {"prompt": "?"}]), ", line 3, has no answer"),
    ("a.jsonl", lines([*ROWS, {"prompt": "?", "answer": float("nan")}]), ", line 3, has an empty answer"),
    ("a.jsonl", lines([{"promt": "?", "answer": 1}]), ", line 1, has no column prompt; it has answer, promt. Did you"),
    ("a.jsonl", lines([{"question": "a", "query": "b", "output": "c"}]), ", line 1, has question and query"),
    ("a.jsonl", lines([{"problem": "a", "label": "algebra", "solution": "1"}]), ", line 1, has solution and label"),
    ("a.tsv", 'prompt\tanswer\n"Tis a foot?\t12\nplain\t3\nWhat is 2"\t5\n', ", line 2, opens a quote that line 4"),
    ("a.jsonl", lines([{"prompt": [{"role": "assistant", "content": "1"}], "answer": 1}]), ", line 1, has a chat that"),
    ("a.jsonl", lines([{"prompt": ["hello"], "answer": 1}]), ", line 1, has a prompt with the message hello"),
    ("a.jsonl", r'{"prompt": "\ud83d", "answer": 1}', ", line 1, has half of a character"),
    ("a.jsonl", lines(ROWS).encode("latin-1"), ", line 2, is not UTF-8"),
    ("a.jsonl", "", " has no rows"),
    ("a.json", "[]", " has no rows"),
    ("a.json", '[\n{"prompt": "a", "answer": 1}\n{"prompt": "b"}]', ", line 3, is not JSON"),
    ("a.json", '[\n{"prompt": "a", "answer": 1},\n{"prompt": "b"}]', ", line 3, has no answer"),
    ("a.json", '[{"prompt": "a", "answer": 1},', ", line 1, is not JSON"),
    ("a.csv", "\n\n", " has no rows"),
    ("a.csv", "prompt,answer\n", " has no rows"),
    ("a.csv", "Title\nprompt;notes\na;b\n", ", line 3, has no column answer; it has notes, prompt"),
    ("a.csv", table(ROWS) + "one, two,3\n", ", line 5, has 3 cells, but the header has 2"),
    ("a.csv", table(ROWS) + '"open,1\nb,2\n', ", line 5, is not CSV"),
    ("a.csv", "prompt,answer,answer\na,1,2\n", ", line 1, names a column twice"),
    ("a.csv", table(ROWS).encode("utf-16"), ", line 1, is not UTF-8"),
    ("a.parquet", as_parquet([*ROWS, {"prompt": "?"}]), ", row 3, has an empty answer"),
    ("a.parquet", as_parquet(ROWS)[:-9], " is not a whole Parquet file"),
    ("a.jsonl.gz", gzip.compress(lines(ROWS).encode())[:-9], " cannot be read"),
    ("a.xlsx", "PK", " is not a .jsonl"),
]


@pytest.mark.parametrize(("name", "content", "problem"), BROKEN, ids=[problem for _, _, problem in BROKEN])
def test_a_broken_file_is_refused_with_its_line(name, content, problem):
    with pytest.raises(RlrunError) as refusal:
        read(name, content)
    assert str(refusal.value).startswith(name + problem)


def test_a_script_may_write_quotes_into_a_tsv_as_they_are():
    content = 'prompt\tanswer\n"Hello" is how long?\t5\n"a"\t1\n'
    assert [row["prompt"] for *_, row in read("a.tsv", content)] == ['"Hello" is how long?', '"a"']


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_until_it_is_named(encoding):
    content = table(ROWS).encode(encoding)
    with pytest.raises(RlrunError, match=f"env.encoding={encoding}"):
        read("a.csv", content)
    assert read("a.csv", content, encoding=encoding) == read("b.jsonl", lines(ROWS))
    with pytest.raises(RlrunError):
        read("a.csv", content, encoding={"cp1252": "utf-16", "utf-16": "cp1252"}[encoding])


@pytest.mark.parametrize(("name", "cell"), [("a.jsonl", 0.00001), ("a.csv", 0.00001), ("a.csv", "1.00E-05")])
def test_a_small_number_is_written_out(name, cell):
    rows = [{"prompt": "?", "answer": cell}]
    assert read(name, table(rows) if name == "a.csv" else lines(rows))[0][1] == "0.00001"


def held_out(rows, prompts="null", seed=0, template="{prompt}"):
    splits = {"train": [], "eval": []}
    Path("a.jsonl").write_text(lines(rows))
    split = (f"env.held_out={prompts}", f"env.split_seed={seed}", typed("env.prompt_template", template))
    data = job("model=tiny", "env.train_data=a.jsonl", "env.reward=exact_match", *split).facts.env.data
    for _, example in data.examples():
        assert example.index == len(splits[example.split])
        splits[example.split].append(json.loads(example.problem)[0])
    assert (data.train_rows, data.eval_rows) == (len(splits["train"]), len(splits["eval"]))
    assert set(splits["train"]).isdisjoint(splits["eval"])
    return sorted(splits["eval"])


def test_the_held_out_prompts_depend_only_on_the_seed():
    rows = [{"prompt": f"Say {number}", "answer": number} for number in range(200)]
    chosen = held_out(rows)
    assert len(chosen) == 20
    assert held_out(rows[::-1]) == held_out(rows, template="Q: {prompt}") == chosen != held_out(rows, seed=1)
    assert held_out(rows * 2) == sorted(chosen * 2)
    assert len(held_out(rows, prompts=7)) == 7
