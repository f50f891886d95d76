import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest

import devplace
from devplace.checking import installation, trials
from devplace.devices import CPU
from devplace.runtime.ort.gpu_code import GpuCode, _code_in
from tests.support.command_line import devplace_command
from tests.support.cuda_stub import cuda_calls, run_over_cuda_stub
from tests.support.nccl_stub import exchange_environment

TRIALS = ["run convolutions", "run attention", "train convolutions", "train attention"]


def checked(variables, *options):
    command = [sys.executable, "-P", "-m", "devplace.cli", "devices", *options, "--json"]
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, {next(iter(row.values())): row for row in json.loads(done.stdout)}


def test_a_sound_device_passes_and_gets_a_rate():
    lines = devplace_command("devices", "--check", "--device", "cpu", "--seconds", 0).out.splitlines()
    assert {line.split()[0] for line in lines} == {"ok"}
    assert [line[9:29].strip() for line in lines[-5:]] == [*TRIALS, "rate"]
    assert "images a second" in lines[-1]


def test_a_gpu_that_computes_nothing_fails_every_trial_and_gets_no_rate(tmp_path):
    status, findings = checked(exchange_environment(log=tmp_path / "log"), "--check")
    assert status == 1
    assert [subject for subject, row in findings.items() if row["status"] != "ok"] == [*TRIALS, "train in float16"]
    assert all(findings[subject]["remedy"] for subject in TRIALS)
    assert "rate" not in findings
    assert [findings[name]["detail"][:6] for name in ("CUDA", "cuDNN", "NCCL")] == ["13.0", "9.14.0", "2.28.9"]
    assert findings["exchange"]["detail"].endswith("through NCCL")
    assert [call for call in cuda_calls(tmp_path / "log") if call.kind == "illegal"] == []


def test_a_fault_of_the_installation_has_its_remedy_and_ends_the_check():
    script = """
import dataclasses, json, os, sys, devplace
from devplace.runtime.ort import providers
from devplace.runtime.survey import survey
found = []
for variable, value in json.loads(sys.argv[1]):
    before, os.environ[variable] = os.environ.get(variable, "13000"), value
    providers._cuda_availability.cache_clear()
    found.append([dataclasses.asdict(finding) for finding in devplace.check_device()])
    listed = [status for status in survey() if status.device == "cuda:0"] if "CAPABILITY" in variable else []
    os.environ[variable] = before
print(json.dumps([found, listed]))
"""
    faults = {
        ("CUDA_STUB_DRIVER", "0"): ("driver", "Give a container access"),
        ("CUDA_STUB_DRIVER", "12080"): ("driver", "release 580 or later"),
        ("CUDA_STUB_GPUS", "0"): ("GPU", "CUDA_VISIBLE_DEVICES"),
        ("CUDA_STUB_CAPABILITY", "70"): ("GPU code", "Use another GPU"),
    }
    found, [(_, is_usable, _, problem)] = run_over_cuda_stub(script, json.dumps(list(faults)))
    for findings, (subject, remedy) in zip(found, faults.values(), strict=True):
        (failure,) = (finding for finding in findings if finding["status"] == "failed")
        assert (failure["subject"], remedy in failure["remedy"]) == (subject, True)
        assert not {finding["subject"] for finding in findings} & set(TRIALS)
    assert (is_usable, "compute capability 7.0" in problem) == (False, True)


def test_code_runs_on_later_gpus_of_its_generation_and_ptx_on_all_later_ones():
    def fat_binary(*entries):
        body = b"".join(struct.pack("<H2xIQ12xI32x5x", kind, 64, 5, number) for kind, number in entries)
        return b"filler" + struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body

    code = _code_in(fat_binary((2, 75), (2, 86)) + fat_binary((1, 100)))
    assert str(code) == "7.5, 8.6, 10.0 or later"
    assert [each for each in (70, 75, 80, 86, 89, 90, 100, 121) if code.runs_on(each)] == [75, 86, 89, 100, 121]
    assert _code_in(fat_binary((2, 75))[:-1]) == GpuCode()


def test_two_builds_of_onnx_runtime_in_one_folder_are_named(monkeypatch):
    monkeypatch.setattr(installation.metadata, "version", lambda package: "1.32.0")
    finding = list(installation.examine(CPU))[1]
    assert (finding.status, "pip uninstall onnxruntime onnxruntime-gpu" in finding.remedy) == ("warning", True)


def test_a_result_that_is_no_number_fails():
    assert trials._judged("run", "the outputs", np.nan, 1.0).status == "failed"


def test_wrong_calls_are_refused():
    assert "belong to --check" in devplace_command("devices", "--device", "cpu", status=2).err
    with pytest.raises(devplace.errors.UsageError, match="`seconds=`"):
        devplace.check_device("cpu", seconds=-1)
