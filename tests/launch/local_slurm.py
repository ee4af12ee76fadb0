"""A real Slurm of two nodes, in a folder and in namespaces that reach no other network."""

import os
import shutil
import stat
import subprocess
import time
from pathlib import Path

import pytest

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "setpriv")

# The nodes claim more cores than they may have, and GPUs that are only names. Jobs of `urgent`
# pre-empt those of `usual`. A requeued job waits for `cred_expire` seconds.
SETTINGS = """
ClusterName=tandem
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
TmpFS={folder}/%n
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node1 Port=7001 CPUs=4 Gres=gpu:2
NodeName=node2 Port=7002 CPUs=4 Gres=gpu:2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""

# When this shell ends, the kernel ends every process of its namespace.
DAEMONS = """
hostname localhost
ip link set lo up
# Slurm resolves no name on a host whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
# Open MPI 5's daemon takes no loopback address. Both ends of this link are in the namespace.
ip link add wire type veth peer name other-end
ip address add 198.18.0.1/30 dev wire
ip link set other-end up
ip link set wire up
printf '127.0.0.1 localhost node1\\n127.0.0.2 node2\\n' >hosts
mount --bind hosts /etc/hosts
head -c 128 /dev/urandom >munge.key
chmod 600 munge.key
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
  --pid-file="$PWD/munge.pid" --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld
for node in node1 node2; do unshare --uts sh -c "hostname $node; slurmd -N $node"; done
echo started
sleep infinity &
wait
"""


class Slurm:
    def __init__(self, folder):
        if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
            pytest.skip(f"there is no {missing[0]}; run launch/setup --full as root")
        enclose = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts"]
        if os.geteuid() != 0 or subprocess.run([*enclose, "true"], check=False).returncode != 0:
            pytest.skip("Slurm's daemons need root and namespaces")
        self.folder = folder
        for name in ("state", "node1", "node2"):
            (folder / name).mkdir()
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
        for number in range(2):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR, os.makedev(1, 3 + 2 * number))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("SLURM")
        } | {"PATH": PATH, "TMPDIR": str(folder), "SLURM_CONF": str(folder / "slurm.conf")}
        self.environment |= {f"OMPI_MCA_{part}_tcp_if_include": "lo" for part in ("oob", "btl")}
        self.process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *enclose, "bash", "-ec", DAEMONS],
            cwd=folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self.process.stdout.readline() == "started\n", self.logs()
        self.first = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text()
        self.wait_until(lambda: self.run("sinfo", "--noheader", "--format=%t").stdout == "idle\n")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def logs(self):
        return "\n".join(path.read_text()[-3000:] for path in self.folder.glob("*.log"))

    def run(self, *command, cwd=None):
        enter = ["nsenter", "--target", self.first.strip(), "--pid", "--mount", "--net", "--uts"]
        return subprocess.run(
            [*enter, "env", "--chdir", cwd or self.folder, *map(str, command)],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )

    def ask(self, *command, cwd=None):
        done = self.run(*command, cwd=cwd)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def show(self, job):
        words = self.ask("scontrol", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait_until(self, condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.25)
