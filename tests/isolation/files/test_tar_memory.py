import io
import tarfile
import weakref

from pinfold.isolation.files.tar_memory import forget_entries


def test_tarfile_keeps_no_entry_and_no_global_key_once_told_to_forget():
    class Watched(tarfile.TarInfo):
        """Unlike its base, this can be weakly referenced."""

    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", pax_headers={"comment": "global"}) as tar:
        for name in "ab":
            tar.addfile(tarfile.TarInfo(name))
    data.seek(0)
    with tarfile.TarFile(fileobj=data, tarinfo=Watched) as tar:
        first = weakref.ref(tar.next())
        assert first().pax_headers == {"comment": "global"}
        forget_entries(tar)
        assert first() is None
        assert tar.next().pax_headers == {}
