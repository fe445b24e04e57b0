"""Find persistence in a disk image, recover a deleted file, and order events despite a forged timestamp."""
