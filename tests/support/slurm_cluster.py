"""A real Slurm of two nodes, each with a private network, joined by one link. It needs root.

Node 0 runs a command that submits jobs, waits for the queue to empty, and prints how each job ended.
"""

import os
import shlex
import subprocess
import sys

from tests.support.harness import wait_until
from tests.support.network import NODE_0_ADDRESS, NODE_1_ADDRESS, on_two_nodes

CONFIG = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MpiDefault=none
AuthInfo=cred_expire=5
SchedulerParameters=sched_interval=1
NodeName=node[0-1] CPUs=4 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES
"""
START_NODE = """
hostname "$0"
mount --bind hosts /etc/hosts
mount -t tmpfs tmpfs /run && mkdir /run/munge
munged --force --key-file="$PWD/munge.key" --log-file=/run/munge/log --seed-file=/run/munge/seed
[ "$0" = node1 ] || slurmctld
slurmd
cd .. && exec "$@"
"""


def on_cluster(folder, *command):
    """The command line of the whole cluster. All its processes end with it."""
    folder.mkdir()
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{NODE_0_ADDRESS} node0\n{NODE_1_ADDRESS} node1\n")
    settings = [f"--chdir={folder}", f"SLURM_CONF={folder}/slurm.conf", f"PATH={os.environ['PATH']}:/usr/sbin"]
    node = ["env", *settings, "unshare", "--uts", "--mount", "bash", "-ec", START_NODE]
    head = [sys.executable, "-m", __name__, shlex.join(map(str, command))]
    nodes = on_two_nodes([*node, "node0", *head], [*node, "node1", "true"])
    return ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *nodes]


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def main(command):
    wait_until(lambda: output_of("sinfo", "-h", "-o", "%D %t") == "2 idle", 60)
    output_of(*shlex.split(command))
    wait_until(lambda: not output_of("squeue", "-h"), 400, every=1)
    print(output_of("squeue", "-h", "-t", "all", "-o", "ended: %i %T %D"))


if __name__ == "__main__":
    main(sys.argv[1])
