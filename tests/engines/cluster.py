"""A namespace of the tests' own on a real cluster, used with no more rights than the manual asks for."""

import json
import os
import re
import subprocess
import uuid
from urllib.parse import urlsplit

from sandbox_rlm.backends import KubernetesBackend, Spec
from sandbox_rlm.backends.containers import manifests
from tests.engines.forward import Forwarder
from tests.support import PROJECT, eventually

[ROLE] = re.findall(r"^```yaml\n(.*?)^```", (PROJECT / "docs" / "backends.md").read_text("utf-8"), re.M | re.S)


class Cluster:
    """`kubeconfig` has the contexts "direct", which is current, and "cuttable", which goes through `link`."""

    def __init__(self, context, folder):
        self.namespace = f"sandbox-rlm-test-{uuid.uuid4().hex[:8]}"
        self.kubeconfig = folder / "kubeconfig"
        self._admin = ["kubectl", f"--context={context}", f"--namespace={self.namespace}"]
        self._admin_env = dict(os.environ)

    def __enter__(self):
        self.admin("create", "namespace", self.namespace)
        self.admin("label", "namespace", self.namespace, "pod-security.kubernetes.io/enforce=restricted")
        self.admin("create", "--filename=-", input=ROLE)
        self.admin("create", "serviceaccount", "host")
        self.admin("create", "rolebinding", "host", "--role=sandbox-rlm", f"--serviceaccount={self.namespace}:host")
        eventually(lambda: self.admin("get", "serviceaccount", "default", "--ignore-not-found"))
        [direct] = json.loads(self.admin("config", "view", "--minify", "--flatten", "-ojson"))["clusters"]
        direct = direct["cluster"]
        address = urlsplit(direct["server"])
        self.link = Forwarder("127.0.0.1:0", f"{address.hostname}:{address.port or 443}")
        server = address._replace(netloc=f"127.0.0.1:{self.link.address[1]}").geturl()
        clusters = {"direct": direct, "cuttable": {"tls-server-name": address.hostname, **direct, "server": server}}
        config = {
            "current-context": "direct",
            "users": [{"name": "host", "user": {"token": self.admin("create", "token", "host", "--duration=3h")}}],
            "clusters": [{"name": name, "cluster": cluster} for name, cluster in clusters.items()],
            "contexts": [
                {"name": name, "context": {"cluster": name, "user": "host", "namespace": self.namespace}}
                for name in clusters
            ],
        }
        self.kubeconfig.write_text(json.dumps(config))
        return self

    def __exit__(self, *_):
        self.link.close()
        self.admin("delete", "namespace", self.namespace, "--wait=false")

    def admin(self, *arguments, input=None):
        done = subprocess.run(
            [*self._admin, *arguments], input=input, env=self._admin_env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def objects(self):
        return self.admin("get", "jobs,pods", "-oname")

    def require_user(self, user):
        """Refuse a pod that asks for another user id, in OpenShift's words and at its length. `None` ends that."""
        kinds = ["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"]
        self.admin("delete", ",".join(kinds), self.namespace, "--ignore-not-found")
        if user is None:
            return
        refusal = f".containers[0].runAsUser: Invalid value: must be in the ranges: [{user}, {user}]"
        others = ', provider "other": Forbidden: not usable by user or serviceaccount' * 20
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
        check = {
            "expression": f"object.spec.securityContext.?runAsUser.orValue({user}) == {user}",
            "message": f"unable to validate against any security context constraint: [{refusal}{others}]",
            "reason": "Forbidden",
        }
        here = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.namespace}}}
        policy = {"matchConstraints": {"resourceRules": [rule], **here}, "validations": [check]}
        binding = {"policyName": self.namespace, "validationActions": ["Deny"]}
        for kind, spec in zip(kinds, [policy, binding], strict=True):
            head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": self.namespace}}
            self.admin("create", "--filename=-", input=json.dumps({**head, "spec": spec}))
        pod = manifests.pod(KubernetesBackend(), Spec(None, True, {}, 60, {}), {"metadata": {"name": "probe"}})
        probe = [*self._admin, "create", "--dry-run=server", "--filename=-"]
        options = {"input": json.dumps({"apiVersion": "v1", "kind": "Pod", **pod}), "env": self._admin_env}
        eventually(lambda: refusal in subprocess.run(probe, capture_output=True, text=True, **options).stderr)

    def set_quota(self, pods):
        self.admin("delete", "quota", "pods", "--ignore-not-found")
        if pods is not None:
            self.admin("create", "quota", "pods", f"--hard=pods={pods}")
            eventually(lambda: self.admin("get", "quota", "pods", "-ojsonpath={.status.used.pods}"))
