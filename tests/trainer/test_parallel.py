"""Device meshes and torch.distributed.checkpoint, on real ranks."""

import json
import subprocess
import sys

import torch.distributed.checkpoint as dcp

from tests.support import rows_of, run, torchrun
from tokenreel import Loader

_SCRIPT = """
import json, os, sys, tokenreel, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
mesh, said = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), []
options = {"seq_len": 16, "global_batch_size": 4}
try:
    tokenreel.Loader(sys.argv[1], group=mesh, **options)
except tokenreel.UsageError as error:
    said.append(str(error))
for group in (mesh.get_group("dp"), mesh["dp"]):
    loader = tokenreel.Loader(sys.argv[1], group=group, **options)
    said.append(next(iter(loader)).row_ids.tolist())
loader.amend(weights={"code": 1})
dcp.save({"loader": loader}, checkpoint_id=f"{sys.argv[2]}/saved")
json.dump(said, open(f"{sys.argv[2]}/{dist.get_rank()}.json", "w"))
dist.barrier()
dist.destroy_process_group()
os._exit(0)  # torch still has the group, whose threads can abort an ordinary exit
"""


def test_a_mesh_gives_the_data_parallel_rank_and_its_checkpoint_resumes_on_one(mix, tmp_path):
    (tmp_path / "script.py").write_text(_SCRIPT)
    with torchrun(4, tmp_path / "script.py", mix, tmp_path) as job:
        assert job.wait() == 0
    expected, resumed = (Loader(mix, seq_len=16, global_batch_size=4) for _ in range(2))
    ids = next(iter(expected)).row_ids.tolist()
    for rank in range(4):
        error, *parts = json.loads((tmp_path / f"{rank}.json").read_text())
        assert "mesh['dp']" in error
        assert parts == [ids[rank // 2 * 2 :][:2]] * 2
    expected.amend(weights={"code": 1})
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path / "saved", no_dist=True)
    assert rows_of(resumed) == rows_of(expected)

    assert Loader(mix, state=tmp_path / "saved").step == 1
    script = "import sys; sys.modules['torch'] = None; from tokenreel.cli import main; main()"
    command = sys.executable, "-c", script, "digest", mix, "--state", tmp_path / "saved"
    assert subprocess.check_output(command, text=True) == f"{expected.digest(range(1)):016x}\n"
    said = run("amend", mix, "--state", tmp_path / "saved", "--skip", "5:6", ok=False).stderr
    assert "distributed checkpoint" in said
