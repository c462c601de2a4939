"""A real two-node Slurm on loopback. In a private network and PID namespace, run: `slurm_cluster FOLDER COMMAND...`.

It runs the command, which submits jobs, waits for the queue to empty, and prints how each job ended.
"""

import os
import subprocess
import sys
from pathlib import Path

from tests.harness import wait_until

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MpiDefault=none
NodeName=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=4 RealMemory=8000
NodeName=second NodeAddr=127.0.0.1 Port=17002 CPUs=4 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES
"""


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def main(folder, *command):
    folder.mkdir()
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(64))
    os.environ.update(SLURM_CONF=str(folder / "slurm.conf"), PATH=os.environ["PATH"] + ":/usr/sbin")
    subprocess.run(["hostname", "localhost"], check=True)
    # Slurm resolves no IPv4 address on a machine whose only one is 127.0.0.1.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    files = [
        f"--{name}={folder}/munge.{name.partition('-')[0]}"
        for name in ("socket", "key-file", "pid-file", "log-file", "seed-file")
    ]
    subprocess.run(["munged", "--force", *files], check=True)
    for daemon in (["slurmctld"], ["slurmd", "-N", "localhost"], ["slurmd", "-N", "second"]):
        subprocess.run(daemon, check=True)
    wait_until(lambda: output_of("sinfo", "-h", "-o", "%D %t").strip() == "2 idle", 60)
    subprocess.run(command, check=True)
    wait_until(lambda: subprocess.run(["squeue", "-h"], capture_output=True, check=True).stdout == b"", 600)
    print(output_of("squeue", "-h", "-t", "all", "-o", "ended: %i %T %D"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
