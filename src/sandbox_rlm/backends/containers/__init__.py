"""Docker, Podman and Kubernetes, through their command lines, which bring the user's contexts and credentials."""

from .docker import DockerBackend, PodmanBackend
from .kubernetes import KubernetesBackend

__all__ = ["DockerBackend", "KubernetesBackend", "PodmanBackend"]
