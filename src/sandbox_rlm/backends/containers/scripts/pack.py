"""pack FOLDER...: write a tar archive of the scratch space to stdout, as it is to lie in an image.

Each FOLDER is stored apart and leaves a link behind, so it takes none of a copy's memory. `launch` copies the rest.
"""

import os
import sys
import tarfile

apart = {os.path.realpath(folder): f"sandbox-rlm/read-only/{number}" for number, folder in enumerate(sys.argv[1:])}


def for_the_image(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.mode |= 0o555 if member.isdir() else 0o444
    return member


def add(path: str, name: str) -> None:
    if path in apart:
        link = tarfile.TarInfo(name)
        link.type, link.linkname = tarfile.SYMTYPE, f"/{apart[path]}"
        archive.addfile(link)
        archive.add(path, apart[path], filter=for_the_image)
        return
    archive.add(path, name, recursive=False, filter=for_the_image)
    if os.path.isdir(path) and not os.path.islink(path):
        for child in os.listdir(path):
            add(f"{path}/{child}", f"{name}/{child}")


with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
    for top in ("/tmp", "/dev/shm"):  # all that the guest can write to
        if os.path.isdir(top):
            add(top, f"sandbox-rlm/scratch{top}")
