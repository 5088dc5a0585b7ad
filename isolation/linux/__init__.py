"""What a sandbox takes from the kernel: cgroups, namespaces, seccomp, root filesystems and disk."""
