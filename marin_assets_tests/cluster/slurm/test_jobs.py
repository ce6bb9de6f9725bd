"""`run --cluster`: the coordinator is here, and its workers are Slurm jobs."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from marin_assets import storage
from marin_assets_tests.cluster.experiments import everything_in, folder, write_step
from marin_assets_tests.cluster.rig.slurm import STATE, mount_command, slurm
from marin_assets_tests.cluster.slurm.conftest import configure, queued
from marin_assets_tests.support.project import wait_until
from marin_assets_tests.support.text import jsonl, sentences

pytestmark = pytest.mark.slurm

UNTIL_TOLD = """print("working", flush=True)
        while not os.path.exists("finish"): time.sleep(0.1)
        Path(output, "done").touch()"""


def start_working(project, wait_for="working", resources=None):
    log = project.root / "run.log"
    run = project.start_logged(log, "marin-assets", "run", write_step(project, UNTIL_TOLD, resources))
    see(run, log, wait_for)
    return run, log


def see(run, log, text, times=1):
    wait_until(lambda: log.read_text().count(text) >= times or run.poll() is not None)
    assert log.read_text().count(text) >= times, log.read_text()


def fill_nodes(partition="main"):
    options = [f"--partition={partition}", "--nodes=2", "--exclusive", "--output=/dev/null"]
    return slurm("sbatch", "--parsable", *options, "--wrap=sleep 600")


def test_a_step_gets_its_gpu_its_data_and_its_variables_and_no_others(project, monkeypatch):
    configure(project, partition="main", account="physics", time_limit="2:00:00", options=["--nice=5"])
    monkeypatch.setenv("HF_TOKEN", "made-up-hub-token")
    monkeypatch.setenv("UNRELATED", "stays here")
    project.write("requirements.txt", "a-package-that-nobody-installs")
    project.write("../outside/data.txt", "adopted data")
    body = (
        "import subprocess; print(os.environ['HF_TOKEN'], flush=True); "
        "job = subprocess.getoutput('scontrol show job $SLURM_JOB_ID; scontrol write batch_script $SLURM_JOB_ID -'); "
        "found = [argument, Path(argument, 'data.txt').read_text(), job, {k: v[::-1] for k, v in os.environ.items()}]; "
        "Path(output, 'found.json').write_text(json.dumps(found))"
    )
    adopted = "__import__('marin_assets').adopt('raw/mine', '../outside', '2026.06.28')"
    experiment = write_step(project, body, 'ResourceConfig.with_gpu("H100", cpu=2, ram="1g")', argument=adopted)
    output = project.cli("run", experiment, "-e", "A", "$(B) $c,\nd")
    path, data, job, variables = storage.read_json(folder(project, "raw/work").path + "/found.json")
    variables = {name: value[::-1] for name, value in variables.items()}
    assert (path, data) == (str(project.root.parent / "outside"), "adopted data")
    assert [variables.get(name) for name in ("HF_TOKEN", "A", "UNRELATED")] == [
        "made-up-hub-token",
        "$(B) $c,\nd",
        None,
    ]
    assert [variables[name] for name in ("CUDA_VISIBLE_DEVICES", "SLURMD_NODENAME")] == ["0", "n2"]
    assert {"TimeLimit=02:00:00", "Requeue=0", "Nice=5", "Account=physics", "CPUs/Task=2"} < set(job.split())
    assert b"made-up-hub-token" not in output.encode() + everything_in(project.store.prefix)
    assert not storage.list_files(project.store.cache + "/slurm")


def test_what_can_never_run_is_refused_before_anything_is_submitted(project):
    for keys, resources, message in [
        ({}, 'ResourceConfig.with_gpu("A100")', "Slurm lists only nvidia_h100_80gb_hbm3"),
        ({}, 'ResourceConfig.with_cpu(ram="64g")', "--mem=65536M"),
        ({"partition": "nowhere"}, None, "nvalid partition"),
        ({"time_limit": "1-0"}, None, "over its partition's, which is 600 minutes"),
    ]:
        configure(project, **keys)
        assert message in project.cli("plan", write_step(project, "pass", resources), status=1)


def test_five_shares_take_turns_and_a_rebuilt_input_is_never_read_as_it_was(project, small_tokenizer):
    """They are two arrays, on four cores. Each node has just looked at the first result, and remembers it."""
    experiment = """
        import os
        from pathlib import Path
        from marin_assets import ResourceConfig, step, tokenized

        @step
        def text(output, *, seed):
            for number in range(5):
                Path(output, f"{number}.jsonl").write_text(Path(f"{seed}-{number}.jsonl").read_text())

        def build():
            raw = text(name="raw/text", version="dev", seed=os.environ["SEED"])
            resources = ResourceConfig.with_cpu(replicas=5)
            return tokenized("tokenized/text", raw / "*.jsonl", TOKENIZER, "dev", resources=resources)
    """
    project.write("shares.py", experiment.replace("TOKENIZER", repr(str(small_tokenizer))))
    for seed in range(10):
        project.write(f"{'ab'[seed // 5]}-{seed % 5}.jsonl", jsonl(sentences(30, seed=seed)))
    here = os.environ | {"MARIN_CLUSTER": "local", "MARIN_PREFIX": str(project.root / "here")}
    project.command("marin-assets", "run", "shares.py", "-e", "SEED", "b", env=here)
    project.cli("run", "shares.py", "-e", "SEED", "a", "--cluster", "local")
    watch = f"while sleep 0.1; do cat '{project.store.folder('raw/text', 'dev').path}'/*.jsonl; done"
    watcher = slurm("sbatch", "--parsable", "--nodes=2", "--output=/dev/null", f'--wrap=srun sh -c "{watch}"')
    assert "for 5 workers" in project.cli("run", "shares.py", "-e", "SEED", "b")
    slurm("scancel", watcher)
    expected = json.loads((project.root / "here/users/tester/tokenized/text/dev/artifact.json").read_text())
    assert project.store.folder("tokenized/text", "dev").record().digest == expected["digest"]


def test_a_job_outlasts_a_suspension_and_is_restarted_after_a_preemption_but_not_after_scancel(project):
    run, log = start_working(project)
    slurm("scontrol", "suspend", job := queued()[0])
    see(run, log, "Slurm has suspended")
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(2 * 8)  # As long as a silent worker is given.
    slurm("scontrol", "resume", job)
    assert "restart" not in log.read_text()
    urgent = fill_nodes("urgent")
    see(run, log, f"its Slurm job {job} was preempted (restart 1 of")
    slurm("scancel", urgent)
    see(run, log, "working", times=2)
    slurm("scancel", job := queued("--partition=main")[0])
    assert run.wait(60) == 1
    assert f"its Slurm job {job} was cancelled" in log.read_text()


@pytest.mark.parametrize("is_pending", [False, True])
def test_cancelling_leaves_no_job(project, is_pending):
    others = [fill_nodes()] if is_pending else []
    run, _ = start_working(project, "submitted the Slurm job" if is_pending else "working")
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    assert queued() == others
    slurm("scancel", "--user=root")


def test_the_sweeper_cancels_only_what_has_lost_its_coordinator(project, monkeypatch):
    monkeypatch.setenv("MARIN_LEASE_SECONDS", "3")
    other = fill_nodes()
    alive = project.start("marin-assets", "run", write_step(project, "pass", None, name="alive"))
    kept = wait_until(lambda: len(jobs := queued()) == 2 and jobs)
    lost, _ = start_working(project, "submitted the Slurm job")
    lost.kill()
    assert project.cli("cluster", "sweep").count("deleted marin-raw-work-") == 1
    assert sorted(queued()) == sorted(kept) and alive.poll() is None
    slurm("scancel", "--user=root", "--state=pending")
    slurm("scancel", other)


def test_builders_whose_file_locks_do_not_meet_build_once(project, tmp_path):
    (second := tmp_path / "mount").mkdir()
    slurm(*mount_command(os.environ[STATE], second))
    elsewhere = os.environ | {"MARIN_PREFIX": str(second / Path(project.store.prefix).name)}
    try:
        first, _ = start_working(project)
        waiting = project.start_logged(
            log := project.root / "second.log", "marin-assets", "run", "work.py", env=elsewhere
        )
        see(waiting, log, "another run is building it")
        project.write("finish", "")
        assert [first.wait(60), waiting.wait(60)] == [0, 0]
    finally:
        project.end_processes()
        slurm("umount", "--lazy", str(second))
    assert "cached   raw/work" in log.read_text()
    assert len(folder(project, "raw/work").attempts()) == 1


def test_a_submitted_run_is_a_job_that_can_be_followed_stopped_and_submitted_again(project):
    def submit():
        return project.command("marin-assets", "submit", "work.py", "-e", "A", "b", stderr=subprocess.DEVNULL)[:8]

    write_step(project, UNTIL_TOLD + "; print('A is', os.environ['A'])", None)
    follower = project.start_logged(log := project.root / "log", "marin-assets", "job", "logs", "-f", first := submit())
    see(follower, log, "working")
    assert len(queued()) == 2
    project.cli("job", "stop", first)
    assert follower.wait(60) == 1
    assert not queued()
    project.write("finish", "")
    assert "A is b" in project.cli("job", "logs", "-f", second := submit())
    assert [(run["id"][:8], run["status"]) for run in project.cli_json("job", "list")] == [
        (second, "success"),
        (first, "canceled"),
    ]
    assert project.cli_json("job", "describe", second)["artifacts"] == ["raw/work"]
    wait_until(lambda: not queued())


def test_a_submitted_run_goes_on_past_its_coordinators_time_limit(project):
    configure(project, coordinator={"time_limit": 1})
    write_step(project, UNTIL_TOLD, None)
    run_id = project.command("marin-assets", "submit", "work.py", stderr=subprocess.DEVNULL).strip()
    follower = project.start_logged(log := project.root / "log", "marin-assets", "job", "logs", "-f", run_id)
    see(follower, log, "The coordinator's time is up")
    project.write("finish", "")
    assert follower.wait(120) == 0, log.read_text()
    wait_until(lambda: not queued())


def test_the_check_tries_two_nodes_with_a_bucket_and_names_a_wrong_partition(project, bucket):
    output = project.cli("cluster", "check", "--replicas", "2")
    assert output.count("ok      ") == 5 and "it computed on 2 x cpu" in output
    configure(project, partition="nowhere")
    output = project.cli("cluster", "check", status=1)
    assert "FAILED  access" in output and "nowhere" in output and "skipped job" in output
    assert not storage.list_files(bucket + "/users")


def test_a_step_whose_nodes_are_drained_is_not_refused(project):
    slurm("scontrol", "update", "nodename=n2", "state=drain", "reason=repairs")
    try:
        project.cli("plan", write_step(project, "pass", 'ResourceConfig.with_gpu("H100")'))
    finally:
        slurm("scontrol", "update", "nodename=n2", "state=resume")
