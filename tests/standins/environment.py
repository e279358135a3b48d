"""Proxy and certificate variables that catch the SDKs' traffic and leave uv's alone.

Python prefers the lower-case proxy variables, and Rust programs (uv, E2B's transport) the upper-case ones.
"""

import os
import shutil

import certifi

LOOPBACK_NAMES = "localhost,127.0.0.1"


def as_uv_reads(name):
    return os.environ.get(name.upper(), os.environ.get(name, ""))


def direct_to_loopback():
    return {"no_proxy": LOOPBACK_NAMES, "NO_PROXY": f"{LOOPBACK_NAMES},{as_uv_reads('no_proxy')}".rstrip(",")}


def through_proxy(port):
    url = f"http://127.0.0.1:{port}"
    return {"https_proxy": url, "wss_proxy": url, "HTTPS_PROXY": as_uv_reads("https_proxy")}


def trusting(authority, scratch):
    """uv reads the file and the directories. The SDK reads only the file, and one certificate keeps that quick."""
    certificate, usual_roots = scratch / "authority.pem", scratch / "roots"
    authority.cert_pem.write_to_path(certificate)
    usual_roots.mkdir()
    shutil.copy(os.environ.get("SSL_CERT_FILE") or certifi.where(), usual_roots / "roots.pem")
    directories = filter(None, [str(usual_roots), os.environ.get("SSL_CERT_DIR")])
    return {"SSL_CERT_FILE": str(certificate), "SSL_CERT_DIR": os.pathsep.join(directories)}
