"""Detects a network file system, where SQLite's locks and shared memory can't be relied on."""

import os
import re
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")

_NETWORK_KINDS = {
    *("nfs", "nfs4", "cifs", "smb3", "afs", "ceph", "lustre", "gpfs", "beegfs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.rclone", "fuse.s3fs", "fuse.gcsfuse"),
}


def network_file_system(folder: Path) -> str | None:
    """Name the kind of file system that holds `folder`, if Linux says that it is a remote one."""
    try:
        lines = os.fsdecode(MOUNTS.read_bytes()).split("\n")
    except OSError:
        return None
    kinds = {_unescaped(fields[1]): fields[2] for line in lines if (fields := line.split(" "))[2:]}
    real = folder.resolve()
    kind = next((kinds[at] for at in map(str, (real, *real.parents)) if at in kinds), None)
    return kind if kind in _NETWORK_KINDS else None


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
