import pytest

from tests.helpers import findings, job, write


@pytest.mark.parametrize(("backend", "name"), [("verl", "data.train_files"), ("skyrl", "data.train_data")])
def test_a_native_key_may_list_the_files_that_the_run_does_not_name(backend, name):
    first, second = write("a.jsonl", "{}"), write("b.jsonl", "{}")
    listed = f"[{first},{second}]"
    overrides = ("model=qwen3_4b", "env=native", f"backend={backend}", f"native.{backend}.{name}={listed}")
    planned = job(*overrides)
    assert [word for word in planned.command.args if word.startswith(f"{name}=")] == [f"{name}={listed}"]
    assert not [finding for finding in findings(*overrides) if "env.train_data" in finding.keys]
    assert findings(*overrides, f"env.train_data={first}", code="native-key-taken")
    second.write_text("{ }")
    assert job(*overrides).id != planned.id
    second.unlink()
    assert any(str(second) in finding.message for finding in findings(*overrides, level="needs"))
