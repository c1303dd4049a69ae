"""`mqsmot reproduce`: what it trains, what it keeps, and what it never passes off as new."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest
import submitit
from test_cli import run

from mqsmot.data.scenes import generate_scene, write_sequence
from mqsmot.files import InputError
from mqsmot.lab.datasets import Data, load, missing_sequences
from mqsmot.lab.laboratory import Lab, scores_of
from mqsmot.lab.records import COMMITTED, Archive, read_record
from mqsmot.lab.reproduce import reproduce
from mqsmot.lab.runs import Run, Trial
from mqsmot.lab.scales import BUDGETS, Scale
from mqsmot.lab.tables import EXPERIMENTS, catalogue, read_asset
from mqsmot.lab.tasks import Task, run_on_slurm
from mqsmot.lab.verdicts import judge
from mqsmot.measurements.data_sets import submit
from mqsmot.presets import TOY

BRIEF = {"changes": {"training.steps": 4, "tracking.detect": 0.02}, "warm_up": 4, "frames": 3, "seeds": 1, "workers": 1}


def records(out):
    return {path.stem: read_record(path) for path in out.glob("records/*.json")}


def changed(out, before):
    return {name for name, record in records(out).items() if record["finished"] != before.get(name, {}).get("finished")}


@pytest.fixture
def in_this_process(monkeypatch):
    "Spares the start of a worker."

    def run_locally(tasks, count):
        for task in tasks:
            replace(task, threads=0)()
        return {}

    monkeypatch.setattr("mqsmot.lab.laboratory.run_locally", run_locally)


@pytest.fixture
def lab(tmp_path, in_this_process):
    lab = Lab("toy", out=tmp_path / "out", **BRIEF)
    lab.ablation("table-5.10")
    return lab


def test_every_numbered_table_and_figure_is_accounted_for():
    tables = {1: 1, 2: 1, 3: 3, 4: 3, 5: 20, "b": 1, "c": 2}
    figures = {1: 1, 2: 28, 3: 6, 4: 2, 5: 5, "d": 1}
    numbered = {"paper-table-1", *(f"paper-figure-{number}" for number in range(1, 7))}
    for kind, counts in ("table", tables), ("figure", figures):
        numbered |= {f"{kind}-{part}.{number}" for part, count in counts.items() for number in range(1, count + 1)}
    made, omitted = {name for name in catalogue() if re.search(r"\d", name)}, set(read_asset("catalogue")["omitted"])
    assert made | omitted == numbered and not made & omitted and set(read_asset("published")) <= made


def test_shared_runs_are_trained_once(lab):
    before = records(lab.out)
    lab.ablation("table-5.12")
    assert len(before) == 4 and changed(lab.out, before) == {lab.run_of("table-5.12", "Masking").name}


def test_forcing_a_row_repeats_it_and_nothing_else(lab):
    before, table = records(lab.out), (lab.out / "tables/table-5.10.csv").read_bytes()
    Lab("toy", out=lab.out, force=True, rows=["Shadow queries"], **BRIEF).ablation("table-5.10")
    name = lab.run_of("table-5.10", "Shadow queries").name
    old, new = (each[name]["evaluations"]["default"]["scores"] for each in (before, records(lab.out)))
    assert changed(lab.out, before) == {name} and old == new and new["COMBINED"]["Dets"] > 0
    assert (lab.out / "tables/table-5.10.csv").read_bytes() == table


def test_a_row_reloads_without_its_work_folder(lab):
    shutil.rmtree(lab.out / "work")
    finished = lab.reload("table-5.10", "Baseline")
    scores = lab.archive.read(finished.run)["evaluations"]["default"]["scores"]["COMBINED"]
    assert finished.score(finished.tracker())["HOTA"] == pytest.approx(scores["HOTA"], abs=1e-3)
    assert finished._repr_jpeg_().startswith(b"\xff\xd8")


def test_an_interrupted_grid_goes_on(lab):
    path = lab.out / f"records/{lab.run_of('table-5.10', 'Baseline').name}.json"
    before = records(lab.out)
    path.write_text(json.dumps({**before[path.stem], "evaluations": {}}))  # as after training, before scoring
    (task,) = lab.plan(lab.scale.trials("table-5.10"))
    lab.run([task])
    assert not changed(lab.out, before) and records(lab.out)[path.stem]["evaluations"].keys() == {"default"}


def test_a_tuned_row_reloads_with_its_thresholds(tmp_path, in_this_process):
    lab = Lab("toy", out=tmp_path, **BRIEF)
    finished = lab.reload("table-5.18", "Optimised")
    tuned, config = lab.archive.found(finished.trial)["tuned"], finished.tracker().config
    assert tuned == {f"tracking.{name}": getattr(config, name) for name in ("detect", "keep", "revive", "patience")}
    assert config != finished.run.config.tracking


def test_thresholds_are_chosen_on_frames_that_are_neither_trained_on_nor_scored(tmp_path, in_this_process, monkeypatch):
    seen = []

    def choose(tracker, sequences, cache):
        seen.extend(sequences)
        return {"detect": 0.1, "keep": 0.2, "revive": 0.2}

    monkeypatch.setattr("mqsmot.lab.runs.choose_thresholds", choose)
    lab, data = Lab("toy", out=tmp_path), Data("MOT17", "generated", frames=3, aside=0.25)
    run = Run(TOY.set({"training.steps": 1}), data)
    chosen, fixed = (lab.archive.finished(each) for each in lab.complete([Trial(run), Trial(run, fixed=True)]))
    assert (chosen.tracker().config.keep, fixed.tracker().config.keep) == (0.2, TOY.tracking.keep)
    ours, trained, scored = (
        {(each.name, each.first - 1 + number) for each in part for number in each.numbers}
        for part in (seen, load(data).train[0].sequences, load(data).validate)
    )
    assert len(ours) == 5 * 10 and len(trained) == 30 * 30 and not ours & (trained | scored)


def test_a_warm_up_records_its_learning_curve(tmp_path, in_this_process, monkeypatch):
    toy = BUDGETS["toy"]
    monkeypatch.setitem(BUDGETS, "toy", replace(toy, detector={**toy.detector, "training.snapshots": 1}))
    lab = Lab("toy", out=tmp_path, **BRIEF)
    (trial,) = lab.complete([lab.scale.trial("table-5.10", "Baseline")])
    assert list(lab.archive.read(trial.run.detector)["evaluations"]) == ["snapshot=1", "default"]
    assert not lab.plan([trial])


def test_a_stale_trial_is_scored_again_but_not_trained(lab):
    before, trial = records(lab.out), lab.scale.trial("table-5.10", "Baseline")
    record = lab.archive.read(trial.run)
    found = record["evaluations"]["default"]
    found |= {"code": "other", "probes": dict.fromkeys(found["probes"], [1.0]), "scores": {}}
    lab.archive.write(trial.run, record)
    lab.ablation("table-5.10")
    assert not changed(lab.out, before) and lab.archive.is_current(trial)
    assert lab.archive.found(trial)["scores"] == before[trial.run.name]["evaluations"]["default"]["scores"]


def test_a_changed_row_is_shown_before_and_after(lab, monkeypatch, caplog):
    trial = lab.scale.trial("table-5.10", "Baseline")
    record = lab.archive.read(trial.run)
    scores = record["evaluations"]["default"]["scores"]["COMBINED"]
    now, scores["HOTA"], record["stamp"]["method"] = scores["HOTA"], scores["HOTA"] + 7, 0
    lab.archive.write(trial.run, record)
    monkeypatch.setattr("mqsmot.lab.reproduce._execute", lambda *_: [])
    monkeypatch.setattr("mqsmot.lab.reproduce.write_report", lambda *_: None)
    with caplog.at_level("INFO", "mqsmot"):
        reproduce(["table-5.10"], "toy", out=lab.out, **BRIEF)
    (line,) = (line.strip() for line in caplog.text.splitlines() if " -> " in line)
    assert line == f"Baseline (generated, for MOT17): HOTA {now + 7:.1f} -> {now:.1f}, -7.0, no repeats"


def test_a_record_says_what_made_it(lab):
    record = lab.archive.read(lab.run_of("table-5.10", "Baseline"))
    assert record["precision"] in ("float32", "bfloat16") and record["libraries"]["torch"] == version("torch")


def test_without_data_old_rows_are_marked(tmp_path, monkeypatch):
    monkeypatch.delenv("MQSMOT_DATA", raising=False)
    monkeypatch.setattr("mqsmot.lab.records.METHOD", 0)
    monkeypatch.setattr(Archive, "look_ahead", lambda *_: None)  # the version decides before any probe
    lab = Lab(out=tmp_path / "out")
    lab.ablation("table-5.5")
    commit = lab.archive.read(lab.scale.trial("table-5.5", "MQS", seed=2).run)["commit"]
    assert f"from other code ({commit})" in pd.read_csv(lab.out / "tables/table-5.5.csv")["remark"][3]
    with pytest.raises(InputError, match="has no MOT17"):
        Lab(out=lab.out, force=True).trials("table-5.5")


def test_an_unexported_edit_is_named(tmp_path, monkeypatch, caplog):
    cells = [{"cell_type": "code", "source": [text]} for text in ("#| default_exp idea", "#| export\nx = 1")]
    (tmp_path / "nbs").mkdir()
    (tmp_path / "nbs/idea.ipynb").write_text(json.dumps({"cells": cells}))
    monkeypatch.setattr("mqsmot.lab.reproduce.CHECKOUT", tmp_path)
    run("reproduce", "table-4.3", "--dry-run", "--out", tmp_path / "out")
    assert "idea.ipynb is newer than its export" in caplog.text


UNPACKED = {
    "DanceTrack": [
        "dancetrack/train1/dancetrack0001",
        "dancetrack/train2/dancetrack0052",
        "dancetrack/val/dancetrack0004",
    ],
    "SportsMOT": [
        "SportsMOT/dataset/train/v_a_c001",
        "SportsMOT/dataset/train/v_b_c001",
        "SportsMOT/dataset/val/v_c_c001",
    ],
}


@pytest.mark.parametrize("name", UNPACKED)
def test_a_data_set_as_it_unpacks(name, tmp_path):
    *train, val = UNPACKED[name]
    for seed, folder in enumerate(train):
        write_sequence(generate_scene(seed, frames=2), tmp_path / folder)
    data = Scale("thesis", tmp_path).data(name)
    with pytest.raises(InputError, match="but not its val split"):
        load(data)
    write_sequence(generate_scene(9, frames=2), tmp_path / val)
    assert [each.name for each in load(data).train[0].sequences + load(data).validate] == [
        Path(folder).name for folder in UNPACKED[name]
    ]
    assert [lack.split(" of ")[0] for lack in missing_sequences(data)] == [
        f"{name}'s train split has 2",
        f"{name}'s val split has 1",
    ]


def test_other_data_under_the_same_name_is_noticed(tmp_path):
    for root, seed in ("a", 0), ("moved", 0), ("b", 1):
        write_sequence(generate_scene(seed, frames=6), tmp_path / root / "MOT17/train/MOT17-02")
    archive = Archive(tmp_path / "out")
    ours, moved, other = (Run(TOY, Scale("laptop", tmp_path / root).data("MOT17")) for root in ("a", "moved", "b"))
    archive.write(ours, {"stamp": archive.stamp(ours)})
    assert archive.is_current(moved) and not archive.is_current(other)


def test_refusals(tmp_path, caplog):
    (tmp_path / "README.md").write_text("# My project\n")
    with pytest.raises(SystemExit, match="has a README.md that is no report"):
        run("reproduce", "table-4.3", "--out", tmp_path)
    with pytest.raises(SystemExit, match="there is no row 'MSQ'"):
        run("reproduce", "table-5.5", "--scale", "toy", "--out", tmp_path / "out", "--force", "--row", "MSQ")
    write_sequence(generate_scene(0, frames=6), tmp_path / "MOT17/train/MOT17-02")
    for table, cause in ("table-5.8", "has no DanceTrack"), ("table-5.12", "detectors/mqs.pth: no such file"):
        with pytest.raises(SystemExit, match=cause):
            run("reproduce", table, "--scale", "thesis", "--data", tmp_path, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists() and "MOT17 lacks MOT17-04, MOT17-05, MOT17-09" in caplog.text


def test_a_submission_trains_on_everything(tmp_path, in_this_process):
    names = ["train/dancetrack0001", "val/dancetrack0002", *(f"test/dancetrack{number:04}" for number in range(3, 38))]
    for seed, name in enumerate(names):
        write_sequence(generate_scene(seed, frames=2), tmp_path / "DanceTrack" / name)
    lab = Lab(data=tmp_path, out=tmp_path / "out")
    everything = Run(TOY.set({"training.steps": 1}), replace(lab.scale.data("DanceTrack"), hold_out=False))
    assert len(ZipFile(lab.archive.work(everything) / lab.measure(submit, everything)).namelist()) == 35
    assert "trained on 4 frames of 2 sequences" in lab.archive.read(everything)["data"][0]


def test_every_claim_finds_its_rows():
    evidence = [judge(claim, COMMITTED).evidence for claim in read_asset("claims")["claims"] if "table" in claim]
    assert all(" against " in each for each in evidence)


@pytest.mark.parametrize(
    ("state", "log", "cause"),
    [
        ("OUT_OF_MEMORY", "", "killed it for lack of memory"),
        ("FAILED", "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n", "killed it for lack of memory"),
        ("NODE_FAIL", "", "the state NODE_FAIL with no result; see .*7_0_log.err"),
    ],
)
def test_a_job_that_slurm_killed(state, log, cause, tmp_path, monkeypatch):
    class Killed(submitit.Job):
        def done(self, force_check=False):
            return True

    Killed.state, job = state, Killed(tmp_path, "7")
    job._results_timeout_s = 0
    job.paths.stderr.write_text(log)
    monkeypatch.setattr(submitit.AutoExecutor, "submit_array", lambda self, tasks: [job])
    lab = Lab("toy", out=tmp_path / "out")
    (said,) = run_on_slurm([Task(lab.archive, lab.run_of("table-5.5", "MQS"))], {"cluster": "local"}).values()
    assert re.search(cause, said)


@pytest.mark.slow
def test_through_submitit(tmp_path):
    lab = Lab("toy", out=tmp_path, slurm={"cluster": "local", "timeout_min": 5}, **BRIEF)
    good = lab.scale.trial("table-5.5", "MQS")
    broken = Task(lab.archive, Run(good.run.config.set({"model.classes": [7]}), good.run.data))
    with pytest.raises(InputError, match="1 of 3 runs failed.*the labels have classes"):
        lab.run([broken, *lab.plan([good])])
    assert not lab.plan([good])


@pytest.mark.slow
def test_the_committed_tables_redraw_from_their_records(tmp_path):
    "After a change to a method, this fails until `mqsmot reproduce all` has been run, with or without the data."
    no_data = {name: value for name, value in os.environ.items() if name != "MQSMOT_DATA"}
    subprocess.run([sys.executable, "-m", "mqsmot", "reproduce", "all", "--out", tmp_path], check=True, env=no_data)
    texts = ["tables/[!.]*", "repeats/[!.]*", "figures/*.md"]
    ours, committed = (
        {path.relative_to(out): path.read_bytes() for pattern in texts for path in out.glob(pattern)}
        for out in (tmp_path, COMMITTED)
    )
    assert ours.keys() == committed.keys() and [name for name in ours if ours[name] != committed[name]] == []
    kept = [path for path in COMMITTED.rglob("*.*") if "work" not in path.relative_to(COMMITTED).parts]
    assert sum(path.stat().st_size for path in kept) < 30e6


@pytest.mark.slow
def test_plain_papermill(tmp_path):
    command = [Path(sys.executable).with_name("papermill"), EXPERIMENTS / "07_set_up.ipynb", tmp_path / "done.ipynb"]
    subprocess.run([*command, "-p", "scale", "toy", "-p", "out", tmp_path, "-p", "only", "table-b.1"], check=True)
    table = pd.read_csv(tmp_path / "tables/table-b.1.csv").set_index("row").drop("frame distance")
    for name in "MOT17", "DanceTrack", "SportsMOT":
        assert table[name].astype(float).tolist() == pytest.approx(table[f"{name} quoted"].astype(float).tolist())


@pytest.mark.slow
def test_the_thesis_scale_on_real_frames(data_root, tmp_path, caplog):
    few = ["training.detector=random", "training.steps=2", "training.batch=1", "training.workers=0"]
    run(
        "reproduce",
        "table-5.2",
        "--scale",
        "thesis",
        "--data",
        data_root,
        "--out",
        tmp_path,
        "--frames",
        1,
        "--set",
        *few,
    )
    assert "in all" in caplog.text and "Start: random weights" in (tmp_path / "tables/table-5.2.md").read_text()
    (record,) = (each for each in records(tmp_path).values() if "settings" in each)
    assert (record["settings"]["model.trunk"], record["settings"]["clips.long_side"]) == ("resnet50", 1536)


@pytest.mark.slow
def test_the_toy_scale_notices_a_blind_tpm(tmp_path):
    lab = Lab("toy", out=tmp_path, seeds=1)
    seeing = lab.scale.trials("table-5.10")[1:]
    blind = [replace(trial, control="blind") for trial in seeing]
    hota = scores_of(lab.archive, lab.complete(seeing + blind))["HOTA"].to_numpy()
    assert (hota[:2] - hota[2:] > 3).all()
