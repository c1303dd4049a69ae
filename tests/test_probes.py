"""Records follow behaviour: which edits cost a retraining, and which do not."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from test_reproduce import BRIEF

from mqsmot.fingerprints import PACKAGE, digest
from mqsmot.lab.datasets import Data
from mqsmot.lab.laboratory import Lab
from mqsmot.lab.probes import Code, ask_afresh
from mqsmot.lab.records import COMMITTED, Archive, Measurement, probes_of, read_record
from mqsmot.lab.runs import Run
from mqsmot.lab.scales import Scale
from mqsmot.measurements.costs import time_by_part
from mqsmot.measurements.motion import Plan, contest
from mqsmot.measurements.shipped import tracked
from mqsmot.presets import TOY

RELEASE = json.loads((PACKAGE / "assets/probes-0.2.0.json").read_text())


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    "An output folder with a detector, a row without a TPM and two with one."
    lab = Lab("toy", out=tmp_path_factory.mktemp("recorded"), **BRIEF)
    lab.trials("table-5.10")
    return lab.out


def left_after(edits, recorded, tmp_path):
    "What a dry run lists when a copy of the package is edited by (files, pattern, replacement)."
    copy = shutil.copytree(PACKAGE, tmp_path / "mqsmot")
    for files, pattern, replacement in edits:
        texts = {path: path.read_text(encoding="utf-8") for path in copy.glob(files)}
        edited = {path: re.sub(pattern, replacement, text) for path, text in texts.items() if re.search(pattern, text)}
        assert edited, pattern
        for path, text in edited.items():
            path.write_text(text, encoding="utf-8")
    if any("box_maths" in replacement for *_, replacement in edits):
        (copy / "boxes.py").rename(copy / "box_maths.py")
    budget = ["--set", *(f"{name}={value}" for name, value in BRIEF["changes"].items())]
    budget += ["--warm-up", "4", "--frames", "3", "--seeds", "1", "--scale", "toy", "--out", recorded]
    command = [sys.executable, "-m", "mqsmot", "reproduce", "table-5.10", "--dry-run", *budget]
    other_machine = os.environ | {"OMP_NUM_THREADS": "3", "XDG_CACHE_HOME": str(tmp_path)}
    said = subprocess.run(command, cwd=tmp_path, env=other_machine, check=True, capture_output=True, text=True).stderr
    assert "probing the code" in said and "probe failed" not in said
    left = re.findall(r"(?m)^  \S+: (?:table-5.10, )?([^,]+),", said)
    assert f"{len(left)} runs to train" in said and ("in all" in said) == bool(left)
    return set(left)


HARMLESS = [
    ("model/decoder.py", r"\Z", "\n\ndef unused():\n    return 1\n"),
    ("**/*.py", r"\bto_corners\b", "corners_of"),
    ("**/*.py", r"(from (?:\.+|mqsmot\.))boxes import", r"\1box_maths import"),
    ("config.py", r"(?m)^    class_weight: ", r"    novelty: bool = False\n\g<0>"),
]
WITH_TPM = {"Refine track box", "Shadow queries"}
EDITS = {
    "unused, renamed, moved and a new setting": (HARMLESS, set()),
    "doubled box loss": ([("training/*.py", r"\.l1_weight", r"\g<0> * 2")], {"a detector", "Baseline", *WITH_TPM}),
    "another TPM": ([("motion/tpm.py", "REACH = 10.0", "REACH = 5.0")], WITH_TPM),
}


@pytest.mark.slow
@pytest.mark.parametrize(("edits", "stale"), EDITS.values(), ids=EDITS)
def test_what_an_edit_makes_stale(edits, stale, recorded, tmp_path):
    assert left_after(edits, recorded, tmp_path) == stale


@pytest.mark.slow
def test_another_processor_answers_alike():
    trials = [
        Scale("laptop").trial(*row)
        for row in [("table-5.15", "Kalman + shadow queries"), ("paper-table-1", "Motion prior")]
    ]
    wanted = [*trials, *(trial.run for trial in trials), Measurement(contest, (None, "TPM relative", Plan(), True))]
    probes = {probe.name: probe for each in wanted for probe in probes_of(each)}
    plainest = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "HF_HUB_OFFLINE": "1"}
    here = Code().ask(probes.values())
    there = ask_afresh(probes.values(), **plainest, OMP_NUM_THREADS="2", MKL_NUM_THREADS="2")
    for name, probe in probes.items():
        assert not there[name] or np.allclose(here[name], there[name], 0, probe.tolerance / 5), name


def test_a_record_and_a_work_folder_of_release_020(tmp_path):
    "They have no probes. The release's own code is recognised, and an edited copy of it is not."
    trial = Scale("laptop").trial("table-5.15", "Baseline")
    archive = Archive(tmp_path)
    record = read_record(COMMITTED / f"records/{trial.run.name}.json")
    code = {name: RELEASE["modules"][name] for name in RELEASE["modules of runs"][0]}
    stamp = {"code": code, "data": record["stamp"]["data"], "weights": record["stamp"]["weights"]}
    old = {"stamp": stamp, "evaluations": {"default": {"scores": {}}}}
    archive.write(trial.run, old)
    archive.work(trial.run).mkdir(parents=True)
    (archive.work(trial.run) / "stamp.txt").write_text(digest(stamp))
    archive.look_ahead([trial])
    assert archive.is_current(trial) and archive.is_begun(trial.run)

    code["model.decoder"] = "edited"
    archive.write(trial.run, old)
    (archive.work(trial.run) / "stamp.txt").write_text(digest(stamp))
    assert not archive.is_current(trial) and not archive.is_begun(trial.run)


def test_a_higher_method_version_makes_runs_stale(tmp_path, monkeypatch):
    archive, run = Archive(tmp_path), Run(TOY, Data("MOT17", "probe"))
    archive.write(run, {"stamp": archive.stamp(run)})
    assert archive.is_current(run)
    monkeypatch.setattr("mqsmot.lab.records.METHOD", archive.stamp(run)["method"] + 1)
    assert not archive.is_current(run)


def test_only_a_measurement_that_reads_weights_follows_them(tmp_path):
    archive, weights = Archive(tmp_path), tmp_path / "lite.safetensors"
    jobs = [Measurement(tracked, (Data("MOT17", "probe"), weights, {})), Measurement(time_by_part, (TOY, 1))]
    weights.write_bytes(b"as shipped")
    for job in jobs:
        archive.write(job, {"stamp": archive.stamp(job)})
    weights.write_bytes(b"trained for longer")
    assert [archive.is_current(job) for job in jobs] == [False, True]


def test_the_rows_do_not_read_the_shipped_weights():
    stamps = {path.stem: read_record(path)["stamp"] for path in COMMITTED.glob("records/*.json")}
    readers = {name.rpartition("-")[0] for name, stamp in stamps.items() if "lite.safetensors" in stamp["weights"]}
    assert readers == {"tracked", "box-matchers", "frame-time"}
    run = Scale("laptop").trial("table-5.10", "Baseline").run
    assert Archive(COMMITTED).stamp(run)["weights"]["shipped"] == "2c666277afa7193a"  # the file of release 0.2.0
