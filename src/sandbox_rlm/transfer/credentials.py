"""Knows the files that hold credentials, which must not travel just because they lie in a folder."""

import fnmatch
import os
import re
from pathlib import Path

from ..keys import without_logins
from ..protocol.limits import KiB

# Matched in lower case against `name` and `parent/name`. An example, such as .env.example, is exempt.
_NAMES = """
    .env .env.* .env-* .env_* *.env .envrc .flaskenv .dev.vars .secrets .secrets.* secrets.toml secrets.yaml secrets.yml
    secrets.json .netrc _netrc .authinfo .pgpass .my.cnf .htpasswd .git-credentials .npmrc .pypirc .yarnrc.yml
    .ssh .gnupg id_rsa id_dsa id_ecdsa id_ed25519 *.ppk *.p12 *.pfx *.jks *.keystore *.kdbx master.key
    .aws .azure .kube .oci .boto .s3cfg .databrickscfg .modal.toml .vault-token .terraformrc .dockercfg kubeconfig
    *.tfstate *.tfstate.backup credentials.json .credentials.json client_secret*.json kaggle.json rclone.conf
    .docker/config.json .config/gcloud .config/gh .cargo/credentials* .gem/credentials .m2/settings.xml
    huggingface/token huggingface/stored_tokens
"""
NAME_PATTERN = f"(?:.*/)?(?:{'|'.join(map(fnmatch.translate, _NAMES.split()))})"
_is_credential = re.compile(NAME_PATTERN).match
_is_example = re.compile(r"(^|[._-])(example|sample|template|dist)([._-]|$)").search

# A .pem may be a public certificate and a .key a presentation, so for these the contents decide.
MAY_HOLD_A_KEY = ("", ".pem", ".key", ".p8", ".asc", ".json", ".priv")
LARGEST_KEY_FILE = 32 * KiB
KEY_PATTERN = rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----[^.]{0,200}?[A-Za-z0-9+/]{40}"
_has_private_key = re.compile(KEY_PATTERN).search

# Without these git still does everything but reach a private remote.
_GIT_RECORD = re.compile(r"(^|/)[^/]*\.git/((modules|worktrees)/.*/)?(config(\.worktree)?|FETCH_HEAD|logs/.*)$")
_SECRET_SETTING = re.compile(rb"(?im)^[ \t]*(extraheader|helper|[\w-]*(token|password|pass|secret))[ \t]*=.*\n?")


def is_named_as_credential(path: Path) -> bool:
    parent, name = path.parent.name.lower(), path.name.lower()
    # A wildcard must not reach from a folder's name into the name of what it holds.
    in_known_folder = _is_credential(f"{parent}/{name}") and not _is_credential(f"{parent}/_")
    return bool(_is_credential(name) or in_known_folder) and not _is_example(name)


def holds_private_key(path: Path, size: int) -> bool:
    is_candidate = 0 < size <= LARGEST_KEY_FILE and path.suffix.lower() in MAY_HOLD_A_KEY
    return is_candidate and bool(_has_private_key(path.read_bytes()))


def without_git_logins(path: Path) -> bytes | None:
    """What to send in place of one of git's own files, if it has a token or a password in it."""
    if ".git" not in str(path) or not _GIT_RECORD.search(path.as_posix()):
        return None
    original = path.read_bytes()
    clean = _SECRET_SETTING.sub(b"", os.fsencode(without_logins(os.fsdecode(original))))
    return None if clean == original else clean
