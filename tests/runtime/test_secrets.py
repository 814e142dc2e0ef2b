import itertools
import random

from rlrun.runtime.secrets import Redactor, secret_values


def test_a_stream_is_masked_wherever_it_is_cut(samples):
    rng = random.Random(0)
    for _ in range(samples(500, 20_000)):
        secret = "".join(rng.choices("ab-", k=rng.randint(1, 6)))
        text = "".join(rng.choices([secret, secret[:-1], "a", "b", "x"], k=12)).encode()
        cuts = sorted({0, len(text), *rng.choices(range(len(text)), k=rng.randint(0, 9))})
        chunks = [text[start:end] for start, end in itertools.pairwise(cuts)]
        redactor = Redactor([secret])
        assert b"".join(map(redactor.feed, [*chunks, b""])) == text.replace(secret.encode(), b"[secret]")


def test_a_secret_is_masked_in_a_url_and_in_json():
    text = b'p@ss/w d" p%40ss%2Fw%20d%22 p%40ss/w%20d%22 p%40ss%2Fw+d%22 p@ss/w d\\"'
    assert Redactor(['p@ss/w d"']).masked(text) == b" ".join([b"[secret]"] * 5)


def test_output_is_not_held_back_without_cause():
    assert Redactor(["secret"]).feed(b"step 1\nthe sec") == b"step 1\nthe "


def test_a_variable_that_looks_like_a_secret_need_not_be_named(monkeypatch, tmp_path):
    given = {"MY_API_KEY": "0123456789abcdef", "NAMED": "abcd", "SORT_KEY": "name", "SSH_KEY": str(tmp_path)}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert secret_values(["NAMED"]).keys() & given.keys() == {"MY_API_KEY", "NAMED"}
