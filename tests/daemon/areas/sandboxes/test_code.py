import httpx
import pytest

from pinfold import Problem
from tests.support.sandboxes import refusal

MB = 1 << 20


def test_state_is_kept_and_the_last_expression_is_the_result(box):
    box.write_file("json.py", b"raise SystemExit('not the standard one')")
    box.write_file("mine.py", b"ANSWER = 42")
    first = box.python("from mine import ANSWER\nclass Point: x = ANSWER")
    assert (first.fresh, first.results, first.error) == (True, [], None)
    second = box.python(
        "import os, pickle, sys\nprint('é', end=''); os.system('echo child; echo oh >&2')\n"
        "pickle.loads(pickle.dumps(Point())).x"
    )
    assert (second.text, second.stderr, second.fresh) == ("42", "oh\n", False)
    assert sorted(second.stdout) == sorted("échild\n")
    assert box.python("import asyncio\nawait asyncio.sleep(0, _ + 1)").text == "43"
    assert box.python("if True:\n  !echo $((2 + 3))").stdout == "5\n"
    assert box.processes().items == []


def test_rich_values_come_with_their_media_types(box):
    result = box.python("""class Rich:
    def __repr__(self): return "rich \\ud800"
    def _repr_html_(self): return "<b>a</b>"
    def _repr_png_(self): return b"\\x89PNG", {}
    def _repr_json_(self): return {"a": 1}
    def _repr_latex_(self): raise ValueError
display(Rich); Rich()""")
    shown, value = result.results
    assert (shown.main, list(shown.data), value.main, value.png) == (False, ["text/plain"], True, b"\x89PNG")
    assert value.data == {
        "text/plain": "rich \\ud800",
        "text/html": "<b>a</b>",
        "image/png": "iVBORw==",
        "application/json": '{"a": 1}',
    }


def test_an_error_has_a_traceback_of_the_users_code_alone(box):
    box.python("def f():\n    return 1 / 0")
    error = box.python("x = 1\nf()").error
    assert (error.name, error.message) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / 0" in error.traceback
    assert error.traceback.count("File") == 2
    names = [box.python(code).error.name for code in ("1 +", "exit(3)", "\0", "x.y")]
    assert names[:2] + names[3:] == ["SyntaxError", "SystemExit", "AttributeError"]
    assert box.python("x").text == "1"


def test_a_timeout_interrupts_the_code_and_its_children_and_keeps_the_state(box):
    for code in ("while True: pass", "import os; os.system('sleep 999')", "await asyncio.sleep(999)"):
        box.python("import asyncio; x = 1")
        result = box.python(code, timeout_seconds=0.1)
        assert (result.ending, result.error.name) == ("timed_out", "TimeoutError")
        assert box.python("x").text == "1"


def test_hanging_up_interrupts_the_code(box, daemon):
    box.python("import time")
    with pytest.raises(httpx.ReadTimeout):
        daemon.http(box.client.link.token).post(
            f"/v1/sandboxes/{box.id}/code", json={"code": "time.sleep(999)"}, timeout=0.2
        )
    assert box.python("time.__name__").text == "'time'"


@pytest.mark.slow
def test_code_that_will_not_be_interrupted_loses_its_interpreter(box):
    result = box.python("import signal; signal.signal(2, signal.SIG_IGN)\nwhile 1: pass", timeout_seconds=0.5)
    assert (result.ending, result.error.name) == ("lost", "InterpreterLost")
    assert "would not be interrupted" in result.error.message
    assert box.python("1").fresh


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("os._exit(7)", "status 7"),
        ("os.kill(os.getpid(), 11)", "signal 11"),
        ("x = b'a' * (1 << 30)", "out of memory"),
        ("open(f'/proc/{os.getppid()}/fd/1', 'w').write('?\\n')", "cannot read"),
        ("f = open(f'/proc/{os.getppid()}/fd/1', 'w')\nwhile 1: f.write('a' * 65536)", "cannot read"),
        (
            "f = open(f'/proc/{os.getppid()}/fd/1', 'w')\nwhile 1: f.write('{\"type\": \"value\"}\\n')",
            "cannot read",
        ),
    ],
)
def test_an_interpreter_that_dies_or_lies_is_reported_and_replaced(box, code, said):
    result = box.python(f"import os; print('last words')\n{code}")
    assert result.ending == "lost"
    assert said in result.error.message
    assert said == "cannot read" or result.stdout == "last words\n"
    assert box.python("os").error.name == "NameError"


@pytest.mark.slow
def test_output_and_values_are_bounded_and_the_state_is_kept(box):
    result = box.python("print('a' * 3_000_000)\nfor n in range(200): display(n)")
    assert (len(result.stdout), len(result.results), result.truncated) == (MB, 100, True)
    result = box.python("class Big: _repr_html_ = lambda self: 'a' * 9_000_000\ndisplay(Big()); 'b' * 10**6")
    assert (len(result.results), result.truncated) == (1, True)
    assert "characters left out" in result.text
    assert box.python("#" * (MB - 2) + "\nn").text == "199"


def test_a_context_has_its_own_state_folder_and_user(box):
    here = "import os; os.getuid(), os.getcwd(), os.getenv('A')"
    assert box.python(here, context="b", user="7", cwd="/tmp", env={"A": "a"}).text == "(7, '/tmp', 'a')"
    assert box.python(here, context="b").text == "(7, '/tmp', None)"
    assert box.python("os").error.name == "NameError"
    assert refusal(box.python, "1", context="b", user="8") == (409, "context_has_user")
    box.remove_context("b")
    assert box.python(here, context="b").text == "(0, '/workspace', None)"
    for number in range(6):
        box.python("", context=str(number))
    assert refusal(box.python, "", context="more") == (409, "too_many_contexts")


def test_an_image_without_python_is_told_what_to_do(box):
    box.sh("rm $(command -v python3)")
    with pytest.raises(Problem, match="builtin:python") as refused:
        box.python("1")
    assert refused.value.code == "no_python"
