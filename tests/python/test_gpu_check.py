import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from capped_card import stage
from capped_card.batch_search import Bracket, search_batch
from capped_card.card import Timeline

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check"


@pytest.mark.parametrize("largest", [0, 1, 5, 14, 15, 16, 49, 330])
def test_the_search_finds_the_largest_batch(largest):
    bracket = search_batch(lambda batch: batch <= largest, 15, lambda _: True)
    assert bracket.fitting <= largest < bracket.failing <= bracket.fitting * 1.02 + 1


def test_a_search_that_is_out_of_time_says_what_it_knows():
    assert search_batch(lambda batch: batch < 99, 5, lambda batch: batch < 30) == Bracket(20, None)
    assert search_batch(lambda batch: batch < 5, 16, lambda _: False) == Bracket(4, 8)


def test_copy_overlap_counts_time_under_several_kernels_once():
    assert Timeline([(0, 3), (1, 2), (2, 4), (7, 20)], [(2, 8), (10, 12)]).copy_overlap() == 5 / 8
    assert Timeline([(0, 3)], []).copy_overlap() is None


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 1, "no GPU to check"),
        (["bert-9"], 2, "unknown argument 'bert-9'"),
        (["--seconds", "soon"], 2, "--seconds needs a whole number"),
        (["--results"], 2, "--results needs a value"),
    ],
)
def test_it_fails_at_once_and_says_why(arguments, status, message, tmp_path):
    results = tmp_path / "results.jsonl"
    done = subprocess.run(
        [SCRIPT, "--results", results, *arguments],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status
    assert message in done.stderr
    assert not results.exists()


@pytest.mark.parametrize(("our_largest", "passes"), [(21, False), (22, True)])
def test_a_stage_fails_if_save_on_cpu_fits_more(our_largest, passes, tmp_path, monkeypatch):
    def contender(_card, _workload, method):
        largest = our_largest if method == "ebbtide" else 22
        made = mock.Mock(fits=lambda batch: batch <= largest, is_ebbtide=False)
        made.trainer.workload.default_batch_size.return_value = 16
        return made

    monkeypatch.setattr(stage, "Contender", contender)
    monkeypatch.setattr(stage, "measure", lambda *_: {})
    card = mock.Mock(source="a mock", cap=lambda *_: 1)
    card.name.return_value = "a mock"
    results = tmp_path / "results.jsonl"
    assert stage.run_stage(card, "marian-8", results, 100, 100) == passes
    lines = map(json.loads, results.read_text().splitlines())
    assert [line["method"] for line in lines if "failed" in line] == ([] if passes else ["ebbtide"])


def rehearse_with_stand_ins(folder, python_cases, *stages):
    """`python_cases` are branches of a shell's `case` over the interpreter's arguments."""
    scripts = {
        "cmake": f"mkdir -p {folder}/site",
        "python": f'case "$*" in {python_cases} *executable* | *find_torch*) echo "$0" ;; esac',
        "tests/cuda_double_tests": "",
    }
    (folder / "tests").mkdir()
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    environment = {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "PYTHON": str(folder / "python"),
        "EBBTIDE_BUILD_DIR": str(folder),
    }
    command = [SCRIPT, "--rehearse", "--results", folder / "results.jsonl", *stages]
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_it_asks_for_pytest_before_it_builds(tmp_path):
    done = rehearse_with_stand_ins(tmp_path, '*"import pytest"*) exit 1 ;;', "tests")
    assert done.returncode == 1
    assert "needs pytest" in done.stdout
    assert not (tmp_path / "site").exists()


def test_its_last_line_names_the_stages_that_failed_in_this_run(tmp_path):
    def failure(name):
        return json.dumps({"stage": name, "method": "ebbtide", "failed": "out of time"})

    results = tmp_path / "results.jsonl"
    results.write_text(failure("bert-8") + "\n")
    cases = (
        '*"-m pytest"*) exit 1 ;; '
        f"*rehearse.py*) echo '{failure('marian-8')}' >> {results}; exit 1 ;;"
    )
    done = rehearse_with_stand_ins(tmp_path, cases, "tests", "bert-8", "marian-8")
    assert done.returncode == 1
    assert "these stages failed: tests marian-8." in done.stdout.splitlines()[-1]
