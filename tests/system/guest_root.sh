#!/bin/sh
# Finishes the guest's root, inside a chroot. It runs natively, where Python installs twenty times faster.
set -eu

mktirfs -o /boot/initrd --include-modules=virtio_blk,virtio_net,virtio_rng "$(ls /usr/lib/modules)"
echo guest >/etc/hostname
echo '127.0.0.1 localhost guest' >/etc/hosts
# There is no udev and no network manager, since they would take a third of the boot.
cat >/etc/systemd/system/address.service <<'END'
[Service]
Type=oneshot
ExecStart=busybox ip address add 10.0.2.15/24 dev eth0
ExecStart=busybox ip link set eth0 up
[Install]
WantedBy=multi-user.target
END
systemctl enable address.service
systemctl mask nats-server.service systemd-binfmt.service systemd-modules-load.service kmod-static-nodes.service \
    sys-fs-fuse-connections.mount sys-kernel-config.mount e2scrub_all.timer apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer \
    fstrim.timer getty.target dev-hugepages.mount dev-mqueue.mount sys-kernel-debug.mount sys-kernel-tracing.mount \
    modprobe@.service systemd-journal-flush.service systemd-random-seed.service ldconfig.service \
    systemd-journal-catalog-update.service e2scrub_reap.service
# Each runs again at every daemon-reload.
find /usr/lib/systemd/system-generators -type f -delete
# Compiling Debian's hundred profiles would take half of the boot.
find /etc/apparmor.d -maxdepth 1 -type f -delete

# Two ordinary users; only the first may use sudo.
useradd --create-home --shell /bin/bash --uid 1000 tester
useradd --create-home --shell /bin/bash --uid 1001 visitor
echo 'tester ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/tester
echo 'AuthorizedKeysFile /etc/ssh/authorized_keys' >/etc/ssh/sshd_config.d/guest.conf

# The dependencies only: Pinfold itself goes in once the guest is up.
python3 -m venv /opt/pinfold
/opt/pinfold/bin/pip install --quiet --no-index --no-deps /srv/wheels/*.whl
rm -r /srv/*
# Pinfold's wheel comes with its bytecode.
printf '[install]\ncompile = false\n' >/etc/pip.conf
