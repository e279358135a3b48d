"""The Pod and the Job of a Kubernetes sandbox.

The pod has two containers. Model code runs in the guest's, whose process 1 (scripts/pod_init.py) sets the limits and
the socket filter that all its descendants inherit. What `kubectl exec` starts would inherit neither, so it goes to the
gateway, where scripts/pod_client.py hands its streams to that process 1.
"""

import posixpath
import secrets
from collections.abc import Mapping
from typing import Any

from ..base import Spec, VolumeClaim
from . import scripts
from .base import DEFAULT_IMAGE, MOUNTS, SCRATCH, SHARED_MEMORY, ContainerBackend

GUEST, GATEWAY = "sandbox", "gateway"
_KEPT_SECONDS = 5  # long enough to read why a pod ended
_VERSION_CHECK = """\
import sys
if sys.version_info < (3, 10):
    sys.exit("This is Python %d.%d." % sys.version_info[:2])
"""
_IDLE = "import signal, sys; signal.signal(signal.SIGTERM, lambda *_: sys.exit()); signal.pause()"


def pod(caps: ContainerBackend, spec: Spec, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A pod's metadata and spec, with the user's `settings` laid over them."""
    image = spec.template or DEFAULT_IMAGE
    # Pods have no cap on processes. The kernel has one for each user, so each sandbox is a user of its own.
    user = 10_000 + secrets.randbelow(50_000)
    sources = [_VERSION_CHECK, scripts.source("pod_init")]
    if not spec.network:
        sources.insert(1, scripts.source("seccomp", "sandbox_rlm.guest") + "\nshut_sockets()")
    # A node may kill the whole container at its limit, so a process gets a MemoryError somewhat before that.
    process_bytes = caps.memory_mb * 2**20 * 7 // 8
    # Each source is compiled only when it is reached, so an old Python fails the version check and not on syntax.
    init = ["\n".join(f"exec({source!r})" for source in sources), str(process_bytes), str(caps.processes or 0)]
    claims = claimed(spec).values()
    # A pod that has one claim as two volumes never starts.
    volumes = {claim.name: f"claim-{number}" for number, (claim, _) in enumerate(claims)}
    guest = _container(GUEST, image, init) | {
        "resources": {
            "requests": {"cpu": str(min(caps.cpus or 1, 0.1)), "memory": f"{min(caps.memory_mb, 512)}Mi"},
            "limits": {"memory": f"{caps.memory_mb}Mi"} | ({"cpu": str(caps.cpus)} if caps.cpus else {}),
        },
        "volumeMounts": [
            {"name": "scratch", "mountPath": SCRATCH},
            {"name": "shared-memory", "mountPath": SHARED_MEMORY},
            *(
                {"name": volumes[claim.name], "mountPath": path, "subPath": claim.sub_path, "readOnly": True}
                for claim, path in claims
            ),
        ],
    }
    gateway = _container(GATEWAY, image, [_IDLE]) | {
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "1", "memory": "128Mi"}}
    }
    ours = {
        "metadata": {
            "labels": dict(spec.tags),
            "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"},
        },
        "spec": {
            "containers": [guest, gateway],
            "volumes": [
                _volume("scratch", caps.scratch_size_mb),
                _volume("shared-memory", caps.shared_memory_size_mb),
                *(
                    {"name": volume, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
                    for claim, volume in volumes.items()
                ),
            ],
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": user,
                "runAsGroup": user,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
        },
    }
    template = dict(merged(ours, settings))
    for container in template["spec"]["containers"]:
        if mounts := container.get("volumeMounts"):  # a path can have one mount, and the user's comes last
            container["volumeMounts"] = list({mount.get("mountPath"): mount for mount in mounts}.values())
    return template


def claimed(spec: Spec) -> dict[str, tuple[VolumeClaim, str]]:
    """The mounts that are claims, and where the guest finds each. A node cannot see the host's own paths."""
    return {
        mount.name: (mount.source, f"{MOUNTS}/{number}/{posixpath.basename(mount.name)}")
        for number, mount in enumerate(spec.mounts)
        if isinstance(mount.source, VolumeClaim)
    }


def job(name: str, spec: Spec, template: Mapping[str, Any]) -> dict[str, Any]:
    """Unlike a pod's, a Job's deadline can be raised, counts while the pod is pending, and leaves no object."""
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": dict(spec.tags)},
        "spec": {
            "activeDeadlineSeconds": spec.lease,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "backoffLimit": 0,
            "template": template,
        },
    }


def merged(ours: Any, theirs: Any) -> Any:
    """Mappings merge, and `None` removes a key. Lists whose items all have names merge by name."""
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        both = {**ours, **{key: merged(ours.get(key), value) for key, value in theirs.items()}}
        return {key: value for key, value in both.items() if value is not None}
    if _is_named_list(ours) and _is_named_list(theirs):
        return list(merged(*({item["name"]: item for item in items} for items in (ours, theirs))).values())
    return theirs


def _is_named_list(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) and "name" in item for item in value)


def _volume(name: str, size_mb: int) -> dict[str, Any]:
    """It is in memory, where a write past the size fails. On disk, that write would get the pod evicted."""
    return {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": f"{size_mb}Mi"}}


def _container(name: str, image: str, script: list[str]) -> dict[str, Any]:
    return {
        "name": name,
        "image": image,
        "command": [*scripts.PYTHON, *script],
        "workingDir": "/",
        # The node keeps this file on its disk and shows it in the pod's status, so it is out of the guest's reach.
        "terminationMessagePath": "/root/termination-log",
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }
