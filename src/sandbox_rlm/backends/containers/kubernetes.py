"""Kubernetes, through kubectl.

A sandbox is a Job with one pod. The Job's deadline is the lease, so the cluster enforces it, out of the guest's reach.
`create` returns once the pod is admitted, and `run` waits for it to start: a pod has to stay pending for an autoscaler
to add a node.
"""

import asyncio
import contextlib
import copy
import dataclasses
import json
import math
import os
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Self

from ... import keys
from ..base import BackendError, Listing, Sandbox, SandboxGone, Spec, Throttled, TryAgain
from . import manifests, scripts
from .base import CHECK_THE_IMAGE, NEEDS_PYTHON, ContainerBackend, ContainerSandbox, check_name
from .program import Diagnosis, Program
from .quota import Quota

_POLL_SECONDS = 0.3
_ADMISSION_SECONDS = 2
_QUIET_SECONDS = 5
_NO_CLUSTER = "Check that `kubectl version` reaches your cluster."
_UNREACHABLE = "refused|no such host"
_LOST = (
    r"\bEOF\b|connection reset|broken pipe|connection lost|closed|timeout|timed out|unable to connect|GOAWAY|"
    "InternalError|ServiceUnavailable|unable to handle the request|Conflict|status unknown for quota"
)
_FIT_THE_LIMIT_RANGE = (
    'Give the containers "sandbox" and "gateway" resources that the namespace\'s LimitRange allows, as in '
    'KubernetesBackend(pod={"spec": {"containers": [{"name": "gateway", "resources": {"requests": '
    '{"cpu": "50m", "memory": "64Mi"}}}]}}). The limits of "sandbox" are cpus and memory_mb.'
)
_LET_THE_CLUSTER_PICK_THE_USER = (
    "If the cluster assigns user ids, as OpenShift does, use "
    'KubernetesBackend(processes=None, pod={"spec": {"securityContext": {"runAsUser": None, "runAsGroup": None}}}).'
)
# What a registry says when asking again will not help. The kubelet tries again after any failure.
_PULL_REFUSED = "not found|(manifest|name) unknown|no match for platform|denied|unauthorized|forbidden"
_DIAGNOSES: Sequence[Diagnosis] = [
    ("exceeded quota", Throttled, "Run fewer calls at once, or raise the namespace's ResourceQuota."),
    ("TooManyRequests", Throttled, ""),
    (r'namespaces "\S+" not found', BackendError, "Create the namespace, or name another."),
    (r'(jobs.batch|pods) "\S+" not found', SandboxGone, ""),
    ("RuntimeClass", BackendError, "`kubectl get runtimeclass` shows the names that runtime_class can have."),
    ("cannot [a-z]+ resource", BackendError, "Ask for the Role in the manual's page on containers."),
    (
        "must be logged in|Unauthorized|x509|getting credentials|context .* (not found|not exist)",
        BackendError,
        _NO_CLUSTER,
    ),
    ("context was not found", BackendError, "`kubectl config get-contexts` shows the names that context can have."),
    (r"(minimum|maximum) \S+ usage per|limit to request ratio", BackendError, _FIT_THE_LIMIT_RANGE),
    ("runAs(User|Group): Invalid value", BackendError, _LET_THE_CLUSTER_PICK_THE_USER),
    (
        "is forbidden: (?!status unknown)|is invalid|BadRequest|denied the",
        BackendError,
        "Change the backend's settings.",
    ),
    (_UNREACHABLE, BackendError, _NO_CLUSTER),
    (_LOST, TryAgain, ""),
]
# Once there is a sandbox, a cluster that does not answer is worth waiting for.
_DIAGNOSES_AFTER_CREATE: Sequence[Diagnosis] = [(_UNREACHABLE, TryAgain, ""), *_DIAGNOSES]

# By process, since a forked child may inherit a held lock, and by settings, since each call copies the backend.
_quotas: dict[tuple[int, str], Quota] = {}


@dataclasses.dataclass(kw_only=True)
class KubernetesBackend(ContainerBackend):
    """A pod for each sandbox.

    Args:
        context: By default, kubectl's current one.
        namespace: By default, the context's.
        runtime_class: The name of a RuntimeClass, for gVisor or Kata.
        pod: A part of a Pod manifest to merge into ours, such as `{"spec": {"nodeSelector": {"pool": "batch"}}}`.
    """

    context: str | None = None
    namespace: str | None = None
    runtime_class: str | None = None
    pod: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    name = "kubernetes"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("context", "namespace", "runtime_class"):
            check_name(name, getattr(self, name))
        parts = self.pod.items() if isinstance(self.pod, Mapping) else [("", None)]
        if not all(key in ("metadata", "spec") and isinstance(part, Mapping) for key, part in parts):
            raise ValueError('pod must be a dict with "metadata", "spec" or both: {"spec": {"nodeSelector": {...}}}.')
        try:
            self.pod = json.loads(json.dumps(self.pod))
        except TypeError as error:
            raise TypeError(f"pod must hold only what JSON can: {error}.") from None

    def __getstate__(self) -> dict[str, Any]:
        """A saved program leaves out the secrets in a container's `env`, as it does those of the `env` option."""
        return vars(self) | {"pod": _for_saving(self.pod)}

    def __deepcopy__(self, memo: object = None) -> Self:
        """Unlike a pickle, a copy keeps the secrets."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), pod=copy.deepcopy(self.pod))
        return twin

    __copy__ = __deepcopy__

    async def create(self, spec: Spec) -> Sandbox:
        with _quotas.setdefault((os.getpid(), repr(self)), Quota()).asking():
            return await self._create(spec)

    async def _create(self, spec: Spec) -> Sandbox:
        name = f"sandbox-rlm-{uuid.uuid4().hex[:16]}"
        try:
            template = manifests.pod(self, spec, keys.with_secrets(self.pod))
        except LookupError as missing:
            raise BackendError(str(missing)) from None
        if self.runtime_class:
            template["spec"]["runtimeClassName"] = self.runtime_class
        kubectl = _kubectl(self.context, self.namespace)
        pod = manifests.merged(template, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}})
        namespace = await self._dry_run(kubectl, pod)
        # The user may switch to another context while the sandbox lives. Inside a cluster there is none.
        context = self.context or await kubectl.ask("config", "view", "--output=jsonpath={.current-context}")
        kubectl = _kubectl(context, namespace, _DIAGNOSES_AFTER_CREATE)
        job = manifests.job(name, spec, template)
        await kubectl.ask("create", "--validate=false", "--filename=-", stdin=json.dumps(job))
        sandbox = _Pod(self, kubectl, name, spec)
        try:
            while not await sandbox.is_admitted():
                try:
                    await self._dry_run(kubectl, pod)
                except Throttled:  # a pod has taken the last of the quota, and it may be ours
                    if not await sandbox.find_pod():
                        raise
                if sandbox.age > 10 * _ADMISSION_SECONDS:
                    raise TryAgain("The cluster made no pod for the Job. `kubectl get events` may say why.")
        except BackendError:
            await sandbox.close()
            raise
        return sandbox

    async def _dry_run(self, kubectl: Program, pod: Mapping[str, Any]) -> str:
        """The pod's namespace, if it would be admitted. A Job would report a refusal only later, in an event."""
        validate = f"--validate={str(bool(self.pod)).lower()}"  # it is slow, and only the user's settings need it
        options = ["--dry-run=server", validate, "--filename=-", "--output=jsonpath={.metadata.namespace}"]
        return await kubectl.ask("create", *options, stdin=json.dumps(pod))

    def list(self, tags: Mapping[str, str]) -> Sequence[Listing]:
        selector = ",".join(map("=".join, tags.items()))
        answer = _kubectl(self.context, self.namespace).ask_blocking("get", "jobs", "-ojson", f"--selector={selector}")
        jobs = [job["metadata"] for job in json.loads(answer)["items"]]
        return [
            Listing(job["name"], job.get("labels", {}), datetime.fromisoformat(job["creationTimestamp"]))
            for job in jobs
        ]

    def delete(self, sandbox_id: str) -> None:
        _kubectl(self.context, self.namespace).ask_blocking(*_deletion(sandbox_id))


class _Pod(ContainerSandbox):
    def __init__(self, backend: KubernetesBackend, kubectl: Program, name: str, spec: Spec) -> None:
        super().__init__(backend, kubectl, name, spec)
        self.must_shut_sockets = not spec.network
        self.mounted = {name: path for name, (_, path) in manifests.claimed(spec).items()}
        self._began = time.monotonic()
        self._running_pod: str | None = None

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    async def is_admitted(self) -> bool:
        until = self.age + _ADMISSION_SECONDS
        while not (pod := await self.find_pod()) and self.age < until:
            await asyncio.sleep(_POLL_SECONDS)
        return bool(pod)

    async def renew(self, seconds: int) -> None:
        # The deadline counts from the Job's start.
        patch = json.dumps({"spec": {"activeDeadlineSeconds": math.ceil(self.age) + seconds}})
        await self._program.ask("patch", "job", self.id, "--type=merge", f"--patch={patch}")
        if self._running_pod:
            self._check_alive(await self.find_pod())

    async def close(self) -> None:
        await self._disconnect()
        await self._program.ask(*_deletion(self.id))

    async def _exec_python(self) -> list[str]:
        self._running_pod = self._running_pod or await self._wait_until_running()
        client = [*scripts.PYTHON, scripts.source("pod_client")]
        return ["exec", "--stdin", "--quiet", f"--container={manifests.GATEWAY}", self._running_pod, "--", *client]

    def _exit_status(self, status: int, complaint: str) -> int:
        if ended := re.search(r"command terminated with exit code (\d+)$", complaint):
            return int(ended[1])
        # kubectl may exit with 0 when its connection is cut.
        raise self._program.error(complaint, otherwise=TryAgain)

    async def find_pod(self) -> dict[str, Any] | None:
        answer = await self._program.ask("get", "pods", "-ojson", f"--selector=job-name={self.id}")
        return next(iter(json.loads(answer)["items"]), None)

    async def _wait_until_running(self) -> str:
        """The pod's name. After a few seconds this raises `Throttled`, so that the caller logs why it waits."""
        until = self.age + _QUIET_SECONDS
        while True:
            pod = self._check_alive(await self.find_pod())
            name, status = str(pod["metadata"]["name"]), pod["status"]
            states = _states(pod)
            if states and all("running" in state for state in states):
                return name
            for state in states:
                self._check_can_start(state.get("waiting", {}))
            for condition in status.get("conditions", []):
                if missing := re.search(r'persistentvolumeclaim "\S+" not found', condition.get("message", "")):
                    raise BackendError(f"The pod cannot start: {missing[0]}. `kubectl get pvc` lists the claims.")
                if condition.get("reason") == "Unschedulable":
                    raise Throttled(f"No node can take the pod: {condition.get('message')}")
            if self.age > until:
                raise Throttled(f"The pod {name} has not started yet. {await self._last_event(name)}".strip())
            await asyncio.sleep(_POLL_SECONDS)

    def _check_can_start(self, waiting: Mapping[str, str]) -> None:
        reason, message = waiting.get("reason", ""), waiting.get("message", "")
        failure = f"Could not pull {self.image} ({reason}): {message}."
        if reason in ("InvalidImageName", "ErrImageNeverPull"):
            raise BackendError(f"{failure} {CHECK_THE_IMAGE}")
        if reason in ("ErrImagePull", "ImagePullBackOff"):
            if re.search(_PULL_REFUSED, message, re.IGNORECASE):
                raise BackendError(f"{failure} {CHECK_THE_IMAGE}")
            raise Throttled(failure)
        if reason.endswith("Error"):
            raise BackendError(f"The pod cannot start ({reason}): {message}.")

    def _check_alive(self, pod: dict[str, Any] | None) -> dict[str, Any]:
        if not pod or "deletionTimestamp" in pod["metadata"]:
            raise SandboxGone("The pod was deleted.")
        endings = [state["terminated"] for state in _states(pod) if "terminated" in state]
        if pod["status"].get("phase") == "Failed" and "reason" in pod["status"]:
            endings.insert(0, pod["status"])
        if not endings:
            return pod
        reason, message = endings[0].get("reason"), endings[0].get("message", "").strip()[-500:]
        how = f"The pod ended ({reason}). {message}".strip()
        if re.search("executable|This is Python", message):
            raise BackendError(f"{how} {NEEDS_PYTHON}")
        raise SandboxGone(f"{how} {self.memory_advice}" if reason == "OOMKilled" else how)

    async def _last_event(self, pod: str) -> str:
        """What the cluster last reported of the pod, such as that it is pulling the image."""
        with contextlib.suppress(BackendError):
            answer = await self._program.ask("get", "events", "-ojson", f"--field-selector=involvedObject.name={pod}")
            if events := json.loads(answer)["items"]:
                return str(events[-1].get("message", ""))
        return ""


def _states(pod: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The states of our two containers, the guest's first."""
    states = {each["name"]: each["state"] for each in pod["status"].get("containerStatuses", [])}
    return [states[name] for name in (manifests.GUEST, manifests.GATEWAY) if name in states]


def _for_saving(node: Any) -> Any:
    match node:
        case {"name": str(name), "value": value}:
            return {**node, "value": keys.for_saving(name, value)}
        case dict():
            return {key: _for_saving(value) for key, value in node.items()}
        case list():
            return [_for_saving(value) for value in node]
    return node


def _kubectl(context: str | None, namespace: str | None, diagnoses: Sequence[Diagnosis] = _DIAGNOSES) -> Program:
    options = [f"--{name}={value}" for name, value in (("context", context), ("namespace", namespace)) if value]
    return Program("kubectl", diagnoses, options)


def _deletion(name: str) -> list[str]:
    return ["delete", "--wait=false", "--ignore-not-found", "--", "job", name]
