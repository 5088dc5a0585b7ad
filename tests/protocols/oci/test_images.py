import json

from pinfold.protocols.oci import manifests
from pinfold.protocols.oci.images import ARCHITECTURE, ImageDefaults


def test_the_working_folder_is_absolute_and_malformed_variables_are_dropped():
    process = {"WorkingDir": "app/../../srv/", "Env": ["A=1", "B", "=2"], "Cmd": None}
    config = json.dumps(
        {"os": "linux", "architecture": ARCHITECTURE, "config": process, "rootfs": {}}
    ).encode()
    manifest = manifests.parse_manifest(manifests.write_manifest(config, []))
    defaults = ImageDefaults.of(manifests.parse_config(config, manifest, ARCHITECTURE))
    assert defaults == ImageDefaults(env=("A=1",), workdir="/srv")
