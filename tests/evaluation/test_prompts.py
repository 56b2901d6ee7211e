import pytest
from typer.testing import CliRunner

from vllm_paged_prefill_plugin.cli import app
from vllm_paged_prefill_plugin.cli.evaluation.prompts import built_in_prompts, read_prompts, with_shots

PROMPTS = ["Où est la gare ?", "One\u2028line", "42"]
LINES = {".txt": PROMPTS, ".jsonl": ['{"prompt": "Où est la gare ?"}', '{"id": 1, "text": "One\u2028line"}', '"42"']}
SAVED = {
    "clean": lambda lines: "\n".join(lines) + "\n",
    "no last newline": "\n".join,
    "CRLF": lambda lines: "\r\n".join(lines) + "\r\n",
    "byte-order mark": lambda lines: "\ufeff" + "\n".join(lines),
    "blank lines": lambda lines: "\ufeff\r\n" + "\n \t\n\n".join(lines) + "\n\n",
}


@pytest.mark.parametrize("suffix", LINES)
@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, suffix, save):
    (path := tmp_path / f"prompts{suffix}").write_bytes(save(LINES[suffix]).encode())

    assert read_prompts(path) == PROMPTS


def test_fields_are_joined_and_shots_lead_every_prompt(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text("".join(f'{{"a": "A{n}", "q": "Q{n}"}}\n' for n in range(3)))

    assert with_shots(read_prompts(path, ["q", "a"]), 1) == ["Q0\nA0\n\nQ1\nA1", "Q0\nA0\n\nQ2\nA2"]


def test_there_are_built_in_prompts_of_mixed_lengths():
    prompts = built_in_prompts()

    assert len(set(prompts)) == len(prompts) >= 24
    assert max(map(len, prompts)) > 100 * min(map(len, prompts))


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b'"a"\r\n\r\n{"prompt": "b"\r\n', [], "p.jsonl, line 3: not JSON"),
        (b'"a"\n{"question": "b"}', [], "line 2: no field 'prompt'. Choose among question with --field"),
        (b'{"prompt": 5}', [], "line 1: field 'prompt' must be text"),
        (b'{"prompt": " "}', [], "line 1: field 'prompt' must be text that is not empty"),
        (b'["a"]', [], "line 1: expected a string or an object"),
        (b'"a"', ["--field", "q"], "line 1: expected an object"),
        (b'"a"\n"caf\xe9"', [], "line 2: not UTF-8"),
        ('"a"'.encode("utf-16-le"), [], "line 1: not UTF-8"),
        (b"\n\n", [], "there are no prompts"),
        (b'"a"', ["--shots", "1"], "--shots 1 leaves none"),
        (None, [], "p.jsonl: No such file"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_place(tmp_path, content, options, cause):
    path = tmp_path / "p.jsonl"
    if content is not None:
        path.write_bytes(content)

    outcome = CliRunner().invoke(app, ["eval", "model", "--prompts", str(path), *options])

    [line] = outcome.output.splitlines()
    assert cause in line
    assert outcome.exit_code == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["eval", "model", "--field", "q"], "--field needs --prompts"),
        (["eval", "model", "--skip-softmax", "0"], "must be positive"),
        (["eval", "model", "--engine-args", '{"max_model_len": 8}'], "use --context"),
        (["eval", "model", "--json", "absent/report.json"], "cannot write"),
        (["check", "absent.json"], "absent.json: No such file"),
        (["check", "model", "--baseline", "fa9"], "must be one of fa2"),
        (["check", "model", "--engine-args", '{"pipeline_parallel_size": 2}'], "on one rank"),
    ],
)
def test_a_bad_option_gets_one_line(arguments, cause):
    outcome = CliRunner().invoke(app, arguments)

    [line] = outcome.output.splitlines()
    assert cause in line
    assert outcome.exit_code == 2
