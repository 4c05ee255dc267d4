"""What can be checked without a cluster."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import click
import kubernetes_validate
import yaml

from tests.support import PROJECT, free_port
from tokenreel.cli import tokenreel as cli

DEPLOY = PROJECT / "deploy"


def test_the_kubernetes_manifests_fit_the_schemas_the_command_line_and_each_other():
    objects = [
        o for path in DEPLOY.glob("kubernetes/*.yaml") for o in yaml.safe_load_all(path.read_text())
    ]
    for described in objects:
        kubernetes_validate.validate(described, "1.31", strict=True)
    named = {(o["kind"], o["metadata"]["name"]): o["spec"] for o in objects}
    for name in ("tokenreel-data", "tokenreel-builder"):
        pod, service = named["Deployment", name]["template"], named["Service", name]
        [container] = pod["spec"]["containers"]
        command, *arguments = container["args"]
        parsed = (
            cli.get_command(click.Context(cli), command).make_context(command, arguments).params
        )
        port = service["ports"][0]["port"]
        assert parsed["listen"] == f"0.0.0.0:{port}"
        live = container["livenessProbe"]
        assert container["readinessProbe"]["grpc"] == {"port": port}
        assert live["tcpSocket" if command == "serve" else "grpc"] == {"port": port}
        assert service["selector"] == pod["metadata"]["labels"]
        for volume in pod["spec"]["volumes"]:
            assert ("PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]) in named
    assert named["Service", "tokenreel-data"]["clusterIP"] == "None"
    builder = named["Deployment", "tokenreel-builder"]["template"]["spec"]
    [owner] = builder["initContainers"]
    assert f"chown {builder['securityContext']['runAsUser']}:" in owner["command"][-1]
    assert owner["volumeMounts"] == builder["containers"][0]["volumeMounts"][:1]


def test_the_slurm_script_trains_with_stand_ins_for_slurms_commands(server, tmp_path):
    torchrun = f"{shlex.quote(sys.executable)} -m torch.distributed.run --local-addr 127.0.0.1"
    scripts = {
        "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
        "srun": '[ "$2" = --cpus-per-task=32 ] || exit 1; shift 2; "$@" & "$@" && wait $!',
        "torchrun": f'exec {torchrun} "$@"',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    job = {"JOB_NODELIST": "node[1-2]", "JOB_NUM_NODES": "2", "JOB_ID": "7", "STEP_NUM_TASKS": "2"}
    variables = os.environ | {f"SLURM_{key}": value for key, value in job.items()}
    variables |= {"SERVERS": server, "RANKS_PER_NODE": "1", "RDZV_PORT": str(free_port())}
    variables["PATH"] = f"{tmp_path}:{variables['PATH']}"
    flags = [
        "mix",
        "--out",
        tmp_path / "run",
        "--seq-len",
        "16",
        "--max-steps",
        "2",
        "--device",
        "cpu",
    ]
    result = subprocess.run(
        ["bash", DEPLOY / "slurm/train.sbatch", *flags],
        env=variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "over 2 rank(s)" in result.stderr
    assert Path(tmp_path / "run" / "checkpoint.pt").exists()
